#pragma once

#include <vector>

#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {

/// The memory of a pipeline's ranks.
struct Fullness {
    Bytes peak = 0;            ///< on the fullest rank
    Bytes excess = -infinity;  ///< the most by which a rank passes its own limit

    void add(Bytes rank_peak, Bytes limit) {
        peak = std::max(peak, rank_peak);
        excess = std::max(excess, rank_peak - limit);
    }
    bool fits() const { return excess <= 0; }
};

struct Measures {
    Seconds step_time;
    Fullness memory;
    Bytes first_rank_peak;
};

inline constexpr Measures no_measures{infinity, {infinity, infinity}, infinity};

Bytes rank_peak(Stages& stages, const Outline& outline, Index rank);

/// All but the time, which is left infinite.
Measures measure_memory(Stages& stages, const Outline& outline);

/// What each rank holds at its fullest.
std::vector<ByCategory> peak_memory(const Stages& stages, const Outline& outline);

/// The ranks' memory with so many micro-batches in flight in each chunk, as at some moment.
Fullness memory_bound(Stages& stages, const Outline& outline, std::span<const Index> in_flight);

}  // namespace shardwright::pipeline
