#include "pipeline/search/search.hpp"

#include <map>
#include <numeric>
#include <optional>
#include <queue>
#include <tuple>
#include <unordered_map>

#include "common/errors.hpp"
#include "common/parallel.hpp"
#include "pipeline/automatic/build_queue.hpp"
#include "pipeline/search/contenders.hpp"
#include "pipeline/split/refine.hpp"

namespace shardwright::pipeline {
namespace {

/// Pipelines are tried in waves, and the cutoff moves only between them, so threads cannot race.
constexpr std::size_t pruning_wave = 16;
constexpr std::size_t exhaustive_wave = 512;

/// The least that a variant costs, in the passes that a replay takes in that time.
constexpr std::int64_t least_work = 500;
/// First splits are tried for five times the variants that could be refined.
constexpr std::int64_t passes_for_each_hope = least_work / 5;

/// Puts off a variant that is unlikely to lead.
constexpr double penalty = 1.03;
/// Refining seldom gains more than this.
constexpr double most_gain = 1.1;
/// Where it does gain, it will on other layouts too, so each such share earns another budget.
constexpr double gain_for_a_budget = 0.004;

using Spread = ModelTotals::Spread;

void check_reach(double reach) {
    if (!(reach >= 1)) reject("reach is ", reach, "; it must be at least 1");
}

/// An automatic schedule is built to fit, and too dear to build for each number.
Index blocks_to_try(const Job& job, const Pipeline& pipeline, Index setting) {
    const bool is_named = pipeline.kind != ScheduleKind::automatic;
    return is_named && job.tables.searches_blocks(setting) ? fewest_blocks : max_layers;
}

class Search {
  public:
    Search(const Job& job, const Query& query)
        : job_(job),
          query_(query),
          totals_(job),
          board_(job, query),
          contenders_(job, [&](Index setting, const Spread& spread) {
              return query.least_memory ||
                     (totals_.may_fit(setting, spread) &&
                      totals_.compute_bound(setting, spread) * query.weight[setting] <=
                          query.cutoff);
          }) {}

    Ranking run(Interrupt& interrupt) {
        std::vector<Lead> leads = most_promising_first(interrupt);
        if (query_.least_memory) {
            run_pass(leads, Depth::usual, interrupt);
        } else if (query_.budget > 0) {
            const std::vector<Lead> automatic = take_automatic(leads);
            run_pass(leads, Depth::first_split, interrupt);
            refine_leaders(interrupt);
            run_automatic(automatic, Depth::best_split, interrupt);
        } else {
            // Few layers are too coarse to squeeze, and cheap to search for a split that fits.
            const bool is_coarse =
                job_.tables.has_equal_layers() && job_.tables.layers() <= few_layers;
            const Depth depth = is_coarse ? Depth::usual : Depth::first_split;
            const auto automatic = query_.exhaustive ? std::vector<Lead>{} : take_automatic(leads);
            run_pass(leads, depth, interrupt);
            run_automatic(automatic, depth, interrupt);
            finish(interrupt);
        }
        ranking_.best = std::move(board_.best);
        for (Outcome& best : ranking_.best) {
            if (best.measures.step_time == infinity) best.measures = measure(job_, best);
        }
        return std::move(ranking_);
    }

  private:
    struct Lead {
        double promise;
        double bound;
        Index pipeline;
    };

    /// A variant of a layout that the bounds leave.
    struct Hope {
        double estimate;  ///< the score of its first split, or a guess
        Index pipeline, setting;
        Index recomputed;
        bool is_timed, is_put_off = false;

        auto operator<=>(const Hope&) const = default;
    };

    /// Refining wins back much of what a split lost when it was squeezed to fit.
    Hope hope_of(const Outcome& outcome) const {
        double guess = outcome.estimate * query_.weight[outcome.setting];
        if (outcome.fits()) guess = std::clamp(guess, score(outcome) / most_gain, score(outcome));
        return {guess, outcome.pipeline, outcome.setting, outcome.recomputed, outcome.fits()};
    }

