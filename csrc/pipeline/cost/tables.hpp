#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "common/units.hpp"

namespace shardwright::pipeline {

// kernels/pipeline.py lists the fields of these four rows in the same order, and explains each.

/// What one unit's work costs one GPU for one micro-batch.
struct ComputeCost {
    Seconds forward, input_gradient, weight_gradient, host_forward, host_backward;
    Seconds near_send, far_send, link_taken, offload;
    Bytes inputs, activations, logits, deferred;
    Bytes forward_working, outer_forward_working, outer_working, working, carried;
};

struct ComputeStep {
    Seconds handoff, overhead;
    double host_serial, overlap_cost;
    Bytes memory_limit;
};

/// What one unit's parameters cost one GPU.
struct StateCost {
    Seconds first_gather, forward_gather, backward_gather;
    Seconds first_unpack, forward_unpack, backward_unpack;
    Seconds pack, reduce, last_reduce, late_reduce, optimizer, late_gather;
    Seconds fetch, flush, late_copy;
    Bytes weights, gradients, optimizer_state, buffers;
    Bytes gather_buffer, copy, whole_gradient, reduce_buffer, reduced, merged, update;
    Bytes shared_working, shared_carried;
    double keeps_copy;
};

struct StateStep {
    double stages_per_domain, keeps_last_block, shared_slowdown;
};

inline constexpr Index embedding_unit = 0;
inline constexpr Index head_unit = 1;
inline constexpr Index first_block_unit = 2;
inline constexpr Index max_layers = 1 << 14;
/// As a number of recomputed blocks: a search finds the fewest that fit.
inline constexpr Index fewest_blocks = -1;

/// Keeps a bound below the time, whatever the rounding of each duration to ticks.
inline constexpr double rounding_margin = 1 - 1e-5;

/// Rounds to a multiple of 2^-40 s, about a picosecond. Sums of such times are exact for over two
/// hours, so the order of adding never matters: shortcuts and the engine agree to the last bit.
inline Seconds in_ticks(Seconds time) {
    constexpr double shift = 4096;
    return (time + shift) - shift;
}

/// A setting's costs on one kind of GPU.
struct Costs {
    const ComputeCost* compute;  ///< [unit]
    const StateCost* state;      ///< [unit]
    const ComputeStep* compute_step;
    const StateStep* state_step;
    /// [unit], for a chunk's blocks after the first `recomputed`. Those cost as in `compute`.
    const ComputeCost* plain;
    Index recomputed;

    Seconds send(Index unit, bool is_near) const {
        return in_ticks(is_near ? compute[unit].near_send : compute[unit].far_send);
    }
    Index stages_per_domain() const {
        return Index(std::clamp(state_step->stages_per_domain, 1.0, 1e9));
    }

    bool operator==(const Costs&) const = default;
};

/// Layers in a row that are of one unit.
struct Run {
    Index first = 0, end = 0;

    Index layers() const { return end - first; }
};

/// Many settings of one model, as views of the caller's arrays.
///
/// A setting is one row for how it computes and one for how it shards its state. Few of each are
/// distinct, so the tables stay small.
struct Tables {
    std::span<const ComputeCost> compute;  ///< [row, unit]
    std::span<const ComputeStep> compute_steps;
    std::span<const StateCost> state;  ///< [row, unit]
    std::span<const StateStep> state_steps;
    std::span<const std::array<Index, 2>> rows;  ///< [setting, GPU kind]
    std::span<const Index> layer_unit;
    std::vector<Run> runs;  ///< of `layer_unit`
    Run longest_run;
    /// Both are empty if every setting treats all its blocks alike.
    std::span<const Index> plain_rows;  ///< [compute row]
    std::span<const Index> recomputed;  ///< [setting]
    std::ptrdiff_t units, gpu_kinds;
    Index leading_layers = 0;  ///< a split that is not given leaves these in the first chunk

    /// Sets `layer_unit` and its runs.
    void set_layers(std::span<const Index> unit_of_each);

    std::ptrdiff_t settings() const { return std::ssize(rows) / gpu_kinds; }
    Index layers() const { return static_cast<Index>(layer_unit.size()); }
    bool has_equal_layers() const { return units == first_block_unit + 1; }

    bool searches_blocks(Index setting) const {
        return !recomputed.empty() && recomputed[setting] == fewest_blocks;
    }

    Costs costs(Index setting, Index gpu_kind, Index blocks = max_layers) const {
        const auto [a, b] = rows[setting * gpu_kinds + gpu_kind];
        const ComputeCost* plain = &compute[(plain_rows.empty() ? a : plain_rows[a]) * units];
        return {&compute[a * units],
                &state[b * units],
                &compute_steps[a],
                &state_steps[b],
                plain,
                blocks};
    }
};

/// Throws InvalidArray, naming the entry, unless every index, and every cost that a setting reads,
/// is in range.
void check(const Tables& tables);

/// One way to run the model's units on a pipeline's GPUs: all but the schedule and the layer split.
struct Setting {
    const Tables* tables = nullptr;
    Index index = 0;
    std::span<const Index> rank_kinds = {};  ///< empty if every rank is of kind 0
    Index recomputed = max_layers;           ///< of each chunk's blocks
    Bytes headroom = 0;                      ///< allowed on top of every rank's limit
    /// The ranks in one NVLink domain, as on the first rank.
    Index together = tables ? on(0).stages_per_domain() : 1;

    Costs on(Index rank) const {
        return tables->costs(index, rank_kinds.empty() ? 0 : rank_kinds[rank], recomputed);
    }
    bool recomputes_some() const { return recomputed < tables->layers(); }
    /// Equal layers on equal GPUs, for which a balanced split is seldom far from the best.
    bool is_plain() const { return tables->has_equal_layers() && rank_kinds.empty(); }
    Bytes memory_limit(Index rank) const { return on(rank).compute_step->memory_limit + headroom; }

    /// Whether two ranks are in one NVLink domain. Each kind of GPU fills its own, in rank order.
    bool share_domain(Index rank, Index other) const {
        if (!rank_kinds.empty()) return mixed_share_domain(rank, other);
        return together > 1 && rank / together == other / together;
    }
    bool mixed_share_domain(Index rank, Index other) const;

    /// A unit's output, or its gradient, from one rank to another. The slower end sets the pace.
    Seconds send(Index unit, Index from, Index to) const;
};

}  // namespace shardwright::pipeline
