#include "pipeline/automatic/automatic.hpp"

#include "pipeline/split/partition.hpp"
#include "pipeline/step/bounds.hpp"

namespace shardwright::pipeline {
namespace {

/// A bound on `one_at_a_time`.
Seconds serial_time_bound(Stages& stages, const Outline& outline) {
    Seconds trip = 0;
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        trip += stages.pass(chunk, PassKind::forward).compute.after_start +
                stages.pass(chunk, PassKind::backward).compute.after_start;
    }
    return (outline.micro_batches() - 2) * trip;
}

}  // namespace

Builder::Builder(const Job& job, const Pipeline& pipeline, PriceBook& book,
                 const std::function<void()>& poll)
    : job_(job),
      pipeline_(pipeline),
      book_(book),
      poll_(poll),
      fixed_split_(job.fixed_split(pipeline)),
      one_each_(pipeline.shape.chunks(), 1) {
    for (Index kind = 0; kind < named_kinds; ++kind) {
        Pipeline named = pipeline;
        named.kind = ScheduleKind(kind);
        if (exists(named.kind, named.shape)) add_named(named);
    }
}

void Builder::add_named(const Pipeline& pipeline) {
    const Outline outline = job_.outline_of(pipeline);
    const auto ranks = outline.rank_of_chunk();
    if (placements_.empty() ||
        !std::ranges::equal(placements_.back().front().outline.rank_of_chunk(), ranks)) {
        placements_.emplace_back();
        any_order_.emplace_back(job_, pipeline_, ranks);
    }
    placements_.back().push_back({pipeline.kind, outline});
}

bool Builder::may_meet(const Attempt& attempt) {
    if (!fixed_split_.empty()) return true;
    return std::ranges::any_of(any_order_, [&](Capacity& capacity) {
        capacity.take(job_.setting_of(pipeline_, attempt.setting));
        return capacity.may_hold(attempt.time_cutoff, attempt.must_fit, attempt.memory_cutoff);
    });
}

Seconds Builder::time_bound(Index setting, Seconds known) {
    if (!fixed_split_.empty()) return known;
    for (Capacity& capacity : any_order_) capacity.take(job_.setting_of(pipeline_, setting));
    for (const double step : {1.25, 1.05, 1.01, 1.002}) {
        const auto may_hold = [&](const Capacity& own) { return own.may_hold(known * step); };
        for (Index i = 0; i < 5 && std::ranges::none_of(any_order_, may_hold); ++i) known *= step;
    }
    return known;
}

Seconds Builder::time_bound(Index setting, const Split& split) {
    if (book_.is_full()) book_.clear();
    Seconds least = infinity;
    for (const Placement& placement : placements_) {
        const Outline& any = placement.back().outline;
        Stages stages(book_, job_.setting_of(pipeline_, setting), any, split);
        if (!memory_bound(stages, any, one_each_).fits()) continue;
        least = std::min(least, job_.forward_only ? 0 : any_order_bound(stages, any));
    }
    return least;
}

Seconds Builder::any_order_bound(Stages& stages, const Outline& outline) const {
    return std::max(any_order_time_bound(stages, outline, pipeline_.blocking_sends),
                    crowded_time_bound(stages, outline));
}

Outcome Builder::best_named(Attempt attempt) {
    Outcome best{none, attempt.setting, no_measures, {}};
    const Outline* best_outline = nullptr;
    const auto time = [&](Outcome& outcome, const Outline& outline) {
        Stages stages(book_, job_.setting_of(pipeline_, attempt.setting), outline, outcome.split);
        replay(outline, pipeline_.blocking_sends, {&stages, 1}, {&outcome.measures, 1});
    };
    // Between two that are too large, the time only breaks a tie.
    attempt.times_only_fitting = true;
    for (const Placement& placement : placements_) {
        for (const Named& named : placement) {
            Pipeline pipeline = pipeline_;
            pipeline.kind = named.kind;
            for (Outcome& found : evaluate_pipeline(job_, pipeline, {&attempt, 1}, book_, poll_)) {
                const std::int64_t work = best.work + found.work;
                const Bytes excess = found.measures.memory.excess;
                if (0 < excess && excess < infinity && excess == best.measures.memory.excess &&
                    found.split != best.split)
                    time(found, named.outline), time(best, *best_outline);
                if (beats(found.measures, best.measures))
                    best = std::move(found), best_outline = &named.outline;
                best.work = work;
            }
            if (best.fits()) {
                attempt.must_fit = true, attempt.memory_cutoff = infinity;
                attempt.time_cutoff = std::min(attempt.time_cutoff, best.measures.step_time);
            } else if (pipeline_.rank_kinds == same_gpus) {
                attempt.memory_cutoff = best.measures.memory.peak;
            }
        }
    }
    return best;
}

