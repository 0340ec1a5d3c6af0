#pragma once

#include <cstdint>
#include <span>

#include "common/units.hpp"

namespace shardwright::burst {

/// What layers and moves cost, before the layers are joined into tasks and the limit applies.
struct Prices {
    std::size_t choices;
    std::size_t routes;
    /// [layer]. A task's first layer comes first. The source and the sink have none.
    std::span<const Index> task;
    /// [layer, choice]; `infinity` where the layer cannot be split so.
    std::span<const Seconds> seconds;
    /// [layer, choice]
    std::span<const std::int64_t> gpus;
    /// [layer]: the most GPU-time that it may take.
    std::span<const Seconds> budget;
    /// [edge], sorted.
    std::span<const Index> dst;
    /// [edge]: its row of `send`.
    std::span<const std::int64_t> move;
    /// [edge]: how often it is crossed in a step.
    std::span<const Index> crossings;
    /// [move, route, choice of src, choice of dst], one way.
    std::span<const Seconds> send;
};

/// Fills those arrays of `Tables`. What would take a layer past its budget costs `infinity`.
void fill_within_budgets(const Prices& prices, std::span<Index> width, std::span<Seconds> own,
                         std::span<Seconds> transfer);

}  // namespace shardwright::burst
