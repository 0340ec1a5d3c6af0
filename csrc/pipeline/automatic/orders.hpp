#pragma once

#include <functional>
#include <optional>

#include "pipeline/automatic/dispatch.hpp"
#include "pipeline/step/memory.hpp"

namespace shardwright::pipeline {

/// Whether `a` is the faster that fits or, if neither does, the smaller.
bool beats(const Measures& a, const Measures& b);

struct Named {
    ScheduleKind kind;
    Outline outline;
};

/// The named schedules that deal chunks to ranks in one way: looped, or in a V.
using Placement = std::vector<Named>;

/// The best order that `dispatch` gave, as the way to make it again.
struct Built {
    Measures measures = no_measures;
    Policy policy = {};     ///< without its guide
    Index guide = none;     ///< in the placement
    std::int64_t work = 0;  ///< the forward passes that were dispatched
    std::size_t costs_hash = 0;
};

/// Whether the step is short enough for any order to be built.
bool is_buildable(const Outline& outline);

/// Tunes one rule of a policy at a time, then refits the weight gradients of named schedules. With
/// `first_only`, it tries only the policy that it would start from.
///
/// The process remembers each answer by the costs that it depends on, as layouts often share them,
/// and a plan comes back for its order.
Built build_order(Stages& stages, const Placement& placement, bool blocking_sends, bool first_only,
                  const std::function<void()>& poll);

/// The order behind measures that are finite.
Outline order_of(const Built& built, Stages& stages, const Placement& placement,
                 bool blocking_sends);

}  // namespace shardwright::pipeline
