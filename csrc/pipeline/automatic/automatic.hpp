#pragma once

#include "pipeline/automatic/orders.hpp"
#include "pipeline/search/evaluate.hpp"
#include "pipeline/split/capacity.hpp"

namespace shardwright::pipeline {

/// Finds splits and orders for the settings of a pipeline whose kind is `automatic`.
class Builder {
  public:
    Builder(const Job& job, const Pipeline& pipeline, PriceBook& book,
            const std::function<void()>& poll);

    /// False if no order and no split meets the attempt's cutoffs.
    bool may_meet(const Attempt& attempt);

    /// No order and no split that fits is faster. It is at least `known`, which is such a bound.
    Seconds time_bound(Index setting, Seconds known);

    /// The same for one split.
    Seconds time_bound(Index setting, const Split& split);

    /// The best named schedule on its own split. There may be none if the attempt has cutoffs.
    Outcome best_named(Attempt attempt);

    /// The named schedule's split, the balanced ones and the even one, or else the fixed one.
    std::vector<Split> splits_for(Index setting, const Split& of_named);

    struct Order {
        Measures measures = no_measures;
        std::function<Outline()> make = {};
        std::vector<Built> built = {};  ///< for each placement that the bounds left
    };

    /// Every named schedule competes with those that `build_order` gives. Placements whose bounds
    /// pass a cutoff are left out, so there may be no result.
    Order best_order(Attempt cutoffs, const Split& split, bool first_only = false);

  private:
    void add_named(const Pipeline& pipeline);
    Seconds any_order_bound(Stages& stages, const Outline& outline) const;
    void offer(Order& best, Stages& stages, const Outline& outline);

    const Job& job_;
    const Pipeline& pipeline_;
    PriceBook& book_;
    const std::function<void()>& poll_;
    const Split fixed_split_;
    const std::vector<Index> one_each_;  ///< the fewest in flight
    std::vector<Placement> placements_;
    std::vector<Capacity> any_order_;  ///< for each placement
};

/// `evaluate_pipeline` for the kind `automatic`: the best order on the best of the splits. It is
/// never slower than a named one that fits. If nothing fits, it needs the least memory.
std::vector<Outcome> evaluate_automatic(const Job& job, const Pipeline& pipeline,
                                        std::span<const Attempt> attempts, PriceBook& book,
                                        const std::function<void()>& poll);

/// The schedule behind the outcome of an automatic pipeline's first setting. Its split must be
/// fixed.
Outline automatic_schedule(const Job& job, const Pipeline& pipeline,
                           const std::function<void()>& poll);

}  // namespace shardwright::pipeline
