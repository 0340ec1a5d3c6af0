#include "pipeline/stages.hpp"

#include "pipeline/memory.hpp"

namespace shardwright::pipeline {

Stages::Stages(const Setting& setting, const Schedule& schedule, Split split)
    : setting_(setting),
      rank_of_chunk_(schedule.rank_of_chunk),
      split_(std::move(split)),
      which_(split_.size()),
      ranks_(schedule.ranks()) {
    constexpr std::size_t usual_distinct_chunks = 4;
    distinct_.reserve(usual_distinct_chunks);
    const Index last = schedule.chunks() - 1;
    const bool equal_layers = setting.has_equal_layers();
    for (Index index = 0, first = 0; index <= last; first += split_[index++]) {
        const Chunk chunk{setting.layer_unit.subspan(first, split_[index]), index == 0,
                          index == last};
        // The first and last chunks are like no other.
        auto known = index == 0 || index == last ? distinct_.end() : distinct_.begin() + 1;
        known = std::find_if(known, distinct_.end(), [&](const Priced& other) {
            return other.chunk.blocks.size() == chunk.blocks.size() &&
                   (equal_layers || std::ranges::equal(other.chunk.blocks, chunk.blocks));
        });
        which_[index] = static_cast<Index>(known - distinct_.begin());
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
    ranks_[rank_of_chunk_[0]].buffers += totals(0).own_buffers;
    if (last > 0) ranks_[rank_of_chunk_[last]].buffers += totals(last).own_buffers;
}

Streams<Delay> Stages::summarise(Index index, PassKind kind) {
    if (kind == PassKind::exchange) return empty_pass;
    time_pass(setting_, chunk(index), kind, scratch_);
    return summarise_pass(scratch_);
}

Growth Stages::measure_growth(Index chunk, Work work) const {
    const PassMemory memory = pass_memory(totals(chunk), work);
    return {total(memory.takes), total(memory.takes) - total(memory.returns)};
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
