#pragma once

#include <vector>

#include "burst/overlap/passes.hpp"

namespace shardwright::burst {

/// Each task's choice, the first of its consecutive ranks, and the tasks in the order they run.
struct Placement {
    std::vector<Index> choice, first, order;

    auto operator<=>(const Placement&) const = default;
};

/// The rank after the last that it uses.
Index extent(const Graph& graph, const Placement& placement);

/// The first rank from `lowest` on at which `count` ranks span as few domains as they can.
Index aligned(const Graph& graph, Index lowest, Index count);

/// The rank after `copies` aligned runs of `count` ranks.
Index room_for(const Graph& graph, Index count, Index copies);

/// Both ways, on the placement's ranks.
Seconds transfer(const Graph& graph, const Placement& placement, Index edge);

/// Cuts the tasks into runs with about a `stages`-th of `load` each, where that moves least, and
/// shifts each to the ranks below `room` that bear least so far. Tasks that share a weight shift
/// together.
Placement in_stages(const Step& step, Placement placement, std::span<const double> load,
                    Index stages, Index room);

}  // namespace shardwright::burst
