#include "pipeline/chunk.hpp"

#include <utility>

namespace shardwright::pipeline {
namespace {

UnitTimes unit_times(const UnitCost& unit, PassKind kind) {
    const Seconds backward = unit.input_gradient + unit.weight_gradient;
    switch (kind) {
        case PassKind::forward:
            return {unit.forward_gather, unit.forward, 0};
        case PassKind::first_forward:
            return {unit.forward_gather + unit.first_gather, unit.forward, 0,
                    unit.forward_gather == 0};
        case PassKind::backward:
            return {unit.backward_gather, backward, unit.reduce};
        case PassKind::last_backward:
            return {unit.backward_gather, backward, unit.reduce + unit.last_reduce};
        case PassKind::input_gradient:
            return {unit.backward_gather, unit.input_gradient, 0};
        case PassKind::weight_gradient:
            return {0, unit.weight_gradient, unit.reduce};
        case PassKind::last_weight_gradient:
            return {0, unit.weight_gradient, unit.reduce + unit.last_reduce};
        case PassKind::exchange:
            break;
    }
    return {};
}

Seconds host_time(const UnitCost& unit, Work work) {
    if (work == Work::forward) return unit.host_forward;
    return work == Work::backward ? unit.host_backward : unit.host_backward / 2;
}

}  // namespace

void time_pass(const Setting& setting, const Chunk& chunk, PassKind kind,
               std::vector<UnitTimes>& times) {
    const StepCost& step = setting.step;
    const Work work = work_of(kind);
    Seconds device = 0, host = 0;
    times.clear();
    chunk.for_each_unit([&](Index unit) {
        times.push_back(unit_times(setting.units[unit], kind));
        device += times.back().compute;
        host += host_time(setting.units[unit], work);
    });
    if (times.empty()) times.push_back({});
    if (work != Work::forward) std::ranges::reverse(times);

    // The host launches ahead of the device, so over a whole pass the slower of them sets the pace.
    const Seconds stall = std::max(host - device, 0.0) + step.host_serial * std::min(host, device);
    const bool sends = work != Work::weight_gradient;
    const Seconds added = (stall + (sends ? step.handoff : 0)) / double(times.size());
    Seconds link_taken = sends ? step.link_taken : 0;

    for (UnitTimes& unit : times) {
        const Seconds traffic = unit.gather + unit.reduce;
        unit.compute += added + step.overlap_cost * std::min(traffic, unit.compute);
        if (traffic > 0)
            (unit.reduce > 0 ? unit.reduce : unit.gather) += std::exchange(link_taken, 0);
        unit = {in_ticks(unit.gather), in_ticks(unit.compute), in_ticks(unit.reduce),
                unit.gathers_early};
    }
}

ChunkTotals add_up(const Setting& setting, const Chunk& chunk) {
    ChunkTotals totals;
    chunk.for_each_unit([&](Index index) {
        const UnitCost& unit = setting.units[index];
        totals.backward += unit.input_gradient + unit.weight_gradient;
        totals.late_reduce += in_ticks(unit.late_reduce);
        totals.optimizer += in_ticks(unit.optimizer);
        totals.late_gather += in_ticks(unit.late_gather);
        totals.weights += unit.weights;
        totals.gradients += unit.gradients;
        totals.optimizer_state += unit.optimizer_state;
        if (index >= first_block_unit) {
            totals.block_buffers = std::max(totals.block_buffers, unit.buffers);
        } else {
            totals.own_buffers += unit.buffers;
        }
        totals.activations += unit.activations;
        totals.logits += unit.logits;
        totals.deferred += unit.deferred;

        // While a unit runs, what the later ones saved is not there.
        const Bytes earlier_units = totals.working - unit.activations - unit.logits;
        totals.head_works_hardest = index == head_unit && unit.working >= earlier_units;
        totals.working = std::max(earlier_units, unit.working);
    });
    return totals;
}

}  // namespace shardwright::pipeline
