#include "burst/block_chain.hpp"

#include <numeric>
#include <set>

#include "burst/blocks.hpp"
#include "burst/bounds.hpp"
#include "burst/chain.hpp"
#include "burst/costs.hpp"

namespace shardwright::burst {

BlockChain::BlockChain(const Graph& graph, std::span<const Placed> first_plan, Work& work)
    : graph_(graph),
      work_(work),
      choices_(graph.choices()),
      blocks_(cut_into_blocks(graph)),
      groups_(group_twins(graph, blocks_)),
      group_of_(blocks_.size()),
      lower_(blocks_.size() * choices_ * choices_, infinity),
      upper_(lower_) {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
        for (std::size_t block : groups_[group]) group_of_[block] = group;
        estimate(group);
    }
    for (Index c = 0; c < graph.choices(); ++c) own_.push_back(graph.own(0, c));
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
        for (Index c = 0; c < graph.choices(); ++c)
            own_.push_back(graph.own(blocks_[block].join, c));
        adopt(block, first_plan);
    }
}

std::pair<Seconds, bool> BlockChain::bound(std::int64_t work_cap) {
    Times on_real_ranks = upper_;
    const Seconds least = refine(false, work_cap), most = shortest(upper_).cost;
    upper_ = std::move(on_real_ranks);
    const bool proved = meets(most, least);
    return {proved ? most : least, proved};
}

std::vector<Placed> BlockChain::place(std::int64_t work_cap) {
    refine(true, work_cap);
    const Path path = shortest(upper_);
    std::vector<Placed> tasks{{0, path.choice[0], 0, 0}};
    // A block is placed with its join at rank 0, so one that crosses mirrors all that follow.
    bool mirrored = false;
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
        const Cell cell = cell_on(path, block);
        auto [inside, crosses] = schedules_[cell];
        inside.push_back({first_block(cell).join, cell.join_choice, 0, 0});
        mirrored ^= crosses;
        for (Placed placed : inside) {
            placed.task += blocks_[block].fork - first_block(cell).fork;
            const Index end = placed.first_rank + graph_.width(placed.task, placed.choice);
            if (mirrored) placed.first_rank = graph_.gpus() - end;
            tasks.push_back(placed);
        }
    }
    return tasks;
}

BlockChain::Cell BlockChain::cell_on(const Path& path, std::size_t block) const {
    return {group_of_[block], path.choice[block], path.choice[block + 1]};
}

std::size_t BlockChain::entry(std::size_t block, Cell cell) const {
    return (block * choices_ + cell.fork_choice) * choices_ + cell.join_choice;
}

Seconds BlockChain::get(const Times& times, Cell cell) const {
    return times[entry(groups_[cell.group].front(), cell)];
}

void BlockChain::set(Times& times, Cell cell, Seconds time) const {
    for (std::size_t block : groups_[cell.group]) times[entry(block, cell)] = time;
}

BlockChain::Path BlockChain::shortest(const Times& times) const {
    Path path{std::vector<Index>(blocks_.size() + 1), 0};
    path.cost = solve_chain({choices_, own_, times}, path.choice);
    work_.spend(times.size() / 8 + blocks_.size());
    return path;
}

/// Fills in the cheap bounds. They are exact for a block that is only edges.
void BlockChain::estimate(std::size_t group) {
    const Block block = blocks_[groups_[group].front()];
    for (Index to = 0; to < graph_.choices(); ++to) {
        if (graph_.own(block.join, to) == infinity) continue;
        const Bounds bounds(graph_, block, to, work_);
        for (Index from = 0; from < graph_.choices(); ++from) {
            const Remaining& left = bounds.after_task(block.fork, from);
            set(lower_, {group, from, to}, std::max(left.time, left.area / graph_.gpus()));
            if (block.size() == 0) set(upper_, {group, from, to}, left.time);
        }
    }
}

void BlockChain::adopt(std::size_t block, std::span<const Placed> plan) {
    const auto [fork, join] = blocks_[block];
    const Cell cell{group_of_[block], plan[fork].choice, plan[join].choice};
    // The task after the fork has no other input, so it starts as the fork finishes.
    const Seconds time = plan[join].start - plan[fork + 1].start;
    if (blocks_[block].size() == 0 || time >= get(upper_, cell)) return;
    set(upper_, cell, time);
    std::vector<Placed>& tasks = schedules_[cell].tasks;
    tasks.assign(&plan[fork + 1], &plan[join]);
    for (Placed& placed : tasks) placed.task += first_block(cell).fork - fork;
}

Seconds BlockChain::refine(bool real_ranks, std::int64_t work_cap) {
    const std::int64_t stop_at = work_.spent() + work_cap;
    std::set<Cell> settled;
    while (true) {
        const Path path = shortest(lower_);
        // A block that rises by this much puts every path through it behind the best one known.
        const Seconds best_known = shortest(upper_).cost, room = best_known - path.cost;
        if (meets(best_known, path.cost)) return path.cost;
        std::set<Cell> searched;
        for (std::size_t block = 0; block < blocks_.size() && work_.spent() < stop_at; ++block) {
            const Cell cell = cell_on(path, block);
            const Seconds least = get(lower_, cell), most = get(upper_, cell);
            if (!improves(least, most) || settled.contains(cell)) continue;
            if (!searched.insert(cell).second) continue;
            // It gets half of the work that is left, so that it cannot starve the others.
            const BlockQuery query{.block = first_block(cell),
                                   .fork_choice = cell.fork_choice,
                                   .join_choice = cell.join_choice,
                                   .cutoff = std::min(most, least + room),
                                   .floor = least,
                                   .stop_at = std::midpoint(stop_at, work_.spent())};
            const bool cut_off = real_ranks ? place_block(query, cell) : bound_block(query, cell);
            // A twin elsewhere in the chain may need a higher cutoff.
            if (!cut_off) settled.insert(cell);
        }
        if (searched.empty()) return path.cost;
    }
}

/// These two return whether the block came to nothing below its cutoff.
bool BlockChain::bound_block(const BlockQuery& query, Cell cell) {
    const BlockSchedule found = search_block(graph_, query, work_);
    set(lower_, cell, found.lower_bound);
    if (found.makespan < infinity) set(upper_, cell, found.makespan);
    return found.proved && found.makespan == infinity;
}

bool BlockChain::place_block(BlockQuery query, Cell cell) {
    bool cut_off = true;
    query.real_ranks = true;
    for (bool crosses : {false, true}) {
        if (crosses && !may_cross(query)) break;
        const Index width = graph_.width(query.block.fork, query.fork_choice);
        query.fork_first_rank = crosses ? graph_.gpus() - width : 0;
        BlockSchedule found = search_block(graph_, query, work_);
        if (found.makespan == infinity) continue;
        cut_off = false;
        query.cutoff = found.makespan;
        set(upper_, cell, found.makespan);
        schedules_[cell] = {std::move(found.tasks), crosses};
    }
    set(lower_, cell, query.cutoff);
    return cut_off;
}

/// With the fork and the join at opposite ends of the ranks, a branch on either pays for one move,
/// not two. Where they take less than a quarter of the GPUs, that would scatter the plan.
bool BlockChain::may_cross(const BlockQuery& query) const {
    const std::int64_t both = std::int64_t{graph_.width(query.block.fork, query.fork_choice)} +
                              graph_.width(query.block.join, query.join_choice);
    return graph_.is_symmetric() && both <= graph_.gpus() && graph_.gpus() <= 4 * both;
}

}  // namespace shardwright::burst
