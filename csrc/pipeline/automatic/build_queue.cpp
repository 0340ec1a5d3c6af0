#include "pipeline/automatic/build_queue.hpp"

#include <queue>
#include <set>
#include <tuple>

#include "pipeline/automatic/automatic.hpp"

namespace shardwright::pipeline {
namespace {

/// In dispatched forward passes. Up to here, only a bound drops a layout.
constexpr std::int64_t work_for_proof = 300'000;
/// A replayed pass, as `Query::budget` counts them, takes so much less time.
constexpr std::int64_t replays_for_a_dispatch = 16;

/// What may be spent after that: so much, and more for each layout that is needed.
struct Allowance {
    std::int64_t fixed, each;
};
constexpr Allowance surveys{200, 40}, probes{40, 12}, builds{1, 1};
constexpr Allowance work_on_probes{1'500'000, 600'000};

/// So many bounds are tightened for the gap alone.
constexpr std::int64_t most_tightened = 3000;

/// Tuning seldom gains more on the first order.
constexpr double usual_gain = 1.01;
/// Of the share by which its best kin missed their bound, a layout is expected to miss so much.
constexpr double share_of_miss = 0.4;

/// What comes next for an entry.
enum class Step { bound, balance, survey, probe, build };

struct Entry {
    double guess;  ///< at its score
    Step step;
    Index pipeline, setting;
    Index preference;  ///< among the setting's splits; the lower wins a tie
    double bound;
    Split split = {};
    double ideal = 0;  ///< the bound of its split, or of the balanced ones

    auto operator<=>(const Entry&) const = default;
};

class BuildQueue {
  public:
    BuildQueue(const Job& job, const Query& query, Depth depth, Leaderboard& board,
               Interrupt& interrupt)
        : job_(job),
          query_(query),
          depth_(depth),
          board_(board),
          poll_([&interrupt] { interrupt.poll(); }),
          wanted_(std::max({query.needed, query.families, 1})),
          builders_(job.pipelines.size()) {}

    void run(std::span<const Prospect> prospects, Ranking& ranking) {
        for (const auto& [bound, pipeline, setting] : prospects)
            entries_.push({bound, Step::bound, pipeline, setting, 0, bound});
        while (!entries_.empty()) {
            Entry entry = entries_.top();
            entries_.pop();
            if (entry.bound > cutoff_of(entry)) continue;
            if (const double guess = likely_score(entry); guess > entry.guess) {
                entry.guess = guess;
                entries_.push(std::move(entry));
                continue;
            }
            poll_();
            if (query_.report) query_.report(share_done());
            if (is_allowed(entry, ranking.simulated)) {
                advance(std::move(entry));
            } else {
                left_.push_back(std::move(entry));
            }
        }
        build_ranked();

        ranking.simulated += std::ssize(timed_);
        ranking.untried_bound = std::min(ranking.untried_bound, bound_of_left());
    }

  private:
    /// The best order so far of a pipeline's setting.
    struct Leader {
        Measures measures = no_measures;
        Index preference = 0;
    };

    Builder& builder_of(const Entry& entry) {
        auto& builder = builders_[entry.pipeline];
        if (!builder)
            builder = std::make_unique<Builder>(job_, job_.pipelines[entry.pipeline], book_, poll_);
        return *builder;
    }

    double cutoff_of(const Entry& entry) const {
        const auto own = layout_scores_.find(board_.layout_of(entry.pipeline, entry.setting));
        return std::min(board_.cutoff_of(entry.setting),
                        own == layout_scores_.end() ? infinity : own->second);
    }

    std::array<Index, 3> kin_of(const Entry& entry) const {
        const Shape shape = job_.pipelines[entry.pipeline].shape;
        return {job_.tables.rows[entry.setting * job_.tables.gpu_kinds][0], shape.ranks,
                shape.micro_batches};
    }

    /// Where memory is short, orders stay far above their bounds, whatever the virtual stages.
    double likely_score(const Entry& entry) const {
        const auto miss = least_misses_.find(kin_of(entry));
        if (entry.step == Step::build || miss == least_misses_.end()) return entry.ideal;
        return entry.ideal * (1 + share_of_miss * miss->second);
    }

    /// The margin covers the division, so that a tie is timed.
    Attempt attempt_on(const Entry& entry, Depth depth) const {
        const Seconds cutoff = (1 + 1e-12) * cutoff_of(entry) / query_.weight[entry.setting];
        return {entry.setting, depth, cutoff, infinity, true};
    }

    bool is_built(const auto& layout) const {
        return built_.contains({layout.pipeline, layout.setting, layout.split});
    }

    std::int64_t allowed(Allowance allowance) const {
        return allowance.fixed + allowance.each * wanted_;
    }

    double share_done() const {
        const double all = allowed(probes) + 10.0 * allowed(builds);
        return std::min((taken_[Index(Step::probe)] + 10 * taken_[Index(Step::build)]) / all, 1.0);
    }

    bool is_allowed(const Entry& entry, std::int64_t timed_before) {
        if (entry.step < Step::survey) return true;
        if (board_.best.empty() && query_.cutoff == infinity) return true;
        if (query_.work_cap < no_work_cap)
            return timed_before + std::ssize(timed_) < query_.work_cap;
        if (work_ < std::max(work_for_proof, query_.budget / replays_for_a_dispatch)) return true;

        const Allowance& allowance = entry.step == Step::survey  ? surveys
                                     : entry.step == Step::probe ? probes
                                                                 : builds;
        const bool has_work = entry.step == Step::build || work_ < allowed(work_on_probes);
        if (has_work && entry.guess <= cutoff_of(entry) &&
            taken_[Index(entry.step)] < allowed(allowance))
            return true;
        if (entry.step != Step::survey) return false;
        const Attempt attempt = attempt_on(entry, std::min(depth_, Depth::first_split));
        const Outcome named = builder_of(entry).best_named(attempt);
        return named.fits() && named.measures.step_time <= attempt.time_cutoff;
    }

    void advance(Entry entry) {
        Builder& builder = builder_of(entry);
        const double weight = query_.weight[entry.setting];
        if (entry.step == Step::survey) return survey(entry);
        if (entry.step == Step::bound) {
            if (!builder.may_meet(attempt_on(entry, depth_))) return;
            entry.guess = weight * builder.time_bound(entry.setting, entry.bound / weight);
            entry.bound = entry.guess, entry.step = Step::balance;
        } else if (entry.step == Step::balance) {
            Seconds least = 2 * entry.bound / weight;
            for (const Split& split : builder.splits_for(entry.setting, {}))
                least = std::min(least, builder.time_bound(entry.setting, split));
            entry.ideal = std::max(entry.bound, weight * least), entry.step = Step::survey;
        } else {
            const Seconds time = time_order(entry, attempt_on(entry, depth_));
            if (is_built(entry)) return;
            const double guess = std::min(weight * time / usual_gain, 2 * entry.bound);
            double& miss = least_misses_.try_emplace(kin_of(entry), infinity).first->second;
            miss = std::min(miss, std::max(guess / entry.bound - 1, 0.0));
            entry.guess = std::max(entry.bound, guess), entry.step = Step::build;
        }
        entries_.push(std::move(entry));
    }

    /// Whether a named schedule's split is tried must not depend on the cutoffs.
    void survey(const Entry& entry) {
        Builder& builder = builder_of(entry);
        const Outcome named = builder.best_named({entry.setting, depth_});
        const Shape shape = job_.pipelines[entry.pipeline].shape;
        work_ += named.work / replays_for_a_dispatch + shape.chunks() * shape.ranks;
        ++taken_[Index(Step::survey)];

        Entry next = entry;
        next.step = Step::probe;
        for (const Split& split : builder.splits_for(entry.setting, named.split)) {
            const double own =
                query_.weight[entry.setting] * builder.time_bound(entry.setting, split);
            next.guess = next.ideal = next.bound = std::max(entry.bound, own), next.split = split;
            if (split == named.split) offer(next, named.measures);
            if (own < infinity) entries_.push(next);
            ++next.preference;
        }
    }

    /// Infinite if no order that it tried fits.
    Seconds time_order(const Entry& entry, const Attempt& attempt) {
        const bool first_only = entry.step == Step::probe;
        const auto order = builder_of(entry).best_order(attempt, entry.split, first_only);
        if (!first_only || order.built.empty())
            built_.emplace(entry.pipeline, entry.setting, entry.split);
        // Layouts with the same costs are built once, so they count once.
        bool is_new = false;
        for (const Built& built : order.built) {
            if (known_costs_.insert(built.costs_hash).second) is_new = true, work_ += built.work;
        }
        taken_[Index(entry.step)] += is_new;
        offer(entry, order.measures);
        return order.measures.memory.fits() ? order.measures.step_time : infinity;
    }

    /// Building can only make it faster, so it moves the cutoffs at once.
    void offer(const Entry& entry, const Measures& measures) {
        if (!measures.memory.fits()) return;
        timed_.emplace(entry.pipeline, query_.identity[entry.setting]);
        Leader& leader = leaders_[{entry.pipeline, entry.setting}];
        if (beats(leader.measures, measures)) return;
        if (!beats(measures, leader.measures) && leader.preference <= entry.preference) return;
        leader = {measures, entry.preference};

        Outcome outcome{entry.pipeline, entry.setting, measures, entry.split};
        const double score = board_.score(outcome);
        if (score > cutoff_of(entry)) return;
        layout_scores_[board_.layout_of(entry.pipeline, entry.setting)] = score;
        std::erase_if(board_.best, [&](const Outcome& other) {
            return other.pipeline == entry.pipeline && other.setting == entry.setting;
        });
        board_.best.push_back(std::move(outcome));
        board_.update();
    }

    /// A ranked layout must have the order that its split gives when it is priced alone.
    void build_ranked() {
        const auto is_owed = [&](const Outcome& outcome) {
            return builders_[outcome.pipeline] && !is_built(outcome);
        };
        for (std::int64_t count = 0; count < wanted_; ++count) {
            const auto owed = std::ranges::find_if(board_.best, is_owed);
            if (owed == board_.best.end()) return;
            const Index preference = leaders_[{owed->pipeline, owed->setting}].preference;
            const Entry entry{0,          Step::build, owed->pipeline, owed->setting,
                              preference, 0,           owed->split};
            const Seconds time = (1 + 1e-12) * owed->measures.step_time;
            time_order(entry, {entry.setting, depth_, time, infinity, true});
        }
        std::erase_if(board_.best, is_owed);
    }

    /// A bound for all splits is weak where memory is short. One for each split that a search
    /// would try needs the named schedule's.
    double bound_of_left() {
        std::ranges::sort(left_, {}, &Entry::bound);
        double least = infinity;
        std::int64_t tightened = 0;
        for (const Entry& entry : left_) {
            if (entry.bound >= least) break;
            double bound = entry.bound;
            if (entry.step == Step::survey && bound <= cutoff_of(entry) && query_.needed > 0 &&
                ++tightened <= most_tightened && query_.work_cap >= no_work_cap) {
                Builder& builder = builder_of(entry);
                const Split named =
                    builder.best_named({entry.setting, std::min(depth_, Depth::first_split)}).split;
                const Seconds own =
                    named.empty() ? infinity : builder.time_bound(entry.setting, named);
                bound = std::clamp(query_.weight[entry.setting] * own, bound, entry.ideal);
            }
            if (bound <= cutoff_of(entry) && !is_built(entry)) least = std::min(least, bound);
        }
        return least;
    }

    const Job& job_;
    const Query& query_;
    const Depth depth_;
    Leaderboard& board_;
    const std::function<void()> poll_;
    const std::int64_t wanted_;
    PriceBook book_;
    std::vector<std::unique_ptr<Builder>> builders_;  ///< for each pipeline, on demand
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> entries_;
    std::vector<Entry> left_;  ///< by the cap

    std::map<std::pair<Index, Index>, Leader> leaders_;
    std::map<std::pair<Index, Index>, double> layout_scores_;
    std::map<std::array<Index, 3>, double> least_misses_;
    std::set<std::pair<Index, Index>> timed_;
    std::set<std::tuple<Index, Index, Split>> built_;
    std::set<std::size_t> known_costs_;
    std::int64_t work_ = 0;
    std::array<std::int64_t, 5> taken_ = {};  ///< for each Step
};

}  // namespace

void rank_automatic(const Job& job, const Query& query, std::span<const Prospect> prospects,
                    Depth depth, Leaderboard& board, Ranking& ranking, Interrupt& interrupt) {
    if (!prospects.empty()) BuildQueue(job, query, depth, board, interrupt).run(prospects, ranking);
}

}  // namespace shardwright::pipeline
