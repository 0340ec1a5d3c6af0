#pragma once

#include <span>
#include <vector>

#include "burst/plan.hpp"

namespace shardwright::burst {

/// Starts each task, in order, as early as its inputs and its ranks allow.
Plan run_in_order(const Graph& graph, std::vector<Placed> tasks);

/// The same for tasks that all begin at rank 0, and so run one after another.
Plan run_from_rank_zero(const Graph& graph, std::span<const Index> choice);

/// Renumbers the ranks to leave out GPUs that no task uses, where that changes no cost.
std::vector<Placed> packed(const Graph& graph, std::vector<Placed> tasks);

}  // namespace shardwright::burst
