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
using Fields = std::array<double, sizeof(Row) / sizeof(double)>;

template <class Row>
Row sum(const Row& a, const Row& b) {
    auto fields = std::bit_cast<Fields<Row>>(a);
    const auto others = std::bit_cast<Fields<Row>>(b);
    for (std::size_t i = 0; i < fields.size(); ++i) fields[i] += others[i];
    return std::bit_cast<Row>(fields);
}

template <class Row>
void check_rows(const char* name, std::span<const Row> rows) {
    for (std::size_t row = 0; row < rows.size(); ++row) {
        const auto fields = std::bit_cast<Fields<Row>>(rows[row]);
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

Setting Tables::operator[](std::size_t index) const {
    const auto [a, b] = rows_of_setting[index];
    Setting setting;
    setting.unit_count = Index(unit_count);
    setting.layer_unit = layer_unit;
    setting.step = sum(steps[a], steps[b]);
    for (std::size_t i = 0; i < unit_count; ++i) {
        UnitCost& unit = setting.units[i] =
            sum(units[a * unit_count + i], units[b * unit_count + i]);
        if (setting.step.lazy_gradients > 0) {
            unit.gradients -= std::min(unit.gradients, unit.activations + unit.logits);
        }
    }
    return setting;
}

void check(const Tables& tables) {
    if (tables.unit_count > max_units) {
        reject("there are ", tables.unit_count, " units; the limit is ", max_units);
    }
    for (const auto& rows : tables.rows_of_setting) {
        for (Index row : rows) {
            if (row < 0 || row >= std::ssize(tables.steps)) reject("there is no row ", row);
        }
    }
    check_rows("unit", tables.units);
    check_rows("step", tables.steps);
    const auto layers = std::ssize(tables.layer_unit);
    if (layers < 1 || layers > max_layers) {
        reject("there are ", layers, " layers; there must be from 1 to ", max_layers);
    }
    for (Index layer = 0; layer < layers; ++layer) {
        const Index unit = tables.layer_unit[layer];
        if (unit >= first_block_unit && std::size_t(unit) < tables.unit_count) continue;
        reject("layer_unit[", layer, "] is ", unit, "; it must be the index of a block's unit");
    }
}

}  // namespace shardwright::pipeline
