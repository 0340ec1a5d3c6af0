#pragma once

#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {

/// No rank starts before its first input arrives, or runs its passes faster than back to back.
/// If a rank ends on a whole backward, that gradient must still travel to the first chunk.
Seconds time_bound(Stages& stages, const Outline& outline, bool blocking_sends);

/// The same for any order of the passes, split or whole, on the ranks that `schedule` gives them.
Seconds any_order_time_bound(Stages& stages, const Outline& outline, bool blocking_sends);

/// For any order that keeps within the memory limit. A chunk holds each micro-batch for its trip
/// to the head and back, and a rank that is full of forwards waits for its first gradient.
Seconds crowded_time_bound(Stages& stages, const Outline& outline);

}  // namespace shardwright::pipeline