    /// Building is dear, so those pipelines come last, and layout by layout.
    std::vector<Lead> take_automatic(std::vector<Lead>& leads) const {
        const auto rest = std::ranges::stable_partition(leads, [&](const Lead& lead) {
            return job_.pipelines[lead.pipeline].kind != ScheduleKind::automatic;
        });
        std::vector<Lead> automatic(rest.begin(), rest.end());
        leads.erase(rest.begin(), rest.end());
        return automatic;
    }

    void run_automatic(std::span<const Lead> leads, Depth depth, Interrupt& interrupt) {
        std::vector<Prospect> prospects;
        for (const Lead& lead : leads) {
            const Spread spread(job_, job_.pipelines[lead.pipeline], query_.reach);
            for (Index setting : contenders_.of(lead.pipeline)) {
                const double bound = score_bound(spread, setting);
                if (bound <= board_.cutoff()) prospects.push_back({bound, lead.pipeline, setting});
            }
        }
        rank_automatic(job_, query_, prospects, depth, board_, ranking_, interrupt);
    }

    /// With unequal layers or GPUs, the layout that set the query's cutoff is refined already.
    bool has_winner() const {
        const bool is_plain = job_.tables.has_equal_layers() && job_.tables.gpu_kinds == 1;
        return !board_.best.empty() || (!is_plain && query_.cutoff < infinity);
    }

    double pruning_cutoff() const { return query_.exhaustive ? query_.cutoff : board_.cutoff(); }

    void report(double share) const {
        if (query_.report) query_.report(share);
    }

    void run_pass(std::span<const Lead> leads, Depth depth, Interrupt& interrupt) {
        std::size_t wave_size = query_.exhaustive ? pruning_wave : 1;
        for (auto next = leads.begin(); next != leads.end();) {
            if (ranking_.simulated >= query_.work_cap && !board_.best.empty()) {
                const double bound =
                    std::ranges::min_element(next, leads.end(), {}, &Lead::bound)->bound;
                if (bound <= board_.cutoff()) ranking_.untried_bound = bound;
                break;
            }
            if (std::ssize(hopes_) > query_.budget / passes_for_each_hope && has_winner()) break;
            std::vector<Index> wave;
            for (; next != leads.end() && wave.size() < wave_size; ++next) {
                if (next->bound <= pruning_cutoff()) wave.push_back(next->pipeline);
            }
            run_wave(wave, depth, interrupt);
            report(double(next - leads.begin()) / leads.size());
            wave_size = query_.exhaustive ? exhaustive_wave : std::min(2 * wave_size, pruning_wave);
        }
    }

    std::optional<Outcome> deepen(const auto& variant, Depth depth, Seconds cutoff, PriceBook& book,
                                  const std::function<void()>& poll) const {
        const Index pipeline = variant.pipeline;
        const Attempt attempt{.setting = variant.setting,
                              .depth = depth,
                              .time_cutoff = cutoff,
                              .must_fit = true,
                              .recomputed = variant.recomputed};
        auto found = evaluate_pipeline(job_, job_.pipelines[pipeline], {&attempt, 1}, book, poll);
        if (found.empty()) return std::nullopt;
        found.front().pipeline = pipeline;
        return std::move(found.front());
    }

    /// No layout in the ranking is slower than `evaluate` makes it.
    void finish(Interrupt& interrupt) {
        auto& best = board_.best;
        parallel_for(best.size(), books_, interrupt, [&](std::size_t i, auto& book, auto& poll) {
            if (job_.setting_of(job_.pipelines[best[i].pipeline], best[i].setting).is_plain())
                return;
            const auto found = deepen(best[i], Depth::usual, infinity, book, poll);
            if (found && found->fits() && score(*found) < score(best[i])) best[i] = *found;
        });
        board_.keep_best(best);
    }

