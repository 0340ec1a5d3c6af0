#pragma once

#include <span>
#include <vector>

#include "pipeline/schedule/schedule.hpp"

namespace shardwright::pipeline {

/// Equal passes, as far as a rank's memory goes.
struct Holding {
    Index chunk;
    Index passes;
    Work work;
    /// If so, it is one pass. If not, the passes only count towards what is held after them.
    bool may_peak;
};

/// A rank's passes in order. Where a pattern repeats, each time adds the same, so the peak is in
/// the first or the last, and those between are only counted.
using Holdings = std::vector<Holding>;

/// For each rank. Each of the schedule's steady stretches runs one period `growing_laps` times;
/// 1 will do for a period that frees all that it takes.
std::vector<Holdings> holdings_of(const Schedule& schedule, Index growing_laps);

/// For each chunk, the micro-batches in flight when its rank has the most.
std::vector<Index> most_in_flight(std::span<const Holdings> ranks, Index chunks);

}  // namespace shardwright::pipeline
