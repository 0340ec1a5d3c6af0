#pragma once

#include <algorithm>
#include <span>

#include "pipeline/chunk.hpp"

namespace shardwright::pipeline {

enum class Activity { gather, compute, reduce };

/// The latest task on a rank's compute stream and on its data-parallel link.
template <class Task>
struct Streams {
    Task compute;
    Task link;
};

/// Lays out one pass, unit by unit where traffic overlaps it, and as one task where none does.
///
/// Weights are gathered early or one unit ahead, and each unit's gradients are reduced as one
/// bucket. `add(activity, position, duration, after, also_after)` makes a task and returns it.
template <class Task, class Add>
Streams<Task> lay_out_pass(std::span<const UnitTimes> units, Streams<Task> streams, Add add) {
    auto& [compute, link] = streams;
    const auto has_traffic = [](const UnitTimes& unit) { return unit.gather + unit.reduce > 0; };
    if (std::ranges::none_of(units, has_traffic)) {
        Seconds total = 0;
        for (const UnitTimes& unit : units) total += unit.compute;
        compute = add(Activity::compute, none, total, compute, compute);
        return streams;
    }

    const auto gather = [&](Index i) {
        if (i >= std::ssize(units) || units[i].gather == 0) return compute;
        const Task after = units[i].gathers_early ? link : compute;
        return link = add(Activity::gather, i, units[i].gather, link, after);
    };
    Task weights = gather(0), next_weights = gather(1);
    for (Index i = 0; i < std::ssize(units); ++i) {
        compute = add(Activity::compute, i, units[i].compute, compute, weights);
        weights = next_weights;
        next_weights = gather(i + 2);
        if (units[i].reduce > 0) link = add(Activity::reduce, i, units[i].reduce, link, compute);
    }
    return streams;
}

/// A finish time, as delays after a pass may start and after its link comes free.
/// The later of the two counts; minus infinity means no dependence.
struct Delay {
    Seconds after_start;
    Seconds after_link;
};

inline constexpr Streams<Delay> empty_pass{{0, -infinity}, {-infinity, 0}};

/// The exact effect of a pass on both streams, whenever it runs.
inline Streams<Delay> summarise_pass(std::span<const UnitTimes> units) {
    return lay_out_pass(units, empty_pass, [](Activity, Index, Seconds duration, Delay a, Delay b) {
        return Delay{std::max(a.after_start, b.after_start) + duration,
                     std::max(a.after_link, b.after_link) + duration};
    });
}

}  // namespace shardwright::pipeline
