#pragma once

#include <optional>

#include "pipeline/split/capacity.hpp"
#include "pipeline/split/witness.hpp"

namespace shardwright::pipeline {

/// A witness, and the most that it may be.
struct Limit {
    const Witness* witness;
    double most;

    /// By how much a value passes it, as a share.
    double excess(double value) const {
        return value > most ? (value - most) / (most + 1e-100) : 0;
    }
};

/// The moves of one or two layers between any two chunks of the split now in `stages`.
class Moves {
  public:
    Moves(Stages& stages, const Capacity& capacity);

    /// The move with the least excess over all limits, if that is below `least`. From one call to
    /// the next, the list of limits may only grow at its end.
    std::optional<Split> best(std::span<const Limit> limits, double least);

    const Split& split() const { return split_; }

  private:
    static constexpr std::array<Index, 4> shifts = {-1, 1, -2, 2};

    /// A move shifts every cut between two chunks. These are a chunk's classes, or null, as the
    /// first of the two, one between them, and the last.
    struct Roles {
        PricedChunk *first, *between, *last;
    };

    /// A witness's value after a move is a term for its first chunk plus one for its last.
    struct Terms {
        double now = 0;
        std::vector<double> first, last;  ///< [shift, chunk]
    };

    Terms terms_of(const Limit& limit) const;

    Stages& stages_;
    const Split split_;
    const Index chunks_;
    std::vector<PricedChunk*> classes_;
    std::vector<Roles> roles_;        ///< [shift, chunk]
    std::vector<Terms> terms_;        ///< for each limit, from when it is first needed
    std::vector<std::size_t> order_;  ///< of the limits: the latest to rule out a move comes first
};

}  // namespace shardwright::pipeline
