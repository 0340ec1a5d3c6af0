#include "pipeline/step/memory.hpp"

namespace shardwright::pipeline {

std::vector<ByCategory> peak_memory(const Stages& stages, const Outline& outline) {
    std::vector<std::array<Growth<ByCategory>, work_kinds>> growths(outline.chunks());
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        for (Index work = 0; work < work_kinds; ++work) {
            growths[chunk][work] =
                walk_pass<ByCategory>(stages.chunk(chunk), Work(work), stages.accumulates());
        }
    }
    const std::vector<Totals> totals = stages.totals();
    std::vector<ByCategory> peaks;
    for (Index rank = 0; rank < outline.ranks(); ++rank) {
        ByCategory held = resident_memory(totals[rank], stages.accumulates()), peak = held;
        for (const auto& [chunk, passes, work, may_peak] : outline.holdings()[rank]) {
            const auto& [rise, net] = growths[chunk][Index(work)];
            ByCategory level = held;
            for (std::size_t i = 0; i < held.size(); ++i)
                level[i] += rise[i], held[i] += passes * net[i];
            if (may_peak && total(level) > total(peak)) peak = level;
        }
        const ByCategory update = update_memory(totals[rank]);
        peaks.push_back(total(update) > total(peak) ? update : peak);
    }
    return peaks;
}

Bytes rank_peak(Stages& stages, const Outline& outline, Index rank) {
    Bytes held = 0, most = 0;
    for (const auto& [chunk, passes, work, may_peak] : outline.holdings()[rank]) {
        const auto& [rise, net] = stages.growth(chunk, work);
        if (may_peak) most = std::max(most, held + rise);
        held += passes * net;
    }
    return stages.peak(rank, most);
}

Measures measure_memory(Stages& stages, const Outline& outline) {
    Measures measures{infinity, {}, 0};
    for (Index rank = 0; rank < outline.ranks(); ++rank) {
        measures.memory.add(rank_peak(stages, outline, rank), stages.setting().memory_limit(rank));
        if (rank == 0) measures.first_rank_peak = measures.memory.peak;
    }
    return measures;
}

Fullness memory_bound(Stages& stages, const Outline& outline, std::span<const Index> in_flight) {
    struct Held {
        Bytes saved = 0;
        Bytes working = infinity;  ///< of whichever chunk runs just then
    };
    std::vector<Held> held(outline.ranks());
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        Held& rank = held[outline.rank_of(chunk)];
        const auto [rise, net] = stages.growth(chunk, Work::forward);
        rank.saved += in_flight[chunk] * net;
        rank.working = std::min(rank.working, rise - net);
    }
    Fullness fullest;
    for (Index rank = 0; rank < outline.ranks(); ++rank) {
        fullest.add(stages.peak(rank, held[rank].saved + held[rank].working),
                    stages.setting().memory_limit(rank));
    }
    return fullest;
}

}  // namespace shardwright::pipeline
