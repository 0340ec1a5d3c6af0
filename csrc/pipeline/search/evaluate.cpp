#include "pipeline/search/evaluate.hpp"

#include <forward_list>
#include <utility>

#include "common/errors.hpp"
#include "common/parallel.hpp"
#include "pipeline/automatic/automatic.hpp"
#include "pipeline/split/partition.hpp"
#include "pipeline/split/refine.hpp"
#include "pipeline/step/bounds.hpp"

namespace shardwright::pipeline {
namespace {

class Evaluator {
  public:
    Evaluator(const Job& job, const Pipeline& pipeline, PriceBook& book,
              const std::function<void()>& poll)
        : job_(job),
          pipeline_(pipeline),
          book_(book),
          poll_(poll),
          capacity_(job, pipeline),
          fixed_split_(job.fixed_split(pipeline)) {
        is_free_ = fixed_split_.empty() && capacity_.spare_layers() > 0;
        if (is_free_ && !job.tables.leading_layers && job.tables.layers() % capacity_.chunks() == 0)
            even_split_ = even_split(job.tables.layers(), capacity_.chunks());
    }

    /// First splits are replayed together, one in each lane, and then refined one by one.
    std::vector<Outcome> run(std::span<const Attempt> attempts, std::vector<Index>* hopeless) {
        outcomes_.reserve(attempts.size());
        for (std::size_t i = 0; i < attempts.size(); ++i) {
            if (i % lanes == 0) poll_(), make_room();
            capacity_.take(setting_of(attempts[i]));
            if (!may_meet(attempts[i])) {
                if (hopeless) hopeless->push_back(attempts[i].setting);
            } else if (attempts[i].recomputed == fewest_blocks) {
                add_each_count(attempts[i]);
            } else {
                add(attempts[i]);
            }
        }
        flush();
        for (const auto& [entry, split] : std::exchange(overfull_, {}))
            make_room(), squeeze(entry, split);
        flush();
        for (const Entry& entry : to_improve_)
            make_room(), improve(*entry.attempt, outcomes_[entry.outcome]);
        return std::move(outcomes_);
    }

  private:
    /// What a split is tried for.
    struct Entry {
        const Attempt* attempt;
        std::size_t outcome;
        bool may_squeeze = false;
        Seconds floor = 0;  ///< a time below this does not count
    };

    bool is_final(const Attempt& attempt) const {
        return !is_free_ || attempt.depth < Depth::usual;
    }

    void make_room() {
        if (book_.is_full()) flush(), book_.clear();
    }

    Setting setting_of(const Attempt& attempt) const {
        return job_.setting_of(pipeline_, attempt.setting, attempt.recomputed);
    }

    /// Of the setting in `capacity_`.
    bool may_meet(const Attempt& attempt) const {
        const bool has_cutoff =
            attempt.must_fit || std::min(attempt.time_cutoff, attempt.memory_cutoff) < infinity;
        return !has_cutoff || (!fixed_split_.empty() && capacity_.chunks() > 1) ||
               capacity_.may_hold(attempt.time_cutoff, attempt.must_fit, attempt.memory_cutoff);
    }

    /// More recomputed blocks can spare a split its squeezing, but seldom gain once the balanced
    /// one fits. If it fits with none, this setting stands for recomputing all.
    void add_each_count(const Attempt& open) {
        const Index chunks = capacity_.chunks(), layers = job_.tables.layers();
        Split balanced = fixed_split_;
        Attempt attempt = open;
        attempt.time_cutoff = std::min(open.time_cutoff, open.variant_cutoff);
        Index end = open.every_count ? layers : std::min(layers, 2 * (layers / chunks + 1));
        if (attempt.time_cutoff < open.time_cutoff && !may_meet(attempt)) end = 0;
        // Bounds stand for variants too, which may hold more and so need a first block.
        bool is_owed = open.depth == Depth::bounds;
        for (Index count = 1; (count = next_count(attempt, count, end)) < end; ++count) {
            if (!open.every_count && !std::exchange(is_owed, false)) {
                capacity_.recount(0);
                if (balanced.empty()) balanced = balanced_split(capacity_, false);
                if (count > std::ranges::max(balanced) ||
                    fits_with(open.setting, count - 1, balanced))
                    break;
            }
            capacity_.recount(attempt.recomputed = count);
            add(counted_.emplace_front(attempt));
        }
        attempt = open, attempt.recomputed = max_layers;
        capacity_.take(setting_of(attempt));
        if (may_meet(attempt)) add(counted_.emplace_front(attempt));
    }

