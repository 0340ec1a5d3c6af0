#pragma once

#include <cstdint>
#include <vector>

#include "burst/tables.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// What to search. Times run from the fork's finish to the arrival of the join's last input.
struct BlockQuery {
    Block block;
    Index fork_choice;
    Index join_choice;
    /// If false, GPUs are interchangeable, data stays in place, and the search is exact. If true,
    /// tasks get consecutive ranks and pay for moves, with the join from rank 0.
    bool real_ranks = false;
    Index fork_first_rank = 0;
    /// Only schedules faster than this are of interest. Without one, the search goes on past
    /// `stop_at` until its first pass ends.
    Seconds cutoff = infinity;
    /// A time that no schedule is known to beat.
    Seconds floor = 0;
    /// The value of `Work::spent` at which to give up.
    std::int64_t stop_at;
};

struct BlockSchedule {
    /// `infinity` if nothing beat the cutoff.
    Seconds makespan = infinity;
    /// With interchangeable GPUs, no schedule is faster.
    Seconds lower_bound = 0;
    /// Whether the search ended with no faster schedule left to find.
    bool proved = false;
    /// In order of start time.
    std::vector<Placed> tasks;
};

/// Places the block's tasks one at a time, in order of start time. After each task it keeps the
/// Lamport-min partial schedules that the bounds do not rule out, up to a number that grows from
/// pass to pass. A pass that had to drop nothing is a proof.
BlockSchedule search_block(const Graph& graph, const BlockQuery& query, Work& work);

}  // namespace shardwright::burst