    void refine_leaders(Interrupt& interrupt) {
        const auto poll = [&] { interrupt.poll(); };
        std::priority_queue hopes(std::greater{}, std::move(hopes_));
        std::map<std::pair<Index, Index>, double> gains;
        board_.best.clear();
        for (double left = query_.budget; !hopes.empty() && (left > 0 || !has_winner());) {
            Hope hope = hopes.top();
            hopes.pop();
            report(std::clamp(1 - left / query_.budget, 0.0, 1.0));
            if (hope.estimate > board_.cutoff() * query_.reach * most_gain && has_winner()) break;
            // A layout's variants gain about as much as each other.
            const auto gain = gains.find(layout_of(hope));
            if (!hope.is_put_off && gain != gains.end() &&
                hope.estimate - gain->second > board_.cutoff() * 1.001) {
                hope.estimate *= penalty, hope.is_put_off = true;
                hopes.push(hope);
                continue;
            }
            const Shape shape = job_.pipelines[hope.pipeline].shape;
            left -= least_work + shape.chunks() * (100 + 4 * std::int64_t{shape.micro_batches});
            if (!hope.is_timed) {
                const auto first = deepen(hope, Depth::first_split, infinity, books_[0], poll);
                const double time = first && first->fits()
                                        ? hope_of(*first).estimate
                                        : penalty * std::max(hope.estimate, board_.cutoff());
                hope.estimate = std::max(hope.estimate, time), hope.is_timed = true;
                hopes.push(hope);
                continue;
            }
            const Seconds cutoff = board_.cutoff() / query_.weight[hope.setting];
            auto found = deepen(hope, Depth::best_split, cutoff, books_[0], poll);
            if (found) left -= found->work;
            if (!found || !found->fits()) continue;
            gains.try_emplace(layout_of(hope), std::max(hope.estimate - score(*found), 0.0));
            if (score(*found) > board_.cutoff()) continue;
            if (board_.cutoff() < infinity)
                left += query_.budget * (1 - score(*found) / board_.cutoff()) / gain_for_a_budget;
            board_.lower_cutoff(score(*found));
            board_.best.push_back(std::move(*found));
        }
        board_.keep_best(board_.best);
    }

    std::pair<Index, Index> layout_of(const auto& variant) const {
        return {variant.pipeline, query_.identity[variant.setting]};
    }

    double score(const Outcome& outcome) const { return board_.score(outcome); }

    /// For a contender.
    double score_bound(const Spread& spread, Index setting) const {
        if (query_.least_memory) return totals_.memory_bound(setting, spread);
        return totals_.time_bound(setting, spread) * query_.weight[setting];
    }

    std::vector<Lead> most_promising_first(Interrupt& interrupt) const {
        std::vector<Lead> leads;
        for (Index index = 0; index < std::ssize(job_.pipelines); ++index) {
            interrupt.poll();
            const Pipeline& pipeline = job_.pipelines[index];
            const Spread spread(job_, pipeline, query_.reach);
            double bound = infinity;
            for (Index s : contenders_.of(index)) bound = std::min(bound, score_bound(spread, s));
            const auto [ranks, virtual_stages, micro_batches] = pipeline.shape;
            const double bubble =
                (ranks - 1.0) / virtual_stages / micro_batches / (spread.trips > 0 ? 2 : 1);
            if (bound < infinity && bound <= board_.cutoff())
                leads.push_back({bound * (1 + bubble), bound, index});
        }
        std::ranges::stable_sort(leads, {}, &Lead::promise);
        return leads;
    }

