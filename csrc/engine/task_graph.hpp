#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/units.hpp"

namespace shardwright {

inline constexpr std::size_t max_tasks = 50'000'000;
inline constexpr std::size_t max_edges = 200'000'000;
inline constexpr Index max_resources = 1 << 24;

/// The resource that runs any number of tasks at once.
inline constexpr Index unlimited = -1;

/// Tasks on resources, as views of the caller's arrays.
struct TaskGraph {
    std::span<const Seconds> duration;
    std::span<const Index> resource;
    std::span<const Index> edge_src;
    std::span<const Index> edge_dst;
};

/// Throws InvalidArray, naming the entry, unless the arrays form a graph. Cycles pass.
/// Returns the number of resources.
Index check(const TaskGraph& graph);

/// Throws InvalidArray with the tasks of one cycle. `blocked` is positive for each task that never
/// became ready.
[[noreturn]] void reject_cycle(const TaskGraph& graph, std::span<const Index> blocked);

}  // namespace shardwright
