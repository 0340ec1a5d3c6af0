#include "burst/in_order.hpp"

#include "burst/pool.hpp"

namespace shardwright::burst {

Plan run_in_order(const Graph& graph, std::vector<Placed> tasks) {
    Plan plan;
    std::vector<const Placed*> by_task(tasks.size());
    std::vector<Seconds> finish(tasks.size());
    std::vector<Run> pool{{graph.gpus(), 0}}, next;
    for (Placed& placed : tasks) {
        const Index task = placed.task;
        const Ranks ranks{placed.first_rank, graph.width(task, placed.choice)};
        Seconds held = graph.own(task, placed.choice);
        placed.start = free_at(pool, ranks);
        for (Index edge = graph.first_input(task); edge < graph.first_input(task + 1); ++edge) {
            const Placed& input = *by_task[graph.src(edge)];
            const Seconds transfer =
                graph.transfer(edge, input.choice, input.first_rank, placed.choice, ranks.first);
            const bool alone = graph.inputs(task) == 1;
            held += alone ? transfer : 0;
            placed.start = std::max(placed.start, finish[input.task] + (alone ? 0 : transfer));
        }
        by_task[task] = &placed;
        finish[task] = placed.start + held;
        plan.area += ranks.count * held;
        next.clear();
        PoolWriter(next).take_ranks(pool, ranks, 0, finish[task]);
        pool.swap(next);
    }
    plan.makespan = finish.back();
    plan.tasks = std::move(tasks);
    return plan;
}

Plan run_from_rank_zero(const Graph& graph, std::span<const Index> choice) {
    std::vector<Placed> tasks(choice.size());
    for (Index task = 0; task < graph.tasks(); ++task) tasks[task] = {task, choice[task], 0, 0};
    return run_in_order(graph, std::move(tasks));
}

std::vector<Placed> packed(const Graph& graph, std::vector<Placed> tasks) {
    const Index unit = graph.gpus() <= graph.domain_size() ? 1 : graph.domain_size();
    std::vector<Placed*> by_rank;
    for (Placed& placed : tasks) by_rank.push_back(&placed);
    std::ranges::sort(by_rank, {}, &Placed::first_rank);
    Index used_end = 0, removed = 0;
    for (Placed* placed : by_rank) {
        removed += std::max(0, placed->first_rank - used_end) / unit * unit;
        used_end =
            std::max(used_end, placed->first_rank + graph.width(placed->task, placed->choice));
        placed->first_rank -= removed;
    }
    return tasks;
}

}  // namespace shardwright::burst
