#include "pipeline/split/witness.hpp"

#include <cstddef>
#include <ranges>

#include "pipeline/step/critical_path.hpp"

namespace shardwright::pipeline {

/// Takes a witness's terms chunk by chunk.
class Witness::Builder {
  public:
    using Figures = PricedChunk::Figures;

    Builder(Index chunks, Index rank) {
        made_.rank = rank;
        made_.parts_.reserve(chunks);
        made_.terms_.reserve(rank == none ? 4 * chunks : 16);
    }

    void next_chunk() {
        const auto at = Index(made_.terms_.size());
        made_.parts_.push_back({at, at});
    }

    /// `delay` counts through `Streams<Delay>`.
    void add_delay(PassKind kind, Index delay, Index count) {
        static_assert(sizeof(Streams<Delay>) == 4 * sizeof(Seconds));
        const auto offset = Index(kind) * sizeof(Streams<Delay>) + delay * sizeof(Seconds);
        add(offsetof(Figures, passes) + offset, count, PricedChunk::need(kind));
    }

    void add_growth(Work work, std::size_t field, Index count) {
        const auto offset = Index(work) * sizeof(Growth<Bytes>) + field;
        add(offsetof(Figures, growths) + offset, count, PricedChunk::need(work));
    }

    void add_standing(std::size_t field) { add(offsetof(Figures, standing) + field, 1, 0); }
    void add_receives(Index count) { made_.parts_.back().receives += count; }

    void add_tally(const Tally& tally, Index chunk) {
        const Index* const counts = &tally.counts[chunk * Tally::slots];
        for (Index kind = 0; kind < pass_kinds; ++kind) {
            const Index* const own = counts + 4 * kind;
            if ((own[0] | own[1] | own[2] | own[3]) == 0) continue;
            for (Index delay = 0; delay < 4; ++delay) add_delay(PassKind(kind), delay, own[delay]);
        }
        add_receives(counts[Tally::slots - 1]);
    }

    Witness finish() { return std::move(made_); }

  private:
    void add(std::size_t offset, Index count, PricedChunk::Needs needs) {
        if (count == 0) return;
        made_.terms_.push_back({Index(offset), count});
        ++made_.parts_.back().end;
        made_.parts_.back().needs |= needs;
    }

    Witness made_;
};

double Witness::value(const Stages& stages) const {
    double sum = 0;
    for (Index chunk = 0; chunk < std::ssize(parts_); ++chunk) {
        if (involves(chunk)) sum += part(stages, chunk, stages.class_of(chunk));
    }
    return sum;
}

Witness Witness::critical_path(Stages& stages, const Outline& outline, bool blocking_sends) {
    const auto [tally, last] = trace_critical_path(stages, outline, blocking_sends);
    const Index slowest = std::ranges::max(std::views::iota(0, stages.ranks()), {},
                                           [&](Index rank) { return stages.rank(rank).closing; });
    Builder path(outline.chunks(), none);
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        path.next_chunk();
        path.add_tally(tally, chunk);
        if (outline.rank_of(chunk) == last) path.add_standing(offsetof(Standing, late_reduce));
        if (outline.rank_of(chunk) == slowest) path.add_standing(offsetof(Standing, closing));
    }
    return path.finish();
}

std::vector<Witness> Witness::busy_ranks(const Outline& outline, bool blocking_sends) {
    const Index chunks = outline.chunks();
    const bool drains = outline.drains();
    const Program& program = outline.program();
    // A rank's passes count for its own chunks, but a send counts for the later of its two.
    Tally passes(chunks);
    std::vector<Index> sends_on(chunks), sends_back(chunks);
    const auto count = [&](Index first, Index end, Index times) {
        for (const Instruction& pass :
             std::span(program.instructions).subspan(first, end - first)) {
            passes.counts[Tally::slot(pass)] += times;
            if (!blocking_sends || pass.outbox == none) continue;
            (pass.kind <= PassKind::first_forward ? sends_on : sends_back)[pass.chunk] += times;
        }
    };
    count(0, Index(program.instructions.size()), 1);
    for (const Loop& loop : program.loops) count(loop.first, loop.end, outline.laps() - 1);
    // With split backwards, the last gradient need not come back through whole ones.
    const bool whole = drains && !program.uses(PassKind::input_gradient);

    std::vector<Witness> witnesses;
    for (Index rank = 0; rank < outline.ranks(); ++rank) {
        Builder path(chunks, none);
        const Index ends = whole ? outline.rank_of(0) : rank;
        bool is_on_the_way = true;
        for (Index chunk = 0; chunk < chunks; ++chunk) {
            const bool is_own = outline.rank_of(chunk) == rank;
            path.next_chunk();
            if (is_on_the_way && chunk > 0)
                path.add_receives(1 + (whole && !(blocking_sends && is_own)));
            if (is_on_the_way &= !is_own) {
                path.add_delay(PassKind::first_forward, 0, 1);
                path.add_delay(PassKind::last_backward, 0, whole);
            }
            if (chunk > 0 && outline.rank_of(chunk - 1) == rank)
                path.add_receives(sends_on[chunk - 1]);
            if (is_own) {
                path.add_tally(passes, chunk);
                path.add_receives(sends_back[chunk]);
                path.add_standing(offsetof(Standing, closing));
            }
            if (outline.rank_of(chunk) == ends) path.add_standing(offsetof(Standing, late_reduce));
        }
        witnesses.push_back(path.finish());
    }
    return witnesses;
}

Witness Witness::fullest_moment(Stages& stages, const Outline& outline, Index rank) {
    const Holdings& ops = outline.holdings()[rank];
    Bytes held = 0, most = -infinity;
    auto fullest = ops.begin();
    for (auto op = ops.begin(); op != ops.end(); ++op) {
        const auto& growth = stages.growth(op->chunk, op->work);
        if (op->may_peak && held + growth.rise > most) most = held + growth.rise, fullest = op;
        held += op->passes * growth.net;
    }
    const bool in_passes = stages.peak(rank, most) == stages.resident(rank) + most;
    std::vector<Index> counts(outline.chunks() * work_kinds);
    for (auto op = ops.begin(); in_passes && op != fullest; ++op)
        counts[op->chunk * work_kinds + Index(op->work)] += op->passes;

    Builder moment(outline.chunks(), rank);
    bool has_buffers = false;
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        moment.next_chunk();
        if (outline.rank_of(chunk) != rank) continue;
        moment.add_standing(in_passes ? offsetof(Standing, resident)
                                      : offsetof(Standing, updating));
        const Bytes buffers = stages.class_of(chunk)->standing().block_buffers;
        if (!has_buffers && buffers == stages.rank(rank).block_buffers) {
            moment.add_standing(offsetof(Standing, block_buffers));
            has_buffers = true;
        }
        if (in_passes && chunk == fullest->chunk)
            moment.add_growth(fullest->work, offsetof(Growth<Bytes>, rise), 1);
        for (Index work = 0; work < work_kinds; ++work) {
            moment.add_growth(Work(work), offsetof(Growth<Bytes>, net),
                              counts[chunk * work_kinds + work]);
        }
    }
    return moment.finish();
}

}  // namespace shardwright::pipeline
