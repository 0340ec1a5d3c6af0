#pragma once

#include <span>
#include <vector>

#include "common/interrupt.hpp"
#include "engine/task_graph.hpp"

namespace shardwright {

/// Where a replay writes, one entry per task. The caller owns the memory.
struct TaskTimes {
    std::span<Seconds> start;
    std::span<Seconds> finish;
    /// The task whose finish let this one start, or `none`. May be left empty.
    std::span<Index> cause = {};
};

/// Replays the graph and returns when its last task finishes.
///
/// A resource runs its tasks one at a time, in the order they became ready; tasks readied by one
/// event go by index. Equal finish times are handled in the order the tasks started, and a freed
/// resource starts its waiting task before any newly ready task starts.
Seconds simulate(const TaskGraph& graph, TaskTimes times, Interrupt interrupt = Interrupt());

/// The chain of causes that ends in the last task to finish, earliest first.
std::vector<Index> critical_path(const TaskTimes& times);

}  // namespace shardwright
