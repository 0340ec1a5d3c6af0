#pragma once

#include <array>
#include <optional>
#include <vector>

#include "pipeline/pass.hpp"

namespace shardwright::pipeline {

/// Sums over a rank's chunks, named as in UnitCost.
struct RankTotals {
    Seconds late_reduce = 0, optimizer = 0, late_gather = 0;
    Bytes weights = 0, gradients = 0, optimizer_state = 0, buffers = 0;

    Bytes resident() const { return weights + gradients + optimizer_state + buffers; }
};

/// A rank's memory while a pass runs, and after it, over that before it.
struct Growth {
    Bytes rise, net;
};

inline constexpr Index work_kinds = 4;

/// A setting cut into chunks and dealt to ranks. Equal chunks are priced once, and only on demand.
class Stages {
  public:
    Stages(const Setting& setting, const Schedule& schedule, Split split);

    const Setting& setting() const { return setting_; }
    const Split& split() const { return split_; }
    const Chunk& chunk(Index index) const { return priced(index).chunk; }
    const ChunkTotals& totals(Index chunk) const { return priced(chunk).totals; }
    const RankTotals& rank(Index index) const { return ranks_[index]; }

    /// Chunks of one class hold the same units.
    Index class_of(Index chunk) const { return which_[chunk]; }

    const Growth& growth(Index chunk, Work work) {
        auto& known = distinct_[which_[chunk]].growths[Index(work)];
        if (!known) known = measure_growth(chunk, work);
        return *known;
    }

    const Streams<Delay>& pass(Index chunk, PassKind kind) {
        auto& known = distinct_[which_[chunk]].passes[Index(kind)];
        if (!known) known = summarise(chunk, kind);
        return *known;
    }

    /// The send that follows this work, or 0 if its result stays on the rank.
    Seconds send(Index chunk, Work work) const;

    /// From the moment that every gradient is reduced to the end of the step.
    Seconds closing() const;

  private:
    struct Priced {
        Chunk chunk;
        ChunkTotals totals;
        std::array<std::optional<Streams<Delay>>, pass_kinds> passes = {};
        std::array<std::optional<Growth>, work_kinds> growths = {};
    };

    const Priced& priced(Index chunk) const { return distinct_[which_[chunk]]; }
    Streams<Delay> summarise(Index chunk, PassKind kind);
    Growth measure_growth(Index chunk, Work work) const;

    Setting setting_;
    std::span<const Index> rank_of_chunk_;
    Split split_;
    std::vector<Priced> distinct_;
    std::vector<Index> which_;
    std::vector<RankTotals> ranks_;
    std::vector<UnitTimes> scratch_;
};

}  // namespace shardwright::pipeline
