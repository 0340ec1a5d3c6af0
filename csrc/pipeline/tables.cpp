#include "pipeline/tables.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "common/errors.hpp"

namespace shardwright::pipeline {
namespace {

/// Keeps every sum over layers and micro-batches finite.
constexpr double largest_cost = 1e100;

template <class Row>
void check_rows(const char* name, std::span<const Row> rows) {
    using Fields = std::array<double, sizeof(Row) / sizeof(double)>;
    for (std::size_t row = 0; row < rows.size(); ++row) {
        const auto fields = std::bit_cast<Fields>(rows[row]);
        for (std::size_t field = 0; field < fields.size(); ++field) {
            if (fields[field] >= 0 && fields[field] <= largest_cost) continue;
            reject("field ", field, " of ", name, " ", row, " is ", fields[field],
                   "; it must be from 0 to ", largest_cost);
        }
    }
}

}  // namespace

Seconds Setting::send(Index from, Index to) const {
    const auto together = static_cast<Index>(std::clamp(step.stages_per_domain, 1.0, 1e9));
    return in_ticks(from / together == to / together ? step.near_send : step.far_send);
}

void check(const Tables& tables) {
    check_rows("unit", tables.units);
    check_rows("step", tables.steps);
    const auto layers = std::ssize(tables.layer_unit);
    if (layers < 1 || layers > max_layers) {
        reject("there are ", layers, " layers; there must be from 1 to ", max_layers);
    }
    for (Index layer = 0; layer < layers; ++layer) {
        const Index unit = tables.layer_unit[layer];
        if (unit >= first_block_unit && std::size_t(unit) < tables.units_per_setting) continue;
        reject("layer_unit[", layer, "] is ", unit, "; it must be the index of a block's unit");
    }
}

}  // namespace shardwright::pipeline
