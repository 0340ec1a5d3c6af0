#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "pipeline/cost/chunk.hpp"

namespace shardwright::pipeline {

enum class Activity { gather, unpack, compute, pack, reduce, fetch, flush };

/// The latest task on a rank's compute stream and on its data-parallel link.
template <class Task>
struct Streams {
    Task compute;
    Task link;
};

/// Lays out one pass, unit by unit where traffic overlaps it, and as one task where none does.
///
/// The order of issue is FSDP2's, as in sharding/pricer.cpp. The host link is idle before the pass
/// and after it, so it needs no place in `Streams`.
/// `add(activity, position, duration, after, also_after)` makes a task and returns it.
template <class Task, class Add>
Streams<Task> lay_out_pass(std::span<const UnitTimes> units, Work work, Streams<Task> streams,
                           Add add) {
    auto [compute, link] = streams;
    if (std::ranges::none_of(units, &UnitTimes::has_traffic)) {
        Seconds total = 0;
        for (const UnitTimes& unit : units) total += unit.unpack + unit.compute + unit.pack;
        compute = add(Activity::compute, none, total, compute, compute);
        return {compute, link};
    }

    Task host = compute;
    bool copies = false;
    const auto copy = [&](Activity activity, Index i, Seconds duration, Task after) {
        copies = true;
        return host = add(activity, i, duration, host, after);
    };
    const auto gather = [&](Index i, Task gate) {
        if (i >= std::ssize(units)) return gate;
        if (units[i].fetch > 0) gate = copy(Activity::fetch, i, units[i].fetch, gate);
        if (units[i].gather == 0) return gate;
        const Task after = units[i].gathers_early && units[i].fetch == 0 ? link : gate;
        return link = add(Activity::gather, i, units[i].gather, link, after);
    };
    Task weights = gather(0, compute), unpacked = compute, reduced = compute;
    for (Index i = 0; i < std::ssize(units); ++i) {
        const UnitTimes& unit = units[i];
        if (unit.unpack > 0) compute = add(Activity::unpack, i, unit.unpack, compute, weights);
        // In forward the host runs ahead, so a gather waits only for the buffer that it reuses.
        const Task gate = work == Work::forward ? std::exchange(unpacked, compute) : compute;
        const Task own_weights = std::exchange(weights, gather(i + 1, gate));
        compute = add(Activity::compute, i, unit.compute, compute, own_weights);

        const bool waits = i > 0 && units[i - 1].awaited_reduce > 0;
        if (waits || unit.pack > 0) {
            compute = add(Activity::pack, i, unit.pack, compute, waits ? reduced : compute);
        }
        if (unit.awaited_reduce > 0) {
            link = reduced = add(Activity::reduce, i, unit.awaited_reduce, link, compute);
        }
        if (unit.reduce > 0) link = add(Activity::reduce, i, unit.reduce, link, compute);
        if (unit.flush > 0) {
            const bool reduces = unit.awaited_reduce + unit.reduce > 0;
            copy(Activity::flush, i, unit.flush, reduces ? link : compute);
        }
    }
    if (copies) compute = add(Activity::pack, none, 0, compute, host);
    return {compute, link};
}

/// A finish time, as delays after a pass may start and after its link comes free.
/// The later of the two counts; minus infinity means no dependence.
struct Delay {
    Seconds after_start;
    Seconds after_link;
};

/// Two numbers: the vector width that every x86-64 and Arm processor has.
using Pair = double __attribute__((vector_size(16)));

inline constexpr Streams<Delay> empty_pass{{0, -infinity}, {-infinity, 0}};

/// The exact effect of a pass on both streams, whenever it runs.
inline Streams<Delay> summarise_pass(std::span<const UnitTimes> units, Work work) {
    // Both delays of a time take each step together, in one register.
    const auto add = [](Activity, Index, Seconds duration, Pair a, Pair b) {
        return (a > b ? a : b) + duration;
    };
    const auto pair = [](Delay delay) { return Pair{delay.after_start, delay.after_link}; };
    const Streams<Pair> start{pair(empty_pass.compute), pair(empty_pass.link)};
    const auto [compute, link] = lay_out_pass(units, work, start, add);
    return {{compute[0], compute[1]}, {link[0], link[1]}};
}

}  // namespace shardwright::pipeline
