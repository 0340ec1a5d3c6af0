#include "engine/task_graph.hpp"

#include <algorithm>
#include <string>

#include "common/errors.hpp"

namespace shardwright {
namespace {

/// Branch-free, so that it vectorises: valid input is the case to make fast.
template <class Value, class Rule>
bool all_hold(std::span<const Value> values, Rule holds) {
    Value broken = 0;
    for (Value value : values) broken = holds(value) ? broken : Value{1};
    return broken == 0;
}

template <class Value, class Rule, class... Parts>
void require(const char* name, std::span<const Value> values, Rule holds, Parts... rule) {
    if (all_hold(values, holds)) return;
    const auto bad = std::ranges::find_if_not(values, holds);
    reject(name, "[", bad - values.begin(), "] is ", *bad, "; it must be ", rule...);
}

}  // namespace

Index check(const TaskGraph& graph) {
    const std::size_t tasks = graph.duration.size();
    if (tasks > max_tasks || graph.edge_src.size() > max_edges) {
        reject("the graph has ", tasks, " tasks and ", graph.edge_src.size(),
               " edges; the limits are ", max_tasks, " and ", max_edges);
    }
    if (graph.resource.size() != tasks) {
        reject("resource has ", graph.resource.size(), " entries and duration has ", tasks,
               "; give one of each per task");
    }
    if (graph.edge_src.size() != graph.edge_dst.size()) {
        reject("edge_src has ", graph.edge_src.size(), " entries and edge_dst has ",
               graph.edge_dst.size(), "; give one of each per edge");
    }
    const auto is_time = [](Seconds time) { return (time >= 0) & (time < infinity); };
    const auto is_resource = [](Index r) { return (r >= unlimited) & (r < max_resources); };
    const auto is_task = [n = static_cast<Index>(tasks)](Index t) { return (t >= 0) & (t < n); };
    require("duration", graph.duration, is_time, "finite and at least 0");
    require("resource", graph.resource, is_resource, "-1 (unlimited) or below ", max_resources);
    require("edge_src", graph.edge_src, is_task, "the index of one of the ", tasks, " tasks");
    require("edge_dst", graph.edge_dst, is_task, "the index of one of the ", tasks, " tasks");

    Index highest = unlimited;
    for (Index resource : graph.resource) highest = std::max(highest, resource);
    return highest + 1;
}

void reject_cycle(const TaskGraph& graph, std::span<const Index> blocked) {
    // Every blocked task waits for another, so following those waits ends in a cycle.
    std::vector<Index> waits_for(blocked.size(), none);
    Index task = none;
    for (std::size_t edge = 0; edge < graph.edge_src.size(); ++edge) {
        if (blocked[graph.edge_src[edge]] <= 0) continue;
        task = graph.edge_dst[edge];
        waits_for[task] = graph.edge_src[edge];
    }
    for (std::size_t step = 0; step < blocked.size(); ++step) task = waits_for[task];

    std::vector<Index> cycle{task};
    while (waits_for[cycle.back()] != task) cycle.push_back(waits_for[cycle.back()]);
    std::ranges::reverse(cycle);
    std::ranges::rotate(cycle, std::ranges::min_element(cycle));

    constexpr std::size_t most_shown = 12;
    std::string path;
    for (std::size_t i = 0; i < std::min(cycle.size(), most_shown); ++i) {
        path += std::to_string(cycle[i]) + " -> ";
    }
    reject("the edges form a cycle: task ", path, cycle.size() > most_shown ? "... -> " : "",
           cycle.front(), "; remove one of these edges");
}

}  // namespace shardwright
