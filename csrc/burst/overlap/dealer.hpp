#pragma once

#include <array>
#include <map>
#include <vector>

#include "burst/overlap/passes.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// A block with its choices made, and lanes to run on. Tasks count from the fork.
///
/// The whole lanes come first. They may be followed by the two halves of each, on which a task
/// takes half the GPUs, and then by a wide lane, for a fork or join that is wider than the others.
struct Branches {
    static constexpr Index most_whole = 4, most_halved = 2, most_lanes = 3 * most_halved + 1;

    /// The ranks are cut into strips at the lanes' ends. Each has a compute stream and a link.
    struct Strips {
        Index first, end;

        auto operator<=>(const Strips&) const = default;
    };

    struct Edge {
        Index src, dst, returns;
        /// One way: [the source's lane, the reader's].
        std::array<Seconds, most_lanes * most_lanes> move;

        auto operator<=>(const Edge&) const = default;
    };

    /// How many lanes are whole, and how many are halves.
    Index whole, halves;
    Index fork_lane;
    std::vector<Strips> lanes;
    /// [task, lane]; `infinity` where it cannot run. The fork and the join take no time.
    std::vector<std::array<Paced, most_lanes>> own;
    std::vector<Index> bucket;
    /// Sorted by `dst`.
    std::vector<Edge> edges;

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
    /// With the join on that lane. None is as fast as another in both passes at both paces.
    const std::vector<Deal>& deals(const Branches& branches, Index join_lane, Work& work);

  private:
    std::map<Index, std::vector<Deal>> deals_;
};

/// Equal blocks share a dealer, within a graph and between the tables of one search.
struct Dealers {
    std::map<Branches, Dealer> of_block;
};

}  // namespace shardwright::burst
