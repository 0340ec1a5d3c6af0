#pragma once

#include "sharding/workspace.hpp"

/// Local search. It proves nothing; what it finds lands in the workspace's frontier.
namespace shardwright::sharding {

/// Takes every move that stays under the cap and saves time, or saves memory at no cost in time.
void polish(Workspace& space, Plan plan, Bytes cap);

/// Brings the plan towards the cap by the moves that cost the least time for the memory they save.
/// Returns whether it then fits. The unit `spared` is left alone.
bool squeeze(Workspace& space, Plan& plan, Bytes cap, Index spared = none);

/// Improves the fastest plan under the cap, by passing the cap with one move that saves time and
/// winning the memory back elsewhere.
void exchange(Workspace& space, Bytes cap);

/// Jolts the fastest plan under the cap with a few moves and lets it settle, again and again, until
/// it takes no more than `good_enough` or the work is used up. The jolts come from a fixed seed.
void shake(Workspace& space, Bytes cap, Seconds good_enough);

}  // namespace shardwright::sharding
