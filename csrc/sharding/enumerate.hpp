#pragma once

#include "sharding/workspace.hpp"

/// Branch and bound over every plan. Each function returns whether it finished within the work
/// allowed, which proves that the workspace's frontier holds the best plan.
namespace shardwright::sharding {

/// The frontier must already hold a plan under the cap.
bool enumerate_fastest(Workspace& space, Bytes cap);

bool enumerate_leanest(Workspace& space);

}  // namespace shardwright::sharding
