#include "burst/bounds.hpp"

#include <algorithm>

namespace shardwright::burst {
namespace {

constexpr Remaining impossible{infinity, infinity, infinity};

/// Data that is away from rank 0 can stay put on its way back only in a wider task.
Seconds way_home(const Graph& graph, Index edge, Index from, Index to) {
    const bool widens = graph.width(graph.dst(edge), to) > graph.width(graph.src(edge), from);
    return graph.transfers(edge, from, widens ? in_place : nearby)[to];
}

}  // namespace

Bounds::Bounds(const Graph& graph, Block block, Index join_choice, Work& work)
    : block_(block),
      choices_(graph.choices()),
      first_edge_(graph.first_input(block.fork + 1)),
      tasks_((block.size() + 1) * choices_, impossible),
      edges_((graph.first_input(block.join + 1) - first_edge_) * choices_, impossible),
      from_start_(block.size() + 1, infinity) {
    for (Index task = block.join - 1; task >= block.fork; --task) {
        Seconds& shortest = from_start_[task - block.fork];
        for (Index choice = 0; choice < graph.choices(); ++choice) {
            if (graph.own(task, choice) == infinity) continue;
            Remaining all;
            for (Index edge : graph.outputs(task)) {
                const Remaining one = graph.dst(edge) == block.join
                                          ? into_join(graph, edge, choice, join_choice)
                                          : into_task(graph, edge, choice);
                edges_[(edge - first_edge_) * choices_ + choice] = one;
                all = {std::max(all.time, one.time), std::max(all.time_away, one.time_away),
                       all.area + one.area};
                work.spend(1 + choices_ / 8);
            }
            tasks_[(task - block.fork) * choices_ + choice] = all;
            shortest = std::min(shortest, graph.own(task, choice) + all.time);
        }
    }
}

Remaining Bounds::into_join(const Graph& graph, Index edge, Index from, Index join_choice) const {
    return {graph.transfers(edge, from)[join_choice], way_home(graph, edge, from, join_choice), 0};
}

Remaining Bounds::into_task(const Graph& graph, Index edge, Index from) const {
    const Index task = graph.dst(edge);
    const bool holds_gpus = graph.inputs(task) == 1;
    const Seconds* transfer = graph.transfers(edge, from);
    Remaining least = impossible;
    for (Index to = 0; to < graph.choices(); ++to) {
        const Remaining& after = after_task(task, to);
        const Seconds own = graph.own(task, to), time = transfer[to] + own + after.time;
        if (time == infinity) continue;
        const Seconds away =
            std::min(transfer[to] + after.time_away, way_home(graph, edge, from, to) + after.time);
        const Seconds held = own + (holds_gpus ? transfer[to] : 0);
        least.time = std::min(least.time, time);
        least.time_away = std::min(least.time_away, own + away);
        least.area = std::min(least.area, graph.width(task, to) * held + after.area);
    }
    if (edge != graph.first_input(task)) least.area = 0;
    return least;
}

}  // namespace shardwright::burst
