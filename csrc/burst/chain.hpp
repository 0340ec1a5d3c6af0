#pragma once

#include <span>

#include "common/interrupt.hpp"
#include "common/units.hpp"

namespace shardwright::burst {

/// Row-major costs of a chain of layers. `infinity` forbids an entry.
struct ChainCosts {
    std::size_t choices;
    /// [layer, choice]
    std::span<const Seconds> node;
    /// [layer, its choice, the next layer's choice]
    std::span<const Seconds> edge;
};

/// Writes each layer's choice on the cheapest path, and returns its cost. Ties go to the lower
/// choice. Rejects bad entries, and a chain with no path.
Seconds solve_chain(const ChainCosts& costs, std::span<Index> choice,
                    Interrupt interrupt = Interrupt());

}  // namespace shardwright::burst
