#pragma once

#include <atomic>
#include <functional>
#include <ranges>

#include "pipeline/search/evaluate.hpp"
#include "pipeline/search/model_totals.hpp"

namespace shardwright::pipeline {

/// Each pipeline's settings that pass a first test. Pipelines with the same settings, ranks and
/// micro-batches form a group, which takes that test once.
///
/// The interleaved pipelines of a group are a ladder. A further virtual stage adds hand-offs, sends
/// and micro-batches in flight, and frees nothing that `Capacity` counts. So a setting that it
/// rules out on one rung is not tried on those above. For that, a setting's cutoffs must never
/// rise, and a round of micro-batches must have one for each rank, as `group_size` sees to.
class Contenders {
  public:
    Contenders(const Job& job,
               const std::function<bool(Index, const ModelTotals::Spread&)>& passes);

    std::span<const Index> of(Index pipeline) const { return group_of(pipeline).settings; }

    /// Those that no lower rung has ruled out.
    auto left_on(Index pipeline) const {
        const Group& group = group_of(pipeline);
        const Index rung = rung_of(job_.pipelines[pipeline]);
        return std::views::filter(group.settings, [&group, rung](const Index& setting) {
            return rung == 0 || group.is_left(&setting - group.settings.data(), rung);
        });
    }

    /// As `evaluate_pipeline`. Threads may call it at once.
    std::vector<Outcome> evaluate(Index pipeline, std::span<const Attempt> attempts,
                                  PriceBook& book, const std::function<void()>& poll);

    /// Places in `pipelines`, in batches of one group, whose chunks are much the same, lowest rung
    /// first. With several threads the batches are small enough to share out.
    std::vector<std::vector<std::size_t>> batches(std::span<const Index> pipelines,
                                                  int threads) const;

  private:
    struct Group {
        std::vector<Index> settings;
        std::vector<std::atomic<Index>> lost_at;  ///< for each of them, a rung, or 0

        bool is_left(std::size_t place, Index rung) const {
            const Index lost = lost_at[place].load(std::memory_order_relaxed);
            return lost == 0 || rung < lost;
        }
    };

    const Group& group_of(Index pipeline) const { return groups_[group_of_[pipeline]]; }

    /// Its virtual stages, or 0 if it is on no ladder.
    Index rung_of(const Pipeline& pipeline) const;

    const Job& job_;
    std::vector<Group> groups_;
    std::vector<Index> group_of_;
};

}  // namespace shardwright::pipeline
