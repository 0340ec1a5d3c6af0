#include "pipeline/memory.hpp"

#include <numeric>

namespace shardwright::pipeline {

ByCategory resident_memory(const RankTotals& rank) {
    return {rank.weights, rank.gradients, rank.optimizer_state, 0, 0, rank.buffers};
}

PassMemory pass_memory(const ChunkTotals& chunk, Work work) {
    PassMemory pass;
    if (work == Work::weight_gradient) {
        pass.returns[activations] = chunk.deferred;
        return pass;
    }
    pass.takes[chunk.head_works_hardest ? logits : activations] = chunk.working;
    pass.returns = pass.takes;
    ByCategory& saved = work == Work::forward ? pass.takes : pass.returns;
    saved[activations] += chunk.activations;
    saved[logits] += chunk.logits;
    if (work == Work::input_gradient) {
        // What the weight gradient needs takes the place of what was saved, or adds to it.
        const Bytes added = std::max(chunk.deferred - pass.returns[activations], 0.0);
        pass.takes[activations] += added;
        pass.returns[activations] += added - chunk.deferred;
    }
    return pass;
}

Bytes total(const ByCategory& sizes) { return std::accumulate(sizes.begin(), sizes.end(), 0.0); }

std::vector<ByCategory> peak_memory(const Stages& stages, const Schedule& schedule) {
    std::vector<ByCategory> peaks;
    for (Index rank = 0; rank < schedule.ranks(); ++rank) {
        ByCategory held = resident_memory(stages.rank(rank)), peak = held;
        for (const Op& op : schedule.ops[rank]) {
            const PassMemory pass = pass_memory(stages.totals(op.chunk), op.work);
            for (std::size_t i = 0; i < held.size(); ++i) held[i] += pass.takes[i];
            if (total(held) > total(peak)) peak = held;
            for (std::size_t i = 0; i < held.size(); ++i) held[i] -= pass.returns[i];
        }
        peaks.push_back(peak);
    }
    return peaks;
}

std::vector<Index> most_in_flight(const Schedule& schedule) {
    const auto change = [](const Op& op) {
        return op.work == Work::forward ? 1 : op.work == Work::weight_gradient ? 0 : -1;
    };
    std::vector<Index> in_flight(schedule.chunks());
    for (const auto& ops : schedule.ops) {
        Index held = 0, most = 0;
        std::size_t until = 0;
        for (std::size_t i = 0; i < ops.size(); ++i) {
            held += change(ops[i]);
            if (held > most) most = held, until = i + 1;
        }
        for (std::size_t i = 0; i < until; ++i) in_flight[ops[i].chunk] += change(ops[i]);
    }
    return in_flight;
}

Bytes memory_bound(const Stages& stages, const Schedule& schedule,
                   std::span<const Index> in_flight) {
    struct Held {
        Bytes saved = 0;
        Bytes working = infinity;  ///< of whichever chunk runs just then
    };
    std::vector<Held> held(schedule.ranks());
    for (Index chunk = 0; chunk < schedule.chunks(); ++chunk) {
        Held& rank = held[schedule.rank_of_chunk[chunk]];
        rank.saved += in_flight[chunk] * stages.totals(chunk).saved();
        rank.working = std::min(rank.working, stages.totals(chunk).working);
    }
    Bytes fullest = 0;
    for (Index rank = 0; rank < schedule.ranks(); ++rank) {
        const Bytes bytes = stages.rank(rank).resident() + held[rank].saved + held[rank].working;
        fullest = std::max(fullest, bytes);
    }
    return fullest;
}

}  // namespace shardwright::pipeline
