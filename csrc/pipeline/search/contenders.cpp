#include "pipeline/search/contenders.hpp"

#include <map>

namespace shardwright::pipeline {

Contenders::Contenders(const Job& job,
                       const std::function<bool(Index, const ModelTotals::Spread&)>& passes)
    : job_(job) {
    std::map<std::array<Index, 5>, Index> known;
    for (const Pipeline& pipeline : job.pipelines) {
        const Index sends_block = rung_of(pipeline) > 0 && pipeline.blocking_sends;
        const std::array key{pipeline.first_setting, pipeline.end_setting, pipeline.shape.ranks,
                             pipeline.shape.micro_batches, sends_block};
        const auto [group, is_new] = known.try_emplace(key, Index(groups_.size()));
        group_of_.push_back(group->second);
        if (!is_new) continue;
        const ModelTotals::Spread spread(job, pipeline, infinity);
        auto& [settings, lost_at] = groups_.emplace_back();
        for (Index s = pipeline.first_setting; s < pipeline.end_setting; ++s) {
            if (passes(s, spread)) settings.push_back(s);
        }
        lost_at = std::vector<std::atomic<Index>>(settings.size());
    }
}

/// With more chunks than the layers can fill, or with leading layers, a chunk's least changes too.
Index Contenders::rung_of(const Pipeline& pipeline) const {
    const bool is_on_ladder =
        pipeline.kind == ScheduleKind::interleaved && pipeline.shape.virtual_stages > 1 &&
        pipeline.rank_kinds == same_gpus && pipeline.split == best_split && !job_.forward_only &&
        !job_.tables.leading_layers && pipeline.shape.chunks() - 2 <= job_.tables.layers();
    return is_on_ladder ? pipeline.shape.virtual_stages : 0;
}

std::vector<Outcome> Contenders::evaluate(Index index, std::span<const Attempt> attempts,
                                          PriceBook& book, const std::function<void()>& poll) {
    const Pipeline& pipeline = job_.pipelines[index];
    const Index rung = rung_of(pipeline);
    std::vector<Index> hopeless;
    auto found =
        evaluate_pipeline(job_, pipeline, attempts, book, poll, rung ? &hopeless : nullptr);
    auto& [settings, lost_at] = groups_[group_of_[index]];
    for (Index setting : hopeless) {
        // A fixed number of recomputed blocks is for each chunk, so more chunks would free more.
        // An open one was bounded over all numbers, and stays on the ladder.
        if (job_.setting_of(pipeline, setting).recomputes_some()) continue;
        const auto place = std::ranges::lower_bound(settings, setting) - settings.begin();
        lost_at[place].store(rung, std::memory_order_relaxed);
    }
    return found;
}

std::vector<std::vector<std::size_t>> Contenders::batches(std::span<const Index> pipelines,
                                                          int threads) const {
    const std::size_t most = threads > 1 ? pipelines.size() / 16 / threads + 1 : pipelines.size();
    std::vector<std::vector<std::size_t>> batches;
    std::map<Index, std::size_t> open;
    for (std::size_t place = 0; place < pipelines.size(); ++place) {
        std::size_t& batch =
            open.try_emplace(group_of_[pipelines[place]], batches.size()).first->second;
        if (batch == batches.size() || batches[batch].size() == most)
            batch = batches.size(), batches.emplace_back();
        batches[batch].push_back(place);
    }
    const auto rung = [&](std::size_t place) { return rung_of(job_.pipelines[pipelines[place]]); };
    for (auto& batch : batches) std::ranges::sort(batch, {}, rung);
    return batches;
}

}  // namespace shardwright::pipeline
