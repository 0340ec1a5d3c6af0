#include "pipeline/search/leaderboard.hpp"

#include <set>
#include <tuple>

namespace shardwright::pipeline {
namespace {

/// For each pipeline, the first of its neighbours that differs only in the GPUs of its ranks.
std::vector<Index> first_alike(std::span<const Pipeline> pipelines) {
    const auto all_but_gpus = [](const Pipeline& p) {
        return std::tuple(p.kind, p.shape.ranks, p.shape.virtual_stages, p.shape.micro_batches,
                          p.first_setting, p.end_setting, p.split);
    };
    std::vector<Index> first(pipelines.size());
    for (Index at = 1; at < std::ssize(pipelines); ++at) {
        const bool is_alike = pipelines[at].rank_kinds != same_gpus &&
                              all_but_gpus(pipelines[at]) == all_but_gpus(pipelines[at - 1]);
        first[at] = is_alike ? first[at - 1] : at;
    }
    return first;
}

}  // namespace

Leaderboard::Leaderboard(const Job& job, const Query& query)
    : query_(query), first_alike_(first_alike(job.pipelines)), cutoff_(query.cutoff) {}

double Leaderboard::score(const Outcome& outcome) const {
    if (query_.least_memory) return outcome.measures.memory.peak;
    return outcome.measures.step_time * query_.weight[outcome.setting];
}

double Leaderboard::cutoff_of(Index setting) const {
    const auto leader = family_cutoffs_.find(query_.family[setting]);
    if (leader == family_cutoffs_.end()) return cutoff_;
    return std::min(cutoff_, std::max(top_cutoff_, leader->second));
}

double Leaderboard::keep_best(std::vector<Outcome>& outcomes) const {
    const auto layout = [&](const Outcome& o) { return layout_of(o.pipeline, o.setting); };
    std::ranges::sort(outcomes, {}, [&](const Outcome& o) {
        return std::tuple(layout(o), score(o), o.setting, o.recomputed);
    });
    outcomes.erase(std::ranges::unique(outcomes, {}, layout).begin(), outcomes.end());
    std::ranges::sort(outcomes, {}, [&](const Outcome& outcome) {
        return std::tuple(score(outcome), outcome.measures.memory.peak, outcome.pipeline,
                          outcome.setting);
    });
    std::vector<Outcome> kept;
    std::set<Index> families;
    for (Outcome& outcome : outcomes) {
        const bool needs_family = std::ssize(families) < query_.families;
        const bool leads_family =
            needs_family && families.insert(query_.family[outcome.setting]).second;
        if (!leads_family && std::ssize(kept) >= query_.top) continue;
        kept.push_back(std::move(outcome));
    }
    outcomes = std::move(kept);
    const bool full = std::ssize(outcomes) >= query_.top && std::ssize(families) >= query_.families;
    return full ? score(outcomes.back()) : infinity;
}

void Leaderboard::update() {
    cutoff_ = std::min(cutoff_, keep_best(best));
    if (std::ssize(best) >= query_.top)
        top_cutoff_ = std::min(top_cutoff_, score(best[query_.top - 1]));
    for (const Outcome& outcome : best) {
        double& leader =
            family_cutoffs_.try_emplace(query_.family[outcome.setting], infinity).first->second;
        leader = std::min(leader, score(outcome));
    }
}

}  // namespace shardwright::pipeline
