#pragma once

#include <array>
#include <span>

#include "common/units.hpp"

namespace shardwright::pipeline {

/// What one unit (the embedding, the head, or a kind of block) costs one GPU for one micro-batch.
/// kernels/pipeline.py lists these fields in the same order.
struct UnitCost {
    Seconds forward;
    Seconds input_gradient;  ///< with any recompute
    Seconds weight_gradient;
    Seconds host_forward;  ///< to launch the kernels
    Seconds host_backward;

    Seconds first_gather;     ///< before the step's first forward only
    Seconds forward_gather;   ///< before every forward
    Seconds backward_gather;  ///< before every backward
    Seconds reduce;           ///< after every backward
    Seconds last_reduce;      ///< after the step's last backward only
    Seconds late_reduce;      ///< once all of the rank's passes are done
    Seconds optimizer;
    Seconds late_gather;  ///< after the optimizer

    Bytes weights;
    Bytes gradients;
    Bytes optimizer_state;
    Bytes buffers;      ///< shared by all blocks of a rank
    Bytes activations;  ///< held from forward to backward
    Bytes logits;       ///< likewise
    Bytes deferred;     ///< held from input gradient to weight gradient, where those are apart
    Bytes working;      ///< on top of all that, while the unit runs
};

/// What a step costs besides its units. kernels/pipeline.py lists these fields in the same order.
struct StepCost {
    Seconds near_send;  ///< between stages in one NVLink domain
    Seconds far_send;
    double stages_per_domain;
    Seconds link_taken;     ///< what a pass's send takes from the data-parallel traffic on its NIC
    Seconds handoff;        ///< a pipeline's bookkeeping for each pass
    Seconds overhead;       ///< once a step
    double host_serial;     ///< the share of the shorter of host and device time that is not hidden
    double overlap_cost;    ///< compute lost for each second of traffic that runs beside it
    double lazy_gradients;  ///< 1 if gradients appear only as backward frees activations, else 0
    Bytes memory_limit;
};

inline constexpr Index embedding_unit = 0;
inline constexpr Index head_unit = 1;
inline constexpr Index first_block_unit = 2;
inline constexpr std::size_t max_units = 6;
inline constexpr Index max_layers = 1 << 14;

/// One way to run the model's units: everything in a layout but the schedule and the layer split.
struct Setting {
    std::array<UnitCost, max_units> units;
    Index unit_count;
    std::span<const Index> layer_unit;  ///< the unit of each layer
    StepCost step;

    bool has_equal_layers() const { return unit_count == first_block_unit + 1; }

    Index layers() const { return static_cast<Index>(layer_unit.size()); }

    /// A send from one pipeline rank to another.
    Seconds send(Index from, Index to) const;
};

/// Many settings of one model, as views of the caller's arrays.
///
/// A setting's costs are the sum of two rows: one for how it computes, one for how it shards its
/// state. Few of each are distinct, so the tables stay small.
struct Tables {
    std::span<const UnitCost> units;  ///< [row, unit]
    std::span<const StepCost> steps;  ///< [row]
    std::span<const std::array<Index, 2>> rows_of_setting;
    std::span<const Index> layer_unit;
    std::size_t unit_count;

    std::ptrdiff_t settings() const { return std::ssize(rows_of_setting); }
    Setting operator[](std::size_t setting) const;
};

/// Throws InvalidArray, naming the entry, unless every cost and index is in range.
void check(const Tables& tables);

/// Rounds to a multiple of 2^-40 s, about a picosecond. Sums of such times are exact for over two
/// hours, so the order of adding never matters: shortcuts and the engine agree to the last bit.
inline Seconds in_ticks(Seconds time) {
    constexpr double shift = 4096;
    return (time + shift) - shift;
}

}  // namespace shardwright::pipeline
