#pragma once

#include <array>
#include <map>
#include <vector>

#include "burst/overlap/passes.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// A block with its choices made, and lanes to run on. Tasks count from the fork, which is on the
/// first lane.
///
/// The whole lanes come first. They may be followed by the two halves of each, on which a task
/// takes half the GPUs. Each half has a compute stream and a link, and a whole lane takes both.
struct Branches {
    static constexpr Index most_whole = 4, most_halved = 2, most_lanes = 3 * most_halved;

    struct Edge {
        Index src, dst, returns;
        /// One way: [the source's lane, the reader's].
        std::array<Seconds, most_lanes * most_lanes> move;

        auto operator<=>(const Edge&) const = default;
    };

    Index whole, lanes;
    /// [task, lane]; `infinity` where it cannot run. The fork and the join take no time.
    std::vector<std::array<Paced, most_lanes>> own;
    std::vector<Index> bucket;
    /// Sorted by `dst`.
    std::vector<Edge> edges;

    /// The first and the last half that a lane takes.
    std::pair<Index, Index> halves(Index lane) const {
        if (lane < whole) return {2 * lane, 2 * lane + 1};
        return {lane - whole, lane - whole};
    }

    auto operator<=>(const Branches&) const = default;
};

/// A way to run a block. Both lists run from the fork to the join.
struct Deal {
    std::vector<Index> lane, order;
    Paced time;
};

/// Deals the branches of a block out to its lanes, and orders them. It remembers what it found.
class Dealer {
  public:
    /// The best found at that blend, with the join on the first lane or the second.
    const Deal& deal(const Branches& branches, Blend blend, Index join_lane, Work& work);

  private:
    std::map<std::pair<Blend, Index>, Deal> deals_;
};

/// Equal blocks share a dealer, within a graph and between the tables of one search.
struct Dealers {
    std::map<Branches, Dealer> of_block;
};

}  // namespace shardwright::burst
