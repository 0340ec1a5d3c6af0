#include "pipeline/bounds.hpp"

namespace shardwright::pipeline {
namespace {

/// Covers the rounding of each duration to ticks.
constexpr double rounding_margin = 1 - 1e-5;

}  // namespace

ModelTotals::ModelTotals(const Setting& setting, std::span<const Index> copies_of_unit)
    : handoff_(setting.step.handoff),
      overhead_(setting.step.overhead),
      limit_(setting.step.memory_limit) {
    Seconds host_forward = 0, host_backward = 0;
    for (Index index = 0; index < setting.unit_count; ++index) {
        const UnitCost& unit = setting.units[index];
        const double copies = copies_of_unit[index];
        forward_ += copies * unit.forward;
        backward_ += copies * (unit.input_gradient + unit.weight_gradient);
        host_forward += copies * unit.host_forward;
        host_backward += copies * unit.host_backward;
        traffic_ += copies * (unit.forward_gather + unit.backward_gather + unit.reduce);
        once_ += copies * (unit.first_gather + unit.last_reduce);
        late_ += copies * (unit.late_reduce + unit.optimizer + unit.late_gather);
        held_ += copies * (unit.weights + unit.gradients + unit.optimizer_state + unit.activations);
    }
    // max + serial × min is convex in (host, device), so summing first can only lower it.
    const double serial = std::min(setting.step.host_serial, 1.0);
    const auto paced = [&](Seconds host, Seconds device) {
        return std::max(host, device) + serial * std::min(host, device);
    };
    forward_ = paced(host_forward, forward_);
    backward_ = paced(host_backward, backward_);
}

Seconds ModelTotals::time_bound(Shape shape, bool forward_only) const {
    const Seconds handoffs = handoff_ * shape.chunks();
    const Seconds compute = forward_ + handoffs + (forward_only ? 0 : backward_ + handoffs);
    const Seconds link = forward_only ? 0 : shape.micro_batches * traffic_ + once_;
    const Seconds busy = std::max(shape.micro_batches * compute, link);
    return rounding_margin * ((busy + late_) / shape.ranks + overhead_);
}

Bytes ModelTotals::memory_bound(Shape shape) const { return rounding_margin * held_ / shape.ranks; }

Seconds time_bound(Stages& stages, const Schedule& schedule, bool blocking_sends) {
    const Work last_work = schedule.ops.front().back().work;
    const bool drains = std::ranges::all_of(
        schedule.ops, [](const auto& ops) { return ops.back().work == Work::backward; });
    if (!drains && last_work != Work::forward) {
        return any_order_time_bound(stages, schedule, blocking_sends);
    }
    const auto length = [&](Index chunk, PassKind kind) {
        return stages.pass(chunk, kind).compute.after_start;
    };

    std::vector<Seconds> ends(schedule.ranks(), -1);
    Seconds fill = 0, drain = 0;
    for (Index chunk = 0; chunk < schedule.chunks(); ++chunk) {
        const Seconds send_on = stages.send(chunk, Work::forward);
        const Seconds send_back = stages.send(chunk, Work::backward);
        const Seconds first = length(chunk, PassKind::first_forward);
        const Index others = schedule.micro_batches - 1;
        Seconds busy = first + others * length(chunk, PassKind::forward);
        Seconds sends = send_on;
        if (drains) {
            busy +=
                length(chunk, PassKind::last_backward) + others * length(chunk, PassKind::backward);
            sends += send_back;
        }

        Seconds& end = ends[schedule.rank_of_chunk[chunk]];
        if (end < 0) {
            // The rank's first chunk. A blocking send is counted with the passes.
            end = fill + (drains ? drain + (blocking_sends ? 0 : send_back) : 0);
        }
        end += busy + (blocking_sends ? schedule.micro_batches * sends : 0);

        fill += first + send_on;
        if (drains) {
            const auto& last = stages.pass(chunk, PassKind::last_backward);
            const Seconds computed = last.compute.after_start;
            drain += send_back + computed;
            if (chunk == 0) {
                const Seconds reduced = std::max(last.link.after_start - computed, 0.0);
                const Seconds tail = reduced + stages.rank(schedule.rank_of_chunk[0]).late_reduce;
                drain += tail, end += tail;
            }
        }
    }
    return rounding_margin * (std::ranges::max(ends) + stages.closing());
}

Seconds any_order_time_bound(Stages& stages, const Schedule& schedule, bool blocking_sends) {
    using enum PassKind;
    std::vector<Seconds> ends(schedule.ranks(), -1), tails(schedule.ranks(), infinity);
    Seconds fill = 0;
    for (Index chunk = 0; chunk < schedule.chunks(); ++chunk) {
        const auto length = [&](PassKind kind) {
            return stages.pass(chunk, kind).compute.after_start;
        };
        const auto tail = [&](PassKind kind) {
            return std::max(stages.pass(chunk, kind).link.after_start - length(kind), 0.0);
        };
        const auto shorter = [&](PassKind whole, PassKind weights) {
            return std::min(length(whole), length(input_gradient) + length(weights));
        };
        const Seconds send_on = stages.send(chunk, Work::forward);
        const Seconds send_back = stages.send(chunk, Work::backward);
        const Index rank = schedule.rank_of_chunk[chunk], others = schedule.micro_batches - 1;

        if (ends[rank] < 0) ends[rank] = fill + stages.rank(rank).late_reduce;
        ends[rank] += length(first_forward) + shorter(last_backward, last_weight_gradient) +
                      others * (length(forward) + shorter(backward, weight_gradient));
        if (blocking_sends) ends[rank] += schedule.micro_batches * (send_on + send_back);
        // The rank ends on some chunk's last weight gradient, which must then be reduced.
        tails[rank] = std::min({tails[rank], tail(last_weight_gradient),
                                std::max(tail(last_backward) - blocking_sends * send_back, 0.0)});
        fill += length(first_forward) + send_on;
    }
    for (Index rank = 0; rank < schedule.ranks(); ++rank) ends[rank] += tails[rank];
    return rounding_margin * (std::ranges::max(ends) + stages.closing());
}

Seconds crowded_time_bound(Stages& stages, const Schedule& schedule) {
    struct Rank {
        double byte_seconds = 0, forward_per_byte = 0;
        Bytes working = infinity;
        Seconds busy = 0, first_gradient = infinity;
    };
    std::vector<Rank> ranks(schedule.ranks());
    Seconds way_back = 0, way_there = 0;
    for (Index chunk = schedule.chunks(); chunk-- > 0;) {
        const auto least = [&](PassKind a, PassKind b) {
            return std::min(stages.pass(chunk, a).compute.after_start,
                            stages.pass(chunk, b).compute.after_start);
        };
        const Seconds forward = least(PassKind::forward, PassKind::first_forward);
        const Seconds whole = least(PassKind::backward, PassKind::last_backward);
        const Seconds input = stages.pass(chunk, PassKind::input_gradient).compute.after_start;
        const Seconds weight = least(PassKind::weight_gradient, PassKind::last_weight_gradient);
        const Seconds send = stages.send(chunk, Work::forward);
        const ChunkTotals& totals = stages.totals(chunk);

        Rank& rank = ranks[schedule.rank_of_chunk[chunk]];
        rank.first_gradient = std::min(rank.first_gradient, way_back + send);
        way_there += forward + send;
        way_back += std::min(whole, input) + send;
        rank.byte_seconds += totals.saved() * (way_there + way_back);
        rank.forward_per_byte =
            std::max(rank.forward_per_byte, forward / std::max(totals.saved(), 1e-100));
        rank.working = std::min(rank.working, totals.working);
        rank.busy += forward + std::min(whole, input + weight);
    }
    Seconds slowest = 0;
    for (Index index = 0; index < schedule.ranks(); ++index) {
        const Rank& rank = ranks[index];
        const Bytes room = std::max(
            stages.setting().step.memory_limit - stages.rank(index).resident() - rank.working, 1.0);
        const Seconds idle = way_there + rank.first_gradient - room * rank.forward_per_byte;
        slowest = std::max({slowest, schedule.micro_batches * rank.byte_seconds / room,
                            schedule.micro_batches * rank.busy + idle});
    }
    return rounding_margin * (slowest + stages.closing());
}

}  // namespace shardwright::pipeline