    std::vector<Attempt> attempts_on(Index index, Depth depth) const {
        const Pipeline& pipeline = job_.pipelines[index];
        const Spread spread(job_, pipeline, query_.reach);
        std::vector<Attempt> attempts;
        for (Index s : contenders_.left_on(index)) {
            const double bound = score_bound(spread, s);
            if (bound > pruning_cutoff()) continue;
            const double cutoff = query_.exhaustive ? query_.cutoff : board_.cutoff_of(s);
            if (bound > cutoff) continue;
            if (query_.least_memory) {
                attempts.push_back({s, depth, infinity, cutoff, false, false});
            } else {
                attempts.push_back({s, depth, cutoff / query_.weight[s], infinity, true});
                attempts.back().recomputed = blocks_to_try(job_, pipeline, s);
                attempts.back().variant_cutoff = board_.cutoff_of(s) / query_.weight[s];
                attempts.back().every_count =
                    query_.budget > 0 && job_.tables.layers() <= few_layers;
            }
        }
        return attempts;
    }

    std::int64_t count_layouts_that_fit(std::span<const Outcome> outcomes) const {
        std::vector<Index> identities;
        for (const Outcome& outcome : outcomes) {
            if (outcome.fits()) identities.push_back(query_.identity[outcome.setting]);
        }
        std::ranges::sort(identities);
        return std::ranges::unique(identities).begin() - identities.begin();
    }

    /// Once one variant of a layout is timed and fits, the others are timed only if they may rank.
    std::vector<Outcome> time_each_layout(Index index, std::vector<Attempt> attempts,
                                          PriceBook& book, const std::function<void()>& poll) {
        enum class Status : char { untried, in_turn, timed };
        std::unordered_map<Index, Status> statuses;
        const auto status = [&](const auto& variant) -> Status& {
            return statuses[query_.identity[variant.setting]];
        };
        std::vector<Outcome> found;
        std::vector<Attempt> turn, later, rivals;
        for (; !attempts.empty(); attempts.swap(later), later.clear(), turn.clear()) {
            for (Attempt& attempt : attempts) {
                Status& own = status(attempt);
                if (own == Status::timed) {
                    rivals.push_back(attempt);
                } else if (own == Status::in_turn) {
                    later.push_back(attempt);
                } else {
                    turn.push_back(attempt);
                    own = Status::in_turn;
                }
            }
            for (const Attempt& attempt : turn) status(attempt) = Status::untried;
            for (Outcome& outcome : contenders_.evaluate(index, turn, book, poll)) {
                if (outcome.fits()) status(outcome) = Status::timed;
                found.push_back(std::move(outcome));
            }
        }
        const Pipeline& pipeline = job_.pipelines[index];
        const Spread spread(job_, pipeline, query_.reach);
        std::erase_if(rivals, [&](const Attempt& rival) {
            return totals_.time_bound(rival.setting, spread) > rival.variant_cutoff;
        });
        for (Attempt& rival : rivals) rival.time_cutoff = rival.variant_cutoff;
        std::ranges::move(evaluate_pipeline(job_, pipeline, rivals, book, poll),
                          std::back_inserter(found));
        return found;
    }

    void run_wave(std::vector<Index>& wave, Depth depth, Interrupt& interrupt) {
        // The longest go first, so that no thread is left alone with one at the end.
        std::ranges::sort(wave, std::greater{}, [&](Index index) {
            const Pipeline& pipeline = job_.pipelines[index];
            return 1.0 * pipeline.shape.chunks() * pipeline.shape.micro_batches *
                   (pipeline.end_setting - pipeline.first_setting);
        });
        std::vector<std::vector<Outcome>> found(wave.size());
        std::vector<std::vector<Hope>> hopes(wave.size());
        std::atomic<std::int64_t> simulated = 0;
        const auto run = [&](std::size_t i, PriceBook& book, const auto& poll) {
            auto attempts = attempts_on(wave[i], depth);
            found[i] = query_.exhaustive && !query_.least_memory
                           ? time_each_layout(wave[i], std::move(attempts), book, poll)
                           : contenders_.evaluate(wave[i], attempts, book, poll);
            if (found[i].empty()) return;
            simulated += count_layouts_that_fit(found[i]);
            for (Outcome& outcome : found[i]) {
                outcome.pipeline = wave[i];
                if (query_.budget > 0) hopes[i].push_back(hope_of(outcome));
            }
            std::erase_if(found[i], [&](const Outcome& outcome) {
                return !(outcome.fits() || query_.least_memory) || score(outcome) == infinity ||
                       score(outcome) > board_.cutoff();
            });
            board_.keep_best(found[i]);
        };
        const auto batches = contenders_.batches(wave, query_.threads);
        parallel_for(batches.size(), books_, interrupt, [&](std::size_t i, auto& book, auto& poll) {
            for (std::size_t place : batches[i]) run(place, book, poll);
        });
        ranking_.simulated += simulated;
        for (auto& outcomes : found) std::ranges::move(outcomes, std::back_inserter(board_.best));
        board_.update();
        for (const auto& own : hopes) hopes_.insert(hopes_.end(), own.begin(), own.end());
    }

