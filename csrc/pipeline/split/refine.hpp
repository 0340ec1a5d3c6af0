#pragma once

#include <functional>

#include "pipeline/split/capacity.hpp"
#include "pipeline/split/witness.hpp"
#include "pipeline/step/replay.hpp"

namespace shardwright::pipeline {

/// A split is worth a replay only if it could be faster than the best so far by this share.
/// Unequal layers or GPUs with few splits get the very best.
inline double least_gain(const Capacity& capacity) {
    return capacity.setting().is_plain() || capacity.count_splits() > 1000 ? 0.004 : 1e-9;
}

/// Up to here, even equal layers have all of their splits searched.
inline constexpr Index few_layers = 16;

/// Finds the fastest layer split that fits, for settings of one pipeline.
///
/// Each replay leaves witnesses, which rule out most other splits without one. The next split to
/// replay is one that no witness rules out. It is sought by moving one or two layers between any
/// two chunks, and then by a search over the cuts: among all splits if they are few, or else, with
/// one chunk a rank, by dynamic programming.
class Refiner {
  public:
    Refiner(PriceBook& book, const Outline& outline, bool blocking_sends);

    /// A better split than `start`, or else `start`. Its `time` is infinite if it does not fit.
    /// With `any_fit`, the first that fits will do. `capacity` holds the setting. Adds to `work`,
    /// as in `Outcome`.
    Split operator()(const Capacity& capacity, const Split& start, Seconds time, bool any_fit,
                     std::int64_t& work, const std::function<void()>& poll);

  private:
    class Search;

    PriceBook& book_;
    const Outline& outline_;
    bool blocking_sends_;
    std::vector<Witness> busy_ranks_;
};

}  // namespace shardwright::pipeline
