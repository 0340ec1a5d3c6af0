#pragma once

#include <cstdint>
#include <vector>

#include "burst/tables.hpp"
#include "common/interrupt.hpp"

namespace shardwright::burst {

struct Plan {
    /// Each GPU runs its tasks in this order, each as early as it can.
    std::vector<Placed> tasks;
    Seconds makespan = 0;
    /// The GPU-time that the tasks hold.
    Seconds area = 0;
    /// No plan is faster, even if data stays in place wherever the widths allow.
    Seconds lower_bound = 0;
    /// Whether the lower bound is that problem's optimum.
    bool proved = false;
    bool series_parallel = true;
};

/// Chooses and places every task. It spends up to `work_cap` steps on the bound and as many on
/// placement; with none, the branches run one after another.
Plan plan_graph(const Tables& tables, std::int64_t work_cap, Interrupt interrupt = Interrupt());

}  // namespace shardwright::burst