    const Job& job_;
    const Query& query_;
    ModelTotals totals_;
    Leaderboard board_;
    Contenders contenders_;
    std::vector<PriceBook> books_ = one_for_each<PriceBook>(query_.threads);
    Ranking ranking_;
    std::vector<Hope> hopes_;
};

}  // namespace

Ranking search(const Job& job, const Query& query, Interrupt interrupt) {
    check(job);
    if (query.top < 1) reject("top is ", query.top, "; it must be at least 1");
    check_reach(query.reach);
    if (!(query.cutoff >= 0)) reject("cutoff is ", query.cutoff, "; it must be at least 0");
    for (std::size_t s = 0; s < query.weight.size(); ++s) {
        if (query.weight[s] > 0 && query.weight[s] < infinity) continue;
        reject("weight[", s, "] is ", query.weight[s], "; it must be finite and above 0");
    }
    return Search(job, query).run(interrupt);
}

std::vector<Index> promising(const Job& job, std::span<const Seconds> cutoff, double reach,
                             int threads, Interrupt interrupt) {
    check(job);
    for (std::size_t s = 0; s < cutoff.size(); ++s) {
        if (!(cutoff[s] >= 0)) reject("cutoff[", s, "] is ", cutoff[s], "; it must be at least 0");
    }
    check_reach(reach);
    const ModelTotals totals(job);
    Contenders contenders(job, [&](Index setting, const Spread& spread) {
        return totals.may_fit(setting, spread) &&
               totals.compute_bound(setting, spread) <= cutoff[setting];
    });
    std::vector<std::atomic<bool>> allowed(cutoff.size());
    const auto run = [&](Index index, PriceBook& book, const auto& poll) {
        const Pipeline& pipeline = job.pipelines[index];
        const Spread spread(job, pipeline, reach);
        std::vector<Attempt> attempts;
        for (Index s : contenders.left_on(index)) {
            if (allowed[s] || totals.time_bound(s, spread) > cutoff[s]) continue;
            attempts.push_back({s, Depth::bounds, cutoff[s], infinity, true});
            attempts.back().recomputed = blocks_to_try(job, pipeline, s);
        }
        for (const Outcome& left : contenders.evaluate(index, attempts, book, poll)) {
            if (reach == infinity || left.estimate <= reach * cutoff[left.setting])
                allowed[left.setting] = true;
        }
    };
    std::vector<Index> all(job.pipelines.size());
    std::iota(all.begin(), all.end(), 0);
    const auto batches = contenders.batches(all, threads);
    auto books = one_for_each<PriceBook>(threads);
    parallel_for(batches.size(), books, interrupt, [&](std::size_t i, auto& book, auto& poll) {
        for (std::size_t index : batches[i]) run(Index(index), book, poll);
    });
    std::vector<Index> settings;
    for (Index s = 0; s < std::ssize(allowed); ++s) {
        if (allowed[s]) settings.push_back(s);
    }
    return settings;
}

}  // namespace shardwright::pipeline