std::vector<Split> Builder::splits_for(Index setting, const Split& of_named) {
    if (!fixed_split_.empty()) return {fixed_split_};
    std::vector<Split> splits;
    const auto add = [&](const Split& split) {
        if (std::ranges::find(splits, split) == splits.end()) splits.push_back(split);
    };
    if (!of_named.empty()) add(of_named);
    for (Capacity& capacity : any_order_) {
        capacity.take(job_.setting_of(pipeline_, setting));
        add(balanced_split(capacity, false));
        add(balanced_split(capacity, true));
    }
    const Index chunks = pipeline_.shape.chunks(), layers = job_.tables.layers();
    if (layers % chunks == 0 && !job_.tables.leading_layers) add(even_split(layers, chunks));
    return splits;
}

void Builder::offer(Order& best, Stages& stages, const Outline& outline) {
    poll_();
    Measures measures;
    replay(outline, pipeline_.blocking_sends, {&stages, 1}, {&measures, 1});
    if (beats(measures, best.measures))
        best.measures = measures, best.make = [outline] { return outline; };
}

Builder::Order Builder::best_order(Attempt cutoffs, const Split& split, bool first_only) {
    if (book_.is_full()) book_.clear();
    const Setting setting = job_.setting_of(pipeline_, cutoffs.setting);
    const bool blocking_sends = pipeline_.blocking_sends;
    Order best;
    for (const Placement& placement : placements_) {
        const Outline& any = placement.back().outline;  // on one rank, it holds the least
        Stages stages(book_, setting, any, split);
        const Fullness memory = memory_bound(stages, any, one_each_);
        if (cutoffs.rules_out(memory)) continue;
        for (const auto& [kind, outline] : placement) {
            Stages own(book_, setting, outline, split);
            const Fullness least = memory_bound(own, outline, outline.in_flight());
            if (!cutoffs.rules_out(least) && (!best.measures.memory.fits() || least.excess <= 1) &&
                pipeline::time_bound(own, outline, blocking_sends) <= cutoffs.time_cutoff)
                offer(best, own, outline);
        }
        if (job_.forward_only || any.ranks() == 1) continue;

        if (best.measures.memory.fits())
            cutoffs.time_cutoff = std::min(cutoffs.time_cutoff, best.measures.step_time);
        if (any_order_bound(stages, any) > cutoffs.time_cutoff) continue;
        if (serial_time_bound(stages, any) <= cutoffs.time_cutoff)
            offer(best, stages, Outline(one_at_a_time(any)));
        if (!memory.fits() || !is_buildable(any)) continue;

        const Built built = build_order(stages, placement, blocking_sends, first_only, poll_);
        best.built.push_back(built);
        if (!beats(built.measures, best.measures)) continue;
        best.measures = built.measures;
        best.make = [=, this, &placement] {
            Stages again(book_, setting, placement.front().outline, split);
            return order_of(built, again, placement, blocking_sends);
        };
    }
    return best;
}

std::vector<Outcome> evaluate_automatic(const Job& job, const Pipeline& pipeline,
                                        std::span<const Attempt> attempts, PriceBook& book,
                                        const std::function<void()>& poll) {
    Builder builder(job, pipeline, book, poll);
    const bool is_free = job.fixed_split(pipeline).empty();
    std::vector<Outcome> outcomes;
    for (Attempt attempt : attempts) {
        poll();
        if (!builder.may_meet(attempt)) continue;
        Outcome& best = outcomes.emplace_back(Outcome{none, attempt.setting, no_measures, {}});
        best.estimate = 0;
        if (attempt.depth == Depth::bounds) continue;
        // Whether a named schedule's split is tried must not depend on the cutoffs.
        const Split of_named =
            is_free ? builder.best_named({attempt.setting, attempt.depth}).split : Split{};
        for (const Split& split : builder.splits_for(attempt.setting, of_named)) {
            const Measures measures = builder.best_order(attempt, split).measures;
            if (!beats(measures, best.measures)) continue;
            best = {none, attempt.setting, measures, split};
            if (best.fits())
                attempt.time_cutoff = std::min(attempt.time_cutoff, measures.step_time);
        }
    }
    return outcomes;
}

Outline automatic_schedule(const Job& job, const Pipeline& pipeline,
                           const std::function<void()>& poll) {
    PriceBook book;
    Builder builder(job, pipeline, book, poll);
    return builder.best_order({pipeline.first_setting}, job.fixed_split(pipeline)).make();
}

}  // namespace shardwright::pipeline
