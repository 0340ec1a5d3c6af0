#pragma once

#include <cstdint>

#include "pipeline/search/evaluate.hpp"

namespace shardwright::pipeline {

inline constexpr std::int64_t no_work_cap = std::int64_t{1} << 62;

/// What to look for. The spans have one entry per setting.
struct Query {
    /// Layouts are ranked by step time multiplied by this.
    std::span<const double> weight;
    /// Settings with one identity are variants of one layout on each pipeline. Only the best is
    /// ranked, and the earliest wins a tie. So are neighbouring pipelines that differ only in
    /// their `rank_kinds`.
    std::span<const Index> identity;
    /// The best layout of each of the first `families` families is kept, even below the top.
    std::span<const Index> family;
    Index top;
    /// So many of the top get the work that automatic pipelines need. The rest are welcome.
    /// With 0, it does the least that finds a leader, and `untried_bound` may be loose.
    Index needed;
    Index families;
    /// Rank by peak memory instead, whether a layout fits or not.
    bool least_memory;
    /// Time every layout that fits. Only its further variants are pruned.
    bool exhaustive;
    /// Layouts that score above this are of no interest.
    double cutoff;
    /// If above 0, every layout that some split could bring within the cutoff is refined, the most
    /// promising first, until this much work is spent; gains earn more. Only refined layouts are
    /// then ranked.
    std::int64_t budget;
    /// A layout whose first split seems slower than this many times the cutoff is left out.
    double reach;
    /// The search stops soon after it has timed this many layouts and found one that fits.
    /// With `no_work_cap`, automatic pipelines have the cap of `rank_automatic`.
    std::int64_t work_cap;
    int threads;
    /// If set, the calling thread tells it now and then what share of the work seems done.
    std::function<void(double)> report = {};
};

struct Ranking {
    std::vector<Outcome> best;
    std::int64_t simulated = 0;  ///< distinct layouts that fit and were timed in full
    /// No layout that was left untried scores below this. Infinite unless the cap stopped the
    /// search.
    double untried_bound = infinity;
};

/// Branch and bound over first splits. The result does not depend on the number of threads.
Ranking search(const Job& job, const Query& query, Interrupt interrupt);

/// The settings for which the bounds allow a layout that fits, and takes at most their `cutoff`.
/// `reach` is as in `Query`.
std::vector<Index> promising(const Job& job, std::span<const Seconds> cutoff, double reach,
                             int threads, Interrupt interrupt);

}  // namespace shardwright::pipeline
