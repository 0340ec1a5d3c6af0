#pragma once

#include "pipeline/cost/job.hpp"

namespace shardwright::pipeline {

/// Sums over the whole model, which bound a step before its layers are split.
class ModelTotals {
  public:
    /// Each unit counts as on the kind of GPU where it costs least.
    explicit ModelTotals(const Job& job);

    /// What the bounds need of a pipeline.
    struct Spread {
        /// With a finite `reach`, the bound is no longer a proof: it takes a balanced split to
        /// be at most so many times slower than the best.
        Spread(const Job& job, const Pipeline& pipeline, double reach);

        double chunks, micro_batches;
        double share;  ///< of the model, for each rank
        /// The least step, in passes of one micro-batch through the model, with filling and
        /// draining.
        double trips = 0;
    };

    /// No split does better than giving each rank the same share.
    Seconds time_bound(Index setting, const Spread& spread) const;
    Bytes memory_bound(Index setting, const Spread& spread) const;

    bool may_fit(Index setting, const Spread& spread) const {
        return memory_bound(setting, spread) <= compute_[rows_of(setting)[0]].limit;
    }

    /// A looser `time_bound`, which depends only on the ranks and the micro-batches.
    Seconds compute_bound(Index setting, const Spread& spread) const;

  private:
    struct Compute {
        Seconds passes = -1;  ///< for one micro-batch; below 0 until it is summed
        Seconds handoffs = infinity, overhead = infinity;
        Bytes saved = 0, limit = 0;
    };
    struct State {
        Seconds packing = -1;  ///< likewise
        Seconds traffic = 0;   ///< the link, for one micro-batch
        Seconds once = 0;      ///< the link, once a step
        Seconds late = 0;      ///< after the last pass
        Seconds spared = 0;    ///< of `traffic`, by each chunk that keeps its last block
        Bytes held = 0;
    };

    /// On one kind of GPU, settings share their sums as they share their rows.
    std::array<Index, 2> rows_of(Index setting) const {
        return tables_.gpu_kinds == 1 ? tables_.rows[setting] : std::array{setting, setting};
    }
    template <class Figures>
    auto add_up(Index setting, Figures figures) const;
    Compute sum_compute(Index setting) const;
    State sum_state(Index setting) const;

    const Tables& tables_;
    bool trains_;
    std::vector<Index> copies_;  ///< of each unit
    std::vector<Compute> compute_;
    std::vector<State> state_;
};

inline Seconds ModelTotals::time_bound(Index setting, const Spread& spread) const {
    const auto [a, b] = rows_of(setting);
    const Compute& compute = compute_[a];
    const State& state = state_[b];
    const Seconds passes = compute.passes + state.packing + spread.chunks * compute.handoffs;
    const Seconds link =
        spread.micro_batches * (state.traffic - spread.chunks * state.spared) + state.once;
    const Seconds busy = std::max(spread.micro_batches * passes, link) + state.late;
    return rounding_margin *
           (std::max(busy * spread.share, passes * spread.trips) + compute.overhead);
}

inline Bytes ModelTotals::memory_bound(Index setting, const Spread& spread) const {
    const auto [a, b] = rows_of(setting);
    return rounding_margin * (compute_[a].saved + state_[b].held) * spread.share;
}

inline Seconds ModelTotals::compute_bound(Index setting, const Spread& spread) const {
    const Compute& compute = compute_[rows_of(setting)[0]];
    return rounding_margin *
           (spread.micro_batches * compute.passes * spread.share + compute.overhead);
}

}  // namespace shardwright::pipeline
