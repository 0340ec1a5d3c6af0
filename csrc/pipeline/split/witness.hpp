#pragma once

#include <vector>

#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {

/// A sum over chunks that the step time, or a rank's peak, cannot be below under any split: one
/// path through the step, or one moment of it. It is exact for the split that it was found on.
class Witness {
  public:
    /// The critical path, and the step time.
    static Witness critical_path(Stages& stages, const Outline& outline, bool blocking_sends);

    /// For each rank: the way there, all of its passes back to back and, if it drains, the way
    /// back.
    static std::vector<Witness> busy_ranks(const Outline& outline, bool blocking_sends);

    /// When the rank holds the most.
    static Witness fullest_moment(Stages& stages, const Outline& outline, Index rank);

    /// The rank whose memory this bounds, or `none` if it bounds the step time.
    Index rank = none;

    bool involves(Index chunk) const {
        const Part& own = parts_[chunk];
        return own.first != own.end || own.receives || (chunk == 0 && rank == none);
    }

    /// The chunk's share, if it were of this class.
    double part(const Stages& stages, Index chunk, PricedChunk* priced_as) const {
        const Part& own = parts_[chunk];
        priced_as->prepare(own.needs);
        double sum = chunk == 0 && rank == none ? stages.overhead() : 0;
        if (own.receives) sum += own.receives * stages.receive(chunk, priced_as);
        for (Index i = own.first; i < own.end; ++i)
            sum += terms_[i].count * priced_as->figure(terms_[i].offset);
        return sum;
    }

    double value(const Stages& stages) const;

  private:
    class Builder;

    /// So many times one of a chunk's `PricedChunk::Figures`.
    struct Term {
        Index offset, count;
    };
    /// What it counts of one chunk.
    struct Part {
        Index first = 0, end = 0;  ///< in `terms_`
        Index receives = 0;        ///< sends across the cut before it, in either direction
        PricedChunk::Needs needs = 0;
    };

    std::vector<Term> terms_;
    std::vector<Part> parts_;
};

}  // namespace shardwright::pipeline
