#pragma once

#include <set>
#include <tuple>
#include <vector>

#include "burst/overlap/bound/relaxed.hpp"

namespace shardwright::burst {

/// How closely `RelaxedChain::tighten` looks.
struct Effort {
    /// As `bound_by_places` takes it.
    std::size_t most_ways;
    /// One look follows a block's time up to this share past its bound so far.
    double stride;
};

/// A step's blocks, one after another, each with its bounds.
class RelaxedChain {
  public:
    /// Only the edges that are `kept` count.
    RelaxedChain(Relaxed step, const std::vector<bool>& kept, Work& work);

    const Relaxed relaxed;

    const std::vector<BlockBound>& blocks() const { return blocks_; }

    /// The least time from the finish of a block's fork on.
    Seconds rest(std::size_t block, Index from) const {
        return rest_[block * relaxed.graph.choices() + from];
    }

    /// Bounds the blocks on the shortest way through the chain by their places, until that way has
    /// no other blocks or `work` reaches `cap`. All edges must be kept, and the update `of_mean`.
    void tighten(Effort effort, std::int64_t cap, Work& work);

  private:
    /// A block, with the choices of its fork and its join.
    using Crossing = std::tuple<std::size_t, Index, Index>;

    Seconds from_join(std::size_t block, Index to) const;
    Seconds rest_by(std::size_t block, Index from, Index to) const;
    void find_rests(Work& work);
    bool raise(Crossing crossing, Effort effort, std::set<Crossing>& settled, Work& work);

    std::vector<BlockBound> blocks_;
    std::vector<Seconds> rest_;
};

}  // namespace shardwright::burst
