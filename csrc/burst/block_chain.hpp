#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "burst/block_search.hpp"

namespace shardwright::burst {

/// The graph as a chain of blocks. A block's time, for a choice of its fork and join, starts as a
/// cheap bound, and is searched only when the shortest path runs through it.
class BlockChain {
  public:
    /// `first_plan` has its tasks in their own order, from rank 0. Later plans are no slower.
    BlockChain(const Graph& graph, std::span<const Placed> first_plan, Work& work);

    /// The optimum with interchangeable GPUs, or a bound on it; and whether it is the optimum.
    std::pair<Seconds, bool> bound(std::int64_t work_cap);

    /// Gives real ranks to the blocks that may be on the best path, and returns that path's tasks.
    /// It uses up the bounds, so it comes last.
    std::vector<Placed> place(std::int64_t work_cap);

  private:
    struct Path {
        std::vector<Index> choice;
        Seconds cost;
    };

    /// A group of twin blocks, with a choice for their fork and their join.
    struct Cell {
        std::size_t group;
        Index fork_choice, join_choice;

        auto operator<=>(const Cell&) const = default;
    };

    struct Schedule {
        /// Numbered as in the group's first block.
        std::vector<Placed> tasks;
        /// Whether the fork is on the last ranks.
        bool crosses = false;
    };

    /// [block, fork's choice, join's choice]
    using Times = std::vector<Seconds>;

    Cell cell_on(const Path& path, std::size_t block) const;
    Block first_block(Cell cell) const { return blocks_[groups_[cell.group].front()]; }
    std::size_t entry(std::size_t block, Cell cell) const;
    Seconds get(const Times& times, Cell cell) const;
    void set(Times& times, Cell cell, Seconds time) const;
    Path shortest(const Times& times) const;

    void estimate(std::size_t group);
    void adopt(std::size_t block, std::span<const Placed> plan);

    /// Searches until the shortest path has only searched blocks, and returns its cost.
    Seconds refine(bool real_ranks, std::int64_t work_cap);
    bool bound_block(const BlockQuery& query, Cell cell);
    bool place_block(BlockQuery query, Cell cell);
    bool may_cross(const BlockQuery& query) const;

    const Graph& graph_;
    Work& work_;
    std::size_t choices_;
    std::vector<Block> blocks_;
    std::vector<std::vector<std::size_t>> groups_;
    std::vector<std::size_t> group_of_;
    /// [fork or join, choice]
    std::vector<Seconds> own_;
    /// What each block takes at least, and at most.
    Times lower_, upper_;
    /// The schedule behind each entry of `upper_`.
    std::map<Cell, Schedule> schedules_;
};

}  // namespace shardwright::burst
