#include "pipeline/cost/chunk.hpp"

namespace shardwright::pipeline {
namespace {

struct Pace {
    Seconds device, host;
};

Pace pace_of(const ComputeCost& unit, Work work) {
    if (work == Work::forward) return {unit.forward, unit.host_forward};
    if (work == Work::input_gradient) return {unit.input_gradient, unit.host_backward / 2};
    if (work == Work::weight_gradient) return {unit.weight_gradient, unit.host_backward / 2};
    return {unit.input_gradient + unit.weight_gradient, unit.host_backward};
}

/// The traffic of this pass that the step's other passes do not have.
Seconds once_a_step(const StateCost& unit, PassKind kind) {
    if (kind == PassKind::first_forward) return unit.first_gather;
    const bool last = kind == PassKind::last_backward || kind == PassKind::last_weight_gradient;
    return last * unit.last_reduce;
}

/// All but `compute`.
[[gnu::always_inline]] inline UnitTimes state_times(const StateCost& unit, Seconds offload,
                                                    PassKind kind, bool keeps_copy) {
    const Work work = work_of(kind);
    UnitTimes times;
    if (work == Work::forward) {
        const bool first = kind == PassKind::first_forward;
        times.gather = unit.forward_gather + once_a_step(unit, kind);
        times.unpack = unit.forward_unpack + first * unit.first_unpack;
        times.gathers_early = unit.forward_gather == 0 && unit.gather_buffer == 0;
        times.fetch = unit.fetch;
        times.flush = offload;
        return times;
    }
    if (work != Work::weight_gradient) times.fetch = offload + !keeps_copy * unit.fetch;
    if (work != Work::weight_gradient && !keeps_copy) {
        times.gather = unit.backward_gather;
        times.unpack = unit.backward_unpack;
    }
    if (work != Work::input_gradient) {
        times.pack = unit.pack;
        times.flush = unit.flush;
        (unit.reduce_buffer > 0 ? times.awaited_reduce : times.reduce) = unit.reduce;
        times.reduce += once_a_step(unit, kind);
    }
    return times;
}

}  // namespace

void time_pass(const Chunk& chunk, PassKind kind, std::vector<UnitTimes>& times) {
    const StateCost* state = chunk.costs.state;
    const ComputeStep* step = chunk.costs.compute_step;
    const Work work = work_of(kind);
    const Index size = chunk.size();
    const bool sends = work != Work::weight_gradient, is_forward = work == Work::forward;
    const Seconds handoff = sends * step->handoff / std::max(size, 1);
    const Index sent = is_forward ? chunk.last_unit() : chunk.unit_before;
    const Seconds link_taken = sends * chunk.costs.compute[sent].link_taken;

    // The host launches ahead of the device, so over a whole pass the slower of them sets the pace.
    Seconds host_lead = 0;
    bool has_traffic = false;
    Seconds if_quiet[2] = {};  // without traffic, as the device or the host leads
    const auto paced = [&](Pace pace, bool host_leads) {
        return host_leads ? pace.host + step->host_serial * pace.device
                          : pace.device + step->host_serial * pace.host;
    };
    chunk.for_each_run([&](Index at, Index count) {
        const ComputeCost& compute = chunk.compute(at);
        const Pace pace = pace_of(compute, work);
        host_lead += count * (pace.host - pace.device);
        if (has_traffic) return;
        const UnitTimes unit =
            state_times(state[chunk[at]], compute.offload, kind, chunk.keeps_copy(at));
        if ((has_traffic = unit.has_traffic())) return;
        const Seconds copying = in_ticks(unit.unpack) + in_ticks(unit.pack);
        for (bool host_leads : {false, true})
            if_quiet[host_leads] += count * (in_ticks(paced(pace, host_leads) + handoff) + copying);
    });
    if (!has_traffic) {
        times.assign(1, {.compute = size ? if_quiet[host_lead > 0] : in_ticks(handoff)});
        return;
    }

    const auto time_unit = [&](Index at) {
        const Index index = chunk[at];
        const ComputeCost& compute = chunk.compute(at);
        UnitTimes unit = state_times(state[index], compute.offload, kind, chunk.keeps_copy(at));
        const Pace pace = pace_of(compute, work);
        // Offloaded activations were measured to cost compute nothing.
        const Seconds copies = unit.fetch + unit.flush - sends * compute.offload;
        const Seconds traffic = unit.gather + unit.awaited_reduce + unit.reduce + copies;
        unit.compute = paced(pace, host_lead > 0);
        const Seconds beside = std::min(traffic, pace.device);
        const Seconds once = once_a_step(state[index], kind);
        const Seconds for_once = once > 0 ? beside - std::min(traffic - once, pace.device) : 0;
        const double shared = std::min(chunk.costs.state_step->shared_slowdown, 1.0);
        unit.compute += handoff + step->overlap_cost * (beside - shared * for_once);
        return unit;
    };
    const auto rounded = [](UnitTimes unit) {
        const auto round = [](auto&... each) { ((each = in_ticks(each)), ...); };
        round(unit.gather, unit.unpack, unit.compute, unit.pack, unit.awaited_reduce, unit.reduce,
              unit.fetch, unit.flush);
        return unit;
    };
    times.resize(size);
    Index first_message = size;
    UnitTimes delayed;
    chunk.for_each_run([&](Index at, Index count) {
        const UnitTimes unit = time_unit(at);
        const Index place = is_forward ? at : size - at - count;
        std::fill_n(times.begin() + place, count, rounded(unit));
        if (place < first_message && unit.reduce + unit.awaited_reduce + unit.gather > 0)
            first_message = place, delayed = unit;
    });
    if (first_message == size) return;
    // The send delays the pass's first message.
    if (delayed.reduce > 0) {
        delayed.reduce += link_taken;
    } else {
        (delayed.awaited_reduce > 0 ? delayed.awaited_reduce : delayed.gather) += link_taken;
    }
    times[first_message] = rounded(delayed);
}

PassKind plainest_alike(const Chunk& chunk, PassKind kind) {
    using enum PassKind;
    if (kind != first_forward && kind != last_backward && kind != last_weight_gradient) return kind;
    Seconds once = 0;
    chunk.for_each_run([&](Index at, Index) {
        const StateCost& unit = chunk.costs.state[chunk[at]];
        once += once_a_step(unit, kind) + (kind == first_forward) * unit.first_unpack;
    });
    if (once > 0) return kind;
    return kind == first_forward ? forward : kind == last_backward ? backward : weight_gradient;
}

Totals add_up(const Chunk& chunk) {
    Totals totals;
    chunk.for_each_run([&](Index at, double n) {
        const StateCost& unit = chunk.costs.state[chunk[at]];
        const bool is_block = chunk[at] >= first_block_unit;
        totals += {.late_reduce = n * in_ticks(unit.late_reduce),
                   .optimizer = n * (in_ticks(unit.optimizer) + in_ticks(unit.late_copy)),
                   .late_gather = n * in_ticks(unit.late_gather),
                   .late_copy = n * in_ticks(unit.late_copy),
                   .weights = n * unit.weights,
                   .gradients = n * unit.gradients,
                   .optimizer_state = n * unit.optimizer_state,
                   .inputs = n * chunk.costs.compute[chunk[at]].inputs,
                   .update = n * unit.update,
                   .block_buffers = is_block * unit.buffers,
                   .own_buffers = !is_block * unit.buffers,
                   .kept_copies = n * chunk.keeps_copy(at) * unit.copy,
                   .new_gradients = n * std::max(unit.reduced - unit.merged, 0.0)};
    });
    return totals;
}

}  // namespace shardwright::pipeline
