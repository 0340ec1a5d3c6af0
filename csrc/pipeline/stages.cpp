#include "pipeline/stages.hpp"

namespace shardwright::pipeline {

Stages::Stages(const Setting& setting, const Schedule& schedule, Split split)
    : setting_(setting),
      rank_of_chunk_(schedule.rank_of_chunk),
      split_(std::move(split)),
      ranks_(schedule.ranks()) {
    constexpr std::size_t usual_distinct_chunks = 4;
    distinct_.reserve(usual_distinct_chunks);
    which_.reserve(split_.size());
    for (const Chunk& chunk : cut(setting, split_)) {
        const auto known = std::ranges::find(distinct_, chunk, &Priced::chunk);
        which_.push_back(static_cast<Index>(known - distinct_.begin()));
        if (known == distinct_.end()) distinct_.push_back({chunk, add_up(setting, chunk)});
    }

    for (Index chunk = 0; chunk < schedule.chunks(); ++chunk) {
        const ChunkTotals& part = totals(chunk);
        RankTotals& rank = ranks_[rank_of_chunk_[chunk]];
        rank.late_reduce += part.late_reduce;
        rank.optimizer += part.optimizer;
        rank.late_gather += part.late_gather;
        rank.weights += part.weights;
        rank.gradients += part.gradients;
        rank.optimizer_state += part.optimizer_state;
        rank.buffers = std::max(rank.buffers, part.block_buffers);
    }
    const Index last = schedule.chunks() - 1;
    ranks_[rank_of_chunk_[0]].buffers += totals(0).own_buffers;
    if (last > 0) ranks_[rank_of_chunk_[last]].buffers += totals(last).own_buffers;
}

Streams<Delay> Stages::summarise(Index index, PassKind kind) {
    time_pass(setting_, chunk(index), kind, scratch_);
    return summarise_pass(scratch_);
}

Seconds Stages::send(Index chunk, Work work) const {
    const Index receiver = next_chunk(work, chunk);
    if (receiver < 0 || receiver >= std::ssize(rank_of_chunk_)) return 0;
    const Index from = rank_of_chunk_[chunk], to = rank_of_chunk_[receiver];
    return from == to ? 0 : setting_.send(from, to);
}

Seconds Stages::closing() const {
    Seconds slowest = 0;
    for (const RankTotals& rank : ranks_) {
        slowest = std::max(slowest, rank.optimizer + rank.late_gather);
    }
    return slowest + in_ticks(setting_.step.overhead);
}

}  // namespace shardwright::pipeline
