#include "pipeline/cost/tables.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "common/errors.hpp"

namespace shardwright::pipeline {
namespace {

/// Keeps every sum over layers and micro-batches finite.
constexpr double largest_cost = 1e100;

template <class Row>
using Fields = std::array<double, sizeof(Row) / sizeof(double)>;

/// Without a branch: a field's bits, as a number, are from 0 to the limit's. It fails on -0 too.
template <class Row>
bool is_surely_in_range(const Row& row) {
    constexpr auto limit = std::bit_cast<std::uint64_t>(largest_cost);
    std::uint64_t signs = 0;
    for (std::size_t at = 0; at < sizeof(Row); at += sizeof(double)) {
        std::uint64_t bits;
        std::memcpy(&bits, reinterpret_cast<const char*>(&row) + at, sizeof bits);
        signs |= bits | (limit - bits);
    }
    return signs >> 63 == 0;
}

/// Each entry of `is_read` stands for an equal share of the rows.
template <class Row>
void check_rows(const char* name, std::span<const Row> rows, std::span<const char> is_read) {
    const std::size_t each = is_read.empty() ? 0 : rows.size() / is_read.size();
    for (std::size_t entry = 0; entry < is_read.size(); ++entry) {
        for (std::size_t row = entry * each; is_read[entry] && row < (entry + 1) * each; ++row) {
            if (is_surely_in_range(rows[row])) continue;
            const auto fields = std::bit_cast<Fields<Row>>(rows[row]);
            for (std::size_t field = 0; field < fields.size(); ++field) {
                if (fields[field] >= 0 && fields[field] <= largest_cost) continue;
                reject("field ", field, " of ", name, " ", row, " is ", fields[field],
                       "; it must be from 0 to ", largest_cost);
            }
        }
    }
}

}  // namespace

void Tables::set_layers(std::span<const Index> unit_of_each) {
    layer_unit = unit_of_each;
    runs.clear();
    longest_run = {};
    for (Index layer = 0; layer < std::min(layers(), max_layers); ++layer) {
        if (layer == 0 || layer_unit[layer] != layer_unit[layer - 1])
            runs.push_back({layer, layer});
        ++runs.back().end;
        if (runs.back().layers() > longest_run.layers()) longest_run = runs.back();
    }
}

bool Setting::mixed_share_domain(Index rank, Index other) const {
    const Index kind = rank_kinds[rank], stages = on(rank).stages_per_domain();
    if (stages == 1 || rank_kinds[other] != kind) return false;
    const auto place = [&](Index of) { return std::ranges::count(rank_kinds.first(of), kind); };
    return place(rank) / stages == place(other) / stages;
}

Seconds Setting::send(Index unit, Index from, Index to) const {
    const bool is_near = share_domain(from, to);
    const auto from_end = [&](Index rank) { return on(rank).send(unit, is_near); };
    return std::max(from_end(from), from_end(to));
}

void check(const Tables& tables) {
    for (const auto& [compute, state] : tables.rows) {
        if (compute < 0 || compute >= std::ssize(tables.compute_steps)) {
            reject("there is no compute row ", compute);
        }
        if (state < 0 || state >= std::ssize(tables.state_steps)) {
            reject("there is no state row ", state);
        }
    }
    for (Index row : tables.plain_rows) {
        if (row < 0 || row >= std::ssize(tables.compute_steps))
            reject("plain_rows has ", row, "; it must be the index of a compute row");
    }
    for (Index blocks : tables.recomputed) {
        if (blocks < fewest_blocks)
            reject("recomputed has ", blocks, "; it must be at least ", fewest_blocks);
    }
    // A search often takes a few settings of large tables.
    std::vector<char> reads_compute(tables.compute_steps.size()),
        reads_state(tables.state_steps.size());
    for (const auto& [compute, state] : tables.rows) {
        reads_compute[compute] = reads_state[state] = true;
        if (!tables.plain_rows.empty()) reads_compute[tables.plain_rows[compute]] = true;
    }
    check_rows("compute unit", tables.compute, reads_compute);
    check_rows("compute step", tables.compute_steps, reads_compute);
    check_rows("state unit", tables.state, reads_state);
    check_rows("state step", tables.state_steps, reads_state);
    const auto layers = std::ssize(tables.layer_unit);
    if (layers < 1 || layers > max_layers) {
        reject("there are ", layers, " layers; there must be from 1 to ", max_layers);
    }
    if (tables.leading_layers < 0 || tables.leading_layers > layers)
        reject("leading_layers is ", tables.leading_layers, "; it must be from 0 to ", layers);
    for (Index layer = 0; layer < layers; ++layer) {
        const Index unit = tables.layer_unit[layer];
        if (unit >= first_block_unit && unit < tables.units) continue;
        reject("layer_unit[", layer, "] is ", unit, "; it must be the index of a block's unit");
    }
}

}  // namespace shardwright::pipeline
