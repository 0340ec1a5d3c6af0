#include "pipeline/step/bounds.hpp"

namespace shardwright::pipeline {

Seconds time_bound(Stages& stages, const Outline& outline, bool blocking_sends) {
    const bool drains = outline.drains();
    if (!drains && outline.trains()) {
        return any_order_time_bound(stages, outline, blocking_sends);
    }
    struct Lengths {
        const PricedChunk* of = nullptr;
        Seconds first = 0, last = 0;
        Seconds busy = 0;  ///< for all micro-batches
    };
    const auto lengths_of = [&](PricedChunk* priced) {
        const auto length = [&](PassKind kind) { return priced->pass(kind).compute.after_start; };
        const Index others = outline.micro_batches() - 1;
        Lengths own{priced, length(PassKind::first_forward)};
        own.busy = own.first + others * length(PassKind::forward);
        if (!drains) return own;
        own.last = length(PassKind::last_backward);
        own.busy += own.last + others * length(PassKind::backward);
        return own;
    };

    std::vector<Seconds> ends(outline.ranks(), -1);
    Seconds fill = 0, drain = 0, send_back = 0;
    Index reached = 0;
    Lengths own;
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        if (stages.class_of(chunk) != own.of) own = lengths_of(stages.class_of(chunk));
        Seconds& end = ends[outline.rank_of(chunk)];
        if (end < 0) {
            // The rank's first chunk. A blocking send is counted with the passes.
            end = fill + (drains ? drain + (blocking_sends ? 0 : send_back) : 0);
            ++reached;
        }
        // A send that does not block counts only on the way to a rank's first chunk.
        const bool is_counted = blocking_sends || reached < outline.ranks();
        const Seconds send_on = is_counted ? stages.send(chunk, Work::forward) : 0;
        end += own.busy;
        if (blocking_sends) end += outline.micro_batches() * (send_on + drains * send_back);

        fill += own.first + send_on;
        drain += send_back + own.last;
        if (drains && chunk == 0) {
            const Seconds linked = stages.pass(0, PassKind::last_backward).link.after_start;
            const Seconds tail =
                std::max(linked - own.last, 0.0) + stages.rank(outline.rank_of(0)).late_reduce;
            drain += tail, end += tail;
        }
        send_back = send_on;
    }
    return rounding_margin * (std::ranges::max(ends) + stages.closing());
}

Seconds any_order_time_bound(Stages& stages, const Outline& outline, bool blocking_sends) {
    using enum PassKind;
    std::vector<Seconds> ends(outline.ranks(), -1), tails(outline.ranks(), infinity);
    Seconds fill = 0;
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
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
        const Index rank = outline.rank_of(chunk), others = outline.micro_batches() - 1;

        if (ends[rank] < 0) ends[rank] = fill + stages.rank(rank).late_reduce;
        ends[rank] += length(first_forward) + shorter(last_backward, last_weight_gradient) +
                      others * (length(forward) + shorter(backward, weight_gradient));
        if (blocking_sends) ends[rank] += outline.micro_batches() * (send_on + send_back);
        // The rank ends on some chunk's last weight gradient, which must then be reduced.
        tails[rank] = std::min({tails[rank], tail(last_weight_gradient),
                                std::max(tail(last_backward) - blocking_sends * send_back, 0.0)});
        fill += length(first_forward) + send_on;
    }
    for (Index rank = 0; rank < outline.ranks(); ++rank) ends[rank] += tails[rank];
    return rounding_margin * (std::ranges::max(ends) + stages.closing());
}

Seconds crowded_time_bound(Stages& stages, const Outline& outline) {
    struct Rank {
        double byte_seconds = 0, forward_per_byte = 0;
        Bytes working = infinity;
        Seconds busy = 0, first_gradient = infinity;
    };
    std::vector<Rank> ranks(outline.ranks());
    Seconds way_back = 0, way_there = 0;
    for (Index chunk = outline.chunks(); chunk-- > 0;) {
        const auto least = [&](PassKind a, PassKind b) {
            return std::min(stages.pass(chunk, a).compute.after_start,
                            stages.pass(chunk, b).compute.after_start);
        };
        const Seconds forward = least(PassKind::forward, PassKind::first_forward);
        const Seconds whole = least(PassKind::backward, PassKind::last_backward);
        const Seconds input = stages.pass(chunk, PassKind::input_gradient).compute.after_start;
        const Seconds weight = least(PassKind::weight_gradient, PassKind::last_weight_gradient);
        const Seconds send = stages.send(chunk, Work::forward);
        const auto [rise, saved] = stages.growth(chunk, Work::forward);

        Rank& rank = ranks[outline.rank_of(chunk)];
        rank.first_gradient = std::min(rank.first_gradient, way_back + send);
        way_there += forward + send;
        way_back += std::min(whole, input) + send;
        rank.byte_seconds += saved * (way_there + way_back);
        rank.forward_per_byte = std::max(rank.forward_per_byte, forward / std::max(saved, 1e-100));
        rank.working = std::min(rank.working, rise - saved);
        rank.busy += forward + std::min(whole, input + weight);
    }
    Seconds slowest = 0;
    for (Index index = 0; index < outline.ranks(); ++index) {
        const Rank& rank = ranks[index];
        const Bytes room = std::max(
            stages.setting().memory_limit(index) - stages.resident(index) - rank.working, 1.0);
        const Seconds idle = way_there + rank.first_gradient - room * rank.forward_per_byte;
        slowest = std::max({slowest, outline.micro_batches() * rank.byte_seconds / room,
                            outline.micro_batches() * rank.busy + idle});
    }
    return rounding_margin * (slowest + stages.closing());
}

}  // namespace shardwright::pipeline