    /// The first number of recomputed blocks from `first` that may meet the attempt, or else `end`.
    /// If `first` `is_likely` to, it is tried alone before the rest is bisected.
    Index next_count(const Attempt& attempt, Index first, Index end, bool is_likely = true) {
        if (first >= end) return end;
        const Index middle = is_likely ? first + 1 : (first + end + 1) / 2;
        if (!is_likely || first + 1 == end) {
            capacity_.recount(first, end - 1);
            if (!may_meet(attempt)) return end;
            if (first + 1 == end) return first;
        }
        const Index found = next_count(attempt, first, middle, false);
        return found < middle ? found : next_count(attempt, middle, end, false);
    }

    bool fits_with(Index setting, Index recomputed, const Split& split) {
        Stages stages(book_, job_.setting_of(pipeline_, setting, recomputed), outline_, split);
        for (Index rank = 0; rank < stages.ranks(); ++rank) {
            if (rank_peak(stages, outline_, rank) > stages.setting().memory_limit(rank))
                return false;
        }
        return true;
    }

    /// Its setting is in `capacity_`.
    void add(const Attempt& attempt) {
        outcomes_.push_back({none, attempt.setting, no_measures, {}});
        outcomes_.back().recomputed = attempt.recomputed;

        const bool may_fit = attempt.timed_if_too_large || capacity_.may_hold(infinity);
        Split first = fixed_split_.empty() ? balanced_split(capacity_, may_fit) : fixed_split_;
        if (attempt.depth == Depth::bounds) {
            Stages stages(book_, capacity_.setting(), outline_, std::move(first));
            outcomes_.back().estimate = time_bound(stages, outline_, pipeline_.blocking_sends);
            return;
        }
        if (!may_fit) {
            Stages stages(book_, capacity_.setting(), outline_, first);
            if (!attempt.rules_out(memory_bound(stages, outline_, capacity_.in_flight())))
                record(outcomes_.back(), stages, measure_memory(stages, outline_));
            return;
        }
        const Entry entry{&attempt, outcomes_.size() - 1};
        if (!is_final(attempt)) to_improve_.push_back(entry);
        const bool tries_even = !even_split_.empty() && even_split_ != first;
        queue({&attempt, entry.outcome, is_free_}, std::move(first));
        if (tries_even) queue(entry, even_split_);
    }

    /// A search drops a layout on its balanced split's bound, so it must not rank one below that.
    void squeeze(Entry entry, const Split& balanced) {
        poll_();
        capacity_.take(setting_of(*entry.attempt));
        if (!capacity_.may_hold(infinity)) return;
        Stages stages(book_, capacity_.setting(), outline_, balanced);
        const Seconds floor =
            is_final(*entry.attempt) ? time_bound(stages, outline_, pipeline_.blocking_sends) : 0;
        if (squeeze_to_fit(capacity_, outline_, stages))
            queue({entry.attempt, entry.outcome, false, floor}, stages.split());
    }

    void queue(Entry entry, Split split) {
        const Attempt& attempt = *entry.attempt;
        Stages stages(book_, capacity_.setting(), outline_, std::move(split));
        if (is_final(attempt) && (attempt.must_fit || attempt.time_cutoff < infinity)) {
            const Seconds least = attempt.time_cutoff < infinity
                                      ? time_bound(stages, outline_, pipeline_.blocking_sends)
                                      : 0;
            const bool is_slow = least > attempt.time_cutoff;
            if (is_slow ||
                attempt.rules_out(memory_bound(stages, outline_, capacity_.in_flight()))) {
                Seconds& estimate = outcomes_[entry.outcome].estimate;
                estimate = std::min(estimate, least);
                if (!is_slow && entry.may_squeeze) overfull_.emplace_back(entry, stages.split());
                return;
            }
        }
        if (attempt.times_only_fitting) {
            const Measures untimed = measure_memory(stages, outline_);
            if (!untimed.memory.fits() && waiting_.empty()) return note(entry, stages, untimed);
        }
        owners_[waiting_.size()] = entry;
        waiting_.reserve(lanes);
        waiting_.push_back(std::move(stages));
        if (waiting_.size() == lanes) flush();
    }

    void flush() {
        if (waiting_.empty()) return;
        std::array<Measures, lanes> measures;
        replay(outline_, pipeline_.blocking_sends, waiting_, measures);
        for (std::size_t lane = 0; lane < waiting_.size(); ++lane)
            note(owners_[lane], waiting_[lane], measures[lane]);
        waiting_.clear();
    }

    void note(const Entry& entry, const Stages& stages, const Measures& measures) {
        Outcome& outcome = outcomes_[entry.outcome];
        if (entry.may_squeeze && !measures.memory.fits()) {
            overfull_.emplace_back(entry, stages.split());
            outcome.estimate = std::min(outcome.estimate, measures.step_time);
        }
        if (measures.step_time >= entry.floor) record(outcome, stages, measures);
    }

