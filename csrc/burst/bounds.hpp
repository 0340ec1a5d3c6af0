#pragma once

#include <vector>

#include "burst/tables.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// The least that is left to do, up to the start of the block's join.
struct Remaining {
    /// The longest path.
    Seconds time = 0;
    /// The same from ranks other than the join's, which the data must still come back to.
    Seconds time_away = 0;
    /// GPU-time. Each task counts through its first input only, so areas add up.
    Seconds area = 0;
};

/// Critical-path and GPU-area bounds in one block, for one choice of its join.
class Bounds {
  public:
    Bounds(const Graph& graph, Block block, Index join_choice, Work& work);

    /// From the finish of `task` under `choice`, along all of its outputs.
    const Remaining& after_task(Index task, Index choice) const {
        return tasks_[(task - block_.fork) * choices_ + choice];
    }

    /// From the finish of the edge's `src` under `choice`, along this edge.
    const Remaining& along_edge(Index edge, Index choice) const {
        return edges_[(edge - first_edge_) * choices_ + choice];
    }

    /// The longest path from the start of a task that already has its inputs.
    Seconds from_start(Index task) const { return from_start_[task - block_.fork]; }

  private:
    Remaining into_join(const Graph& graph, Index edge, Index from, Index join_choice) const;
    Remaining into_task(const Graph& graph, Index edge, Index from) const;

    Block block_;
    std::size_t choices_;
    Index first_edge_;
    std::vector<Remaining> tasks_, edges_;
    std::vector<Seconds> from_start_;
};

}  // namespace shardwright::burst
