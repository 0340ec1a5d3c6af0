#pragma once

#include <span>
#include <vector>

#include "pipeline/cost/chunk.hpp"
#include "pipeline/schedule/custom.hpp"
#include "pipeline/schedule/outline.hpp"

namespace shardwright::pipeline {

/// Values of `Pipeline::split` that are not an offset into `Job::splits`.
inline constexpr Index best_split = -1;
inline constexpr Index even_split_only = -2;
/// The value of `Pipeline::rank_kinds` that is not an offset into `Job::rank_kinds`.
inline constexpr Index same_gpus = -1;

/// One schedule, and the settings to run on it. kernels/pipeline.py lists the fields in this order.
struct Pipeline {
    ScheduleKind kind;
    Shape shape;
    Index first_setting;
    Index end_setting;
    Index blocking_sends;
    Index split;
    Index rank_kinds;
};

/// Layouts of one model: each pipeline with each of its settings.
struct Job {
    Tables tables;
    std::span<const Pipeline> pipelines;
    std::span<const Index> splits;  ///< those given by hand, end to end
    bool forward_only;
    std::span<const ListedOp> order;    ///< of the pipelines whose kind is `custom`
    std::span<const Index> rank_kinds;  ///< each rank's kind of GPU, for pipelines of several kinds

    /// `recomputed` counts only if the setting leaves that number to a search.
    Setting setting_of(const Pipeline& pipeline, Index setting,
                       Index recomputed = max_layers) const;

    /// For any kind but `automatic`, which depends on the costs.
    Outline outline_of(const Pipeline& pipeline) const;

    /// The split that the pipeline is held to; empty if it is free to choose.
    Split fixed_split(const Pipeline& pipeline) const;
};

/// The same number of layers in each chunk, as nearly as they divide.
Split even_split(Index layers, Index chunks);

/// Throws InvalidArray, naming the entry, unless everything is in range.
void check(const Job& job);

}  // namespace shardwright::pipeline
