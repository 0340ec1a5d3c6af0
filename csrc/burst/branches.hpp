#pragma once

#include <cstdint>
#include <span>

#include "common/interrupt.hpp"
#include "common/units.hpp"

namespace shardwright::burst {

/// Under a second of search.
inline constexpr std::int64_t default_work_cap = 25'000'000;

/// A chain of layers between a fork and a join, with row-major costs. `infinity` forbids an entry,
/// and so does a width above the GPU count. The caller owns the memory.
struct Branch {
    std::size_t choices;
    /// [layer, the choice before, its choice]. The first layer follows choice 0.
    std::span<const Seconds> step_cost;
    /// [layer, choice]
    std::span<const Index> width;
    /// [the last layer's choice], or empty for none. A branch with no layers pays entry 0.
    std::span<const Seconds> exit_cost;
    /// Outputs, one entry for each layer.
    std::span<Index> choice;
    std::span<Seconds> start;
};

struct BranchesResult {
    Seconds makespan;
    Seconds lower_bound;
    bool optimal;
};

/// Shares `gpus` between parallel branches so that the last reaches the join soonest. Past
/// `work_cap` steps it returns the best schedule so far.
BranchesResult schedule_branches(std::span<const Branch> branches, Index gpus,
                                 std::int64_t work_cap = default_work_cap,
                                 Interrupt interrupt = Interrupt());

}  // namespace shardwright::burst
