#include "burst/plan.hpp"

#include <map>
#include <numeric>

#include "burst/block_search.hpp"
#include "burst/bounds.hpp"
#include "burst/chain.hpp"
#include "burst/costs.hpp"
#include "burst/in_order.hpp"
#include "burst/sequential.hpp"

namespace shardwright::burst {
namespace {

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
    std::vector<Placed> place(std::int64_t work_cap) {
        refine(work_.spent() + work_cap, [&](const BlockQuery& query, std::size_t at) {
            lower_[at] = place_block(query, at);
        });
        return tasks_on(shortest(upper_));
    }

    /// The optimum with interchangeable GPUs, or a bound on it; and whether it is the optimum.
    std::pair<Seconds, bool> bound(std::int64_t work_cap) {
        BlockChain trial = *this;
        const auto search = [&](const BlockQuery& query, std::size_t at) {
            const BlockSchedule found = search_block(graph_, query, work_);
            trial.lower_[at] = found.lower_bound;
            trial.upper_[at] = std::min(trial.upper_[at], found.makespan);
        };
        const Seconds least = trial.refine(work_.spent() + work_cap, search);
        const Seconds most = shortest(trial.upper_).cost;
        lower_ = std::move(trial.lower_);
        // The cutoffs are differences of sums, and carry their rounding.
        const bool proved = least >= most * (1 - 1e-11);
        return {proved ? most : least, proved};
    }

  private:
    struct Schedule {
        std::vector<Placed> tasks;
        /// Whether the fork is on the last ranks.
        bool crosses = false;
    };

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
        schedules_[at].tasks.assign(&fork + 1, &join);
    }

    /// Calls `search` until the shortest path has only searched blocks, and returns its cost.
    Seconds refine(std::int64_t stop_at, const auto& search) {
        std::vector<bool> searched(lower_.size());
        while (true) {
            const Path path = shortest(lower_);
            const Seconds room = std::max(0.0, shortest(upper_).cost - path.cost);
            bool changed = false;
            for (std::size_t block = 0; block < blocks_.size() && work_.spent() < stop_at;
                 ++block) {
                const std::size_t at = cell(path, block);
                if (searched[at] || !improves(lower_[at], upper_[at])) continue;
                // It gets half of the work that is left, so that it cannot starve the others.
                search(BlockQuery{.block = blocks_[block],
                                  .fork_choice = path.choice[block],
                                  .join_choice = path.choice[block + 1],
                                  .cutoff = std::min(upper_[at], lower_[at] + room),
                                  .floor = lower_[at],
                                  .stop_at = std::midpoint(stop_at, work_.spent())},
                       at);
                searched[at] = changed = true;
            }
            if (!changed) return path.cost;
        }
    }

    /// Returns the time that it reached, or the cutoff.
    Seconds place_block(BlockQuery query, std::size_t at) {
        query.real_ranks = true;
        for (bool crosses : {false, true}) {
            if (crosses && !may_cross(query)) break;
            const Index width = graph_.width(query.block.fork, query.fork_choice);
            query.fork_first_rank = crosses ? graph_.gpus() - width : 0;
            BlockSchedule found = search_block(graph_, query, work_);
            if (found.makespan == infinity) continue;
            upper_[at] = query.cutoff = found.makespan;
            schedules_[at] = {std::move(found.tasks), crosses};
        }
        return query.cutoff;
    }

    /// With the fork and the join at opposite ends of the ranks, a branch on either pays for one
    /// move, not two. Among plenty of GPUs that would only scatter the plan.
    bool may_cross(const BlockQuery& query) const {
        const std::int64_t both = std::int64_t{graph_.width(query.block.fork, query.fork_choice)} +
                                  graph_.width(query.block.join, query.join_choice);
        return graph_.is_symmetric() && both <= graph_.gpus() && graph_.gpus() <= 4 * both;
    }

    /// A block is placed with its join at rank 0, so it is mirrored where its fork is not where the
    /// block before left it.
    std::vector<Placed> tasks_on(const Path& path) {
        std::vector<Placed> tasks{{0, path.choice[0], 0, 0}};
        bool mirrored = false;
        for (std::size_t block = 0; block < blocks_.size(); ++block) {
            auto [inside, crosses] = schedules_[cell(path, block)];
            inside.push_back({blocks_[block].join, path.choice[block + 1], 0, 0});
            mirrored ^= crosses;
            for (Placed placed : inside) {
                const Index end = placed.first_rank + graph_.width(placed.task, placed.choice);
                if (mirrored) placed.first_rank = graph_.gpus() - end;
                tasks.push_back(placed);
            }
        }
        return tasks;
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
    std::map<std::size_t, Schedule> schedules_;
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
        Plan placed = run_in_order(graph, packed(graph, chain.place(work_cap)));
        if (improves(placed.makespan, plan.makespan)) plan = std::move(placed);
    }
    plan.lower_bound = bound < plan.makespan * (1 - 1e-11) ? bound : plan.makespan;
    plan.proved = proved;
    plan.series_parallel = sequential.series_parallel;
    return plan;
}

}  // namespace shardwright::burst
