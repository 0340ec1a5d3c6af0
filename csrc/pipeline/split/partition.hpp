#pragma once

#include "pipeline/cost/stages.hpp"
#include "pipeline/split/capacity.hpp"

namespace shardwright::pipeline {

/// Gives the busiest rank as little as it can, counting the embedding and the head. With
/// `spare_memory`, no rank gets more than it seems to have room for, while the others have room.
///
/// It takes every layer as the mean one, so it is only a start for `refine`.
Split balanced_split(const Capacity& capacity, bool spare_memory);

/// Measures each rank's room on the split in `stages`, and balances again within that, a few times.
/// Returns whether the split that it leaves there fits.
bool squeeze_to_fit(const Capacity& capacity, const Outline& outline, Stages& stages);

}  // namespace shardwright::pipeline