    static void record(Outcome& outcome, const Stages& stages, const Measures& measures) {
        const bool is_better = measures.memory.fits() &&
                               (!outcome.fits() || measures.step_time < outcome.measures.step_time);
        if (is_better || outcome.split.empty())
            outcome.measures = measures, outcome.split = stages.split();
    }

    void improve(const Attempt& attempt, Outcome& outcome) {
        Setting setting = setting_of(attempt);
        const bool any_fit = attempt.depth < Depth::best_split && setting.is_plain();
        if (any_fit && outcome.fits()) return;
        const auto adopt = [&](Split split) {
            if (split == outcome.split) return;
            Stages stages(book_, setting_of(attempt), outline_, outcome.split = std::move(split));
            replay(outline_, pipeline_.blocking_sends, {&stages, 1}, {&outcome.measures, 1});
        };
        const auto refine = [&] {
            capacity_.take(setting);
            const Seconds time = outcome.fits() ? outcome.measures.step_time : infinity;
            if (!capacity_.may_hold(time / (1 + least_gain(capacity_)))) return;
            // With several chunks on a rank, it takes long to find that no split fits.
            if (any_fit && pipeline_.shape.virtual_stages > 1 &&
                job_.tables.layers() > few_layers) {
                Stages stages(book_, setting, outline_, outcome.split);
                if (setting.headroom > 0 && squeeze_to_fit(capacity_, outline_, stages))
                    adopt(stages.split());
                return;
            }
            if (!refiner_) refiner_.emplace(book_, outline_, pipeline_.blocking_sends);
            adopt((*refiner_)(capacity_, outcome.split, time, any_fit, outcome.work, poll_));
        };

        refine();
        if (outcome.fits() || attempt.must_fit) return;

        // No split fits. The balanced one stands, unless only another keeps within the headroom.
        adopt(balanced_split(capacity_, false));
        if (attempt.headroom == 0 || outcome.measures.memory.excess <= attempt.headroom) return;
        setting.headroom = attempt.headroom;
        refine();
    }

    const Job& job_;
    const Pipeline& pipeline_;
    PriceBook& book_;
    const std::function<void()>& poll_;
    Capacity capacity_;
    const Split fixed_split_;
    bool is_free_;  ///< there is more than one split to choose from
    Split even_split_;
    const Outline outline_ = job_.outline_of(pipeline_);
    std::optional<Refiner> refiner_;
    std::vector<Stages> waiting_;
    std::array<Entry, lanes> owners_;
    std::vector<std::pair<Entry, Split>> overfull_;
    std::vector<Entry> to_improve_;
    std::vector<Outcome> outcomes_;
    std::forward_list<Attempt> counted_;  ///< entries point into these
};

}  // namespace

std::vector<Outcome> evaluate_pipeline(const Job& job, const Pipeline& pipeline,
                                       std::span<const Attempt> attempts, PriceBook& book,
                                       const std::function<void()>& poll,
                                       std::vector<Index>* hopeless) {
    if (attempts.empty()) return {};
    if (pipeline.kind == ScheduleKind::automatic)
        return evaluate_automatic(job, pipeline, attempts, book, poll);
    return Evaluator(job, pipeline, book, poll).run(attempts, hopeless);
}

Measures measure(const Job& job, const Outcome& outcome) {
    const Pipeline& pipeline = job.pipelines[outcome.pipeline];
    const Outline outline = job.outline_of(pipeline);
    PriceBook book;
    Stages stages(book, job.setting_of(pipeline, outcome.setting, outcome.recomputed), outline,
                  outcome.split);
    Measures measures;
    replay(outline, pipeline.blocking_sends, {&stages, 1}, {&measures, 1});
    return measures;
}

std::vector<Outcome> evaluate(const Job& job, Bytes headroom, int threads, Interrupt interrupt) {
    check(job);
    if (!(headroom >= 0 && headroom < infinity))
        reject("headroom is ", headroom, "; it must be finite and at least 0");
    std::vector<std::vector<Outcome>> parts(job.pipelines.size());
    auto books = one_for_each<PriceBook>(threads);
    parallel_for(parts.size(), books, interrupt, [&](std::size_t index, auto& book, auto& poll) {
        std::vector<Attempt> attempts;
        const Pipeline& pipeline = job.pipelines[index];
        for (Index s = pipeline.first_setting; s < pipeline.end_setting; ++s) {
            attempts.push_back({.setting = s, .headroom = headroom});
        }
        book.clear();  // other pipelines seldom have the same settings
        parts[index] = evaluate_pipeline(job, pipeline, attempts, book, poll);
        for (Outcome& outcome : parts[index]) outcome.pipeline = Index(index);
    });
    std::vector<Outcome> outcomes;
    for (auto& part : parts) std::ranges::move(part, std::back_inserter(outcomes));
    return outcomes;
}

}  // namespace shardwright::pipeline
