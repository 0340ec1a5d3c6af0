#include "burst/plan.hpp"

#include <map>

#include "burst/block_search.hpp"
#include "burst/bounds.hpp"
#include "burst/chain.hpp"
#include "burst/costs.hpp"
#include "burst/pool.hpp"
#include "burst/sequential.hpp"

namespace shardwright::burst {
namespace {

/// Starts each task, in order, as early as its inputs and its ranks allow.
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

/// Cuts the graph at the tasks that no edge passes over.
std::vector<Block> cut_into_blocks(const Graph& graph) {
    std::vector<Block> blocks;
    Index fork = 0, furthest = 0;
    for (Index task = 1; task < graph.tasks(); ++task) {
        for (Index edge : graph.outputs(task - 1)) furthest = std::max(furthest, graph.dst(edge));
        if (furthest > task) continue;
        blocks.push_back({fork, task});
        fork = task;
    }
    return blocks;
}

/// The graph as a chain of blocks. A block's time, for a choice of its fork and join, starts as a
/// cheap bound, and is searched only when the shortest path runs through it.
class BlockChain {
  public:
    BlockChain(const Graph& graph, const Plan& first_plan, Work& work)
        : graph_(graph), work_(work), choices_(graph.choices()), blocks_(cut_into_blocks(graph)) {
        lower_.assign(blocks_.size() * choices_ * choices_, infinity);
        upper_ = lower_;
        add_own_times(0);
        for (std::size_t block = 0; block < blocks_.size(); ++block) {
            add_own_times(blocks_[block].join);
            estimate(block);
            adopt(block, first_plan.tasks);
        }
    }

    /// Gives real ranks to the blocks that may be on the best path.
    std::vector<Placed> place(std::int64_t work_cap) const {
        BlockChain trial = *this;
        trial.refine(true, work_cap);
        const Path best = trial.shortest(trial.upper_);
        std::vector<Placed> tasks{{0, best.choice[0], 0, 0}};
        for (std::size_t block = 0; block < blocks_.size(); ++block) {
            const std::vector<Placed>& inside = trial.schedules_[cell(best, block)];
            tasks.insert(tasks.end(), inside.begin(), inside.end());
            tasks.push_back({blocks_[block].join, best.choice[block + 1], 0, 0});
        }
        return tasks;
    }

    /// The optimum with interchangeable GPUs, or a bound on it; and whether it is the optimum.
    std::pair<Seconds, bool> bound(std::int64_t work_cap) {
        BlockChain trial = *this;
        const Seconds least = trial.refine(false, work_cap), most = shortest(trial.upper_).cost;
        lower_ = std::move(trial.lower_);
        // The cutoffs are differences of sums, and carry their rounding.
        const bool proved = least >= most * (1 - 1e-11);
        return {proved ? most : least, proved};
    }

  private:
    struct Path {
        std::vector<Index> choice;
        Seconds cost;
    };

    std::size_t cell(std::size_t block, Index fork_choice, Index join_choice) const {
        return (block * choices_ + fork_choice) * choices_ + join_choice;
    }

    std::size_t cell(const Path& path, std::size_t block) const {
        return cell(block, path.choice[block], path.choice[block + 1]);
    }

    Path shortest(std::span<const Seconds> block_times) const {
        Path path{std::vector<Index>(blocks_.size() + 1), 0};
        path.cost = solve_chain({choices_, own_, block_times}, path.choice);
        work_.spend(block_times.size() / 8);
        return path;
    }

    void add_own_times(Index task) {
        for (Index c = 0; c < graph_.choices(); ++c) own_.push_back(graph_.own(task, c));
    }

    /// Fills in the block's cheap bounds. They are exact where it is only edges.
    void estimate(std::size_t index) {
        const Block block = blocks_[index];
        for (Index to = 0; to < graph_.choices(); ++to) {
            if (graph_.own(block.join, to) == infinity) continue;
            const Bounds bounds(graph_, block, to, work_);
            for (Index from = 0; from < graph_.choices(); ++from) {
                const Remaining& left = bounds.after_task(block.fork, from);
                lower_[cell(index, from, to)] = std::max(left.time, left.area / graph_.gpus());
                if (block.size() == 0) upper_[cell(index, from, to)] = left.time;
            }
        }
    }

