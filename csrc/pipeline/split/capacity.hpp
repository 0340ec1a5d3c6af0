#pragma once

#include <vector>

#include "pipeline/cost/job.hpp"

namespace shardwright::pipeline {

/// What each rank of a pipeline has room for, before the layers are split. Every figure is a lower
/// bound that adds up over units, so it holds for all splits.
class Capacity {
  public:
    /// The least that a unit adds to a rank.
    struct Load {
        Seconds pass;  ///< on the compute stream, for one micro-batch
        Seconds lead;  ///< to the wait of later ranks, for their first input and last gradient
        Seconds late;  ///< once the rank's passes are done
        Seconds link;  ///< in the whole step
        Bytes state, saved, working, buffers;
        /// Where only some blocks are recomputed, each adds one of these to `pass` or to `saved`.
        Seconds if_recomputed = 0;
        Bytes if_plain = 0;
    };

    /// For a named or custom schedule.
    Capacity(const Job& job, const Pipeline& pipeline);

    /// For any order of the passes on these ranks.
    Capacity(const Job& job, const Pipeline& pipeline, std::span<const Index> rank_of_chunk);

    Capacity(Capacity&&) = default;

    /// Makes this the setting that the other methods answer for.
    void take(const Setting& setting);

    /// For a setting that recomputes some blocks, takes another number of them.
    void recount(Index recomputed) { recount(recomputed, recomputed); }

    /// The same, but `may_hold` then answers for any number in this range.
    void recount(Index fewest, Index most) {
        setting_.recomputed = fewest, most_recomputed_ = most;
    }

    /// False only if every split is slower than `time`, or has a rank above `memory` or, with
    /// `must_fit`, above its own limit.
    bool may_hold(Seconds time, bool must_fit = true, Bytes memory = infinity) const;

    struct Rank {
        std::span<const Index> chunks = {};
        Index lightest = none;  ///< the chunk with the fewest micro-batches in flight
        double surplus = 0;     ///< over that many, in the chunks that must have a layer
        Index least_layers = 0;
        double in_flight = 0;  ///< in all of its chunks
        bool has_embedding = false, has_head = false;
    };

    const Setting& setting() const { return setting_; }
    std::span<const Rank> ranks() const { return ranks_; }
    Shape shape() const { return shape_; }
    Index chunks() const { return shape_.chunks(); }
    std::span<const Index> in_flight() const { return in_flight_; }
    Index in_flight(Index chunk) const { return in_flight_[chunk]; }
    const Load& load(Index rank, Index unit) const { return loads_of(rank)[unit]; }

    /// Only the chunks with the embedding or the head may go without a layer, while layers last.
    Index least_layers(Index chunk) const {
        return chunk == 0 ? least_at_first_ : chunk < end_of_filled_;
    }

    /// Those that are left once each chunk has its least.
    Index spare_layers() const {
        return tables_.layers() - least_layers(0) - least_layers(1) * (chunks() - 2);
    }

    double count_splits() const;

    /// What is left of `memory` for the state and the saved tensors of the rank's layers.
    Bytes room_for_layers(Index rank, Bytes memory) const;

  private:
    Capacity(const Tables& tables, const Pipeline& pipeline, bool trains);
    void place(std::span<const Index> rank_of_chunk);
    Load load_of(const Costs& costs, Index unit) const;
    Load load_of(const Costs& costs, Index unit, const ComputeCost& compute) const;

    Bytes room_beside(const Rank& rank, const Load* loads, Bytes memory) const;

    template <bool recomputes_some, bool is_uniform>
    bool holds(Seconds time, bool must_fit, Bytes memory) const;

    /// A row holds each unit's load, then the least over the blocks.
    const Load* loads_of(Index rank) const {
        const Index kind = setting_.rank_kinds.empty() ? 0 : setting_.rank_kinds[rank];
        return &loads_[kind * (tables_.units + 1)];
    }

    const Tables& tables_;
    Shape shape_;
    bool blocking_sends_;
    bool trains_;
    bool drains_ = false;   ///< every rank ends on a whole backward
    bool looped_ = false;   ///< a rank is fullest as its last chunk starts its first backward
    bool in_order_ = true;  ///< rank `r` holds chunk `r`
    Index least_at_first_, end_of_filled_;
    std::vector<Index> in_flight_;
    std::vector<Index> by_rank_;  ///< the chunks, which the ranks have views of
    std::vector<Rank> ranks_;
    std::vector<Index> copies_;  ///< of each unit, then of all blocks

    Setting setting_;
    Index most_recomputed_ = 0;
    std::vector<Load> loads_;
    Seconds fixed_ = 0;  ///< in the step, outside every rank's passes
    Seconds near_send_ = 0, far_send_ = 0;
    Seconds start_ = 0;     ///< the embedding's own gather and, if it drains, reduction
    Bytes most_freed_ = 0;  ///< by recomputing one block
    mutable std::vector<double> placed_;
};

}  // namespace shardwright::pipeline