    /// Takes the block's schedule from a plan whose tasks run in their own order.
    void adopt(std::size_t index, std::span<const Placed> tasks) {
        const Block block = blocks_[index];
        if (block.size() == 0) return;
        const Placed &fork = tasks[block.fork], &join = tasks[block.join];
        const std::size_t at = cell(index, fork.choice, join.choice);
        // The task after the fork has it as its only input, so it starts as the fork finishes.
        upper_[at] = join.start - tasks[block.fork + 1].start;
        schedules_[at].assign(&fork + 1, &join);
    }

    /// Searches until the shortest path has only searched blocks, and returns its cost.
    Seconds refine(bool real_ranks, std::int64_t work_cap) {
        const std::int64_t began = work_.spent();
        std::vector<bool> searched(lower_.size());
        while (true) {
            const Path path = shortest(lower_);
            Seconds room = shortest(upper_).cost - path.cost;
            bool changed = false;
            for (std::size_t block = 0; block < blocks_.size(); ++block) {
                const std::size_t at = cell(path, block);
                const std::int64_t left = work_cap - (work_.spent() - began);
                if (left <= 0 || searched[at] || !improves(lower_[at], upper_[at])) continue;
                // One hard block must not starve the others.
                search({.block = blocks_[block],
                        .fork_choice = path.choice[block],
                        .join_choice = path.choice[block + 1],
                        .real_ranks = real_ranks,
                        .cutoff = std::min(upper_[at], lower_[at] + room),
                        .floor = lower_[at],
                        .stop_at = work_.spent() + left / 2},
                       at);
                searched[at] = changed = true;
            }
            if (!changed) return path.cost;
        }
    }

    void search(const BlockQuery& query, std::size_t at) {
        BlockSchedule found = search_block(graph_, query, work_);
        const Seconds reached = std::min(found.makespan, query.cutoff);
        lower_[at] = std::max(0.0, query.real_ranks ? reached : found.lower_bound);
        if (found.makespan == infinity) return;
        upper_[at] = found.makespan;
        schedules_[at] = std::move(found.tasks);
    }

    const Graph& graph_;
    Work& work_;
    std::size_t choices_;
    std::vector<Block> blocks_;
    /// [cut task, choice]
    std::vector<Seconds> own_;
    /// [block, fork's choice, join's choice]: what the block takes at least, and at most.
    std::vector<Seconds> lower_, upper_;
    /// The schedule behind each entry of `upper_`.
    std::map<std::size_t, std::vector<Placed>> schedules_;
};

Plan plan_chain(const Graph& graph, const Tables& tables, Interrupt interrupt) {
    std::vector<Index> choice(tables.tasks);
    solve_chain({std::size_t(tables.choices), tables.own, tables.transfer}, choice, interrupt);
    Plan plan = run_from_rank_zero(graph, choice);
    plan.lower_bound = plan.makespan;
    plan.proved = true;
    return plan;
}

}  // namespace

Plan plan_graph(const Tables& tables, std::int64_t work_cap, Interrupt interrupt) {
    if (work_cap < 0 || work_cap > std::int64_t{1} << 60) {
        reject("work_cap is ", work_cap, "; it must be from 0 to 2^60");
    }
    const Graph graph(tables);
    if (std::ssize(tables.src) + 1 == tables.tasks && tables.routes == 1) {
        return plan_chain(graph, tables, interrupt);
    }

    Work work(interrupt);
    const SequentialChoices sequential = choose_sequential(graph, work);
    Plan plan = run_from_rank_zero(graph, sequential.choice);
    if (plan.makespan == infinity) reject("the costs overflow when summed; scale them down");
    BlockChain chain(graph, plan, work);
    const auto [bound, proved] = chain.bound(work_cap);
    if (work_cap > 0) {
        Plan placed = run_in_order(graph, chain.place(work_cap));
        if (improves(placed.makespan, plan.makespan)) plan = std::move(placed);
    }
    plan.lower_bound = bound < plan.makespan * (1 - 1e-11) ? bound : plan.makespan;
    plan.proved = proved;
    plan.series_parallel = sequential.series_parallel;
    return plan;
}

}  // namespace shardwright::burst
