#pragma once

#include <vector>

#include "pipeline/cost/prices.hpp"
#include "pipeline/schedule/outline.hpp"

namespace shardwright::pipeline {

/// A setting cut into chunks and dealt to ranks. It must not outlive its prices in the book.
class Stages {
  public:
    Stages(PriceBook& book, const Setting& setting, const Outline& outline, Split split);

    /// Cuts the layers anew.
    void resplit(Split split);

    const Setting& setting() const { return setting_; }
    const Split& split() const { return split_; }
    const Chunk& chunk(Index index) const { return which_[index]->chunk; }
    Index ranks() const { return Index(ranks_.size()); }
    Index rank_of(Index chunk) const { return rank_of_chunk_[chunk]; }
    const Standing& rank(Index index) const { return ranks_[index]; }

    /// For each rank, in more detail than `rank`.
    std::vector<Totals> totals() const;

    /// Whether the step has more than one micro-batch.
    Accumulation accumulates() const { return accumulates_; }

    /// What the rank holds under all of its passes.
    Bytes resident(Index rank) const { return ranks_[rank].resident + ranks_[rank].block_buffers; }

    /// The rank's peak, if its passes rise this far above what is resident.
    Bytes peak(Index rank, Bytes rise) const {
        const Standing& own = ranks_[rank];
        return std::max(own.resident + rise, own.updating) + own.block_buffers;
    }

    /// Chunks of one class cost the same.
    PricedChunk* class_of(Index chunk) const { return which_[chunk]; }

    /// The class that the chunk would have with these layers.
    PricedChunk* find_class(Index chunk, Index first_layer, Index layers) {
        if (!is_inner(chunk, first_layer, layers)) return look_up(chunk, first_layer, layers);
        PricedChunk*& known = inner_[std::size_t(layers) % inner_.size()];
        if (!known || std::ssize(known->chunk.blocks) != layers)
            known = look_up(chunk, first_layer, layers);
        return known;
    }

    const Growth<Bytes>& growth(Index chunk, Work work) { return which_[chunk]->growth(work); }
    const Streams<Delay>& pass(Index chunk, PassKind kind) { return which_[chunk]->pass(kind); }

    /// A send across the cut before the chunk, if it were of this class.
    Seconds receive(Index chunk, const PricedChunk* priced_as) const {
        const Index from = rank_of_chunk_[chunk - 1], to = rank_of_chunk_[chunk];
        if (from == to) return 0;
        const Chunk& own = priced_as->chunk;
        if (!setting_.rank_kinds.empty()) return receive_mixed(chunk, own.unit_before);
        return own.costs.send(own.unit_before, setting_.share_domain(from, to));
    }

    /// The send that follows this work, or 0 if its result stays on the rank.
    Seconds send(Index chunk, Work work) const {
        const Index receiver = next_chunk(work, chunk), later = std::max(chunk, receiver);
        if (receiver < 0 || receiver >= std::ssize(which_)) return 0;
        return receive(later, which_[later]);
    }

    Seconds overhead() const;

    /// From the moment that every gradient is reduced to the end of the step, and the overhead.
    Seconds closing() const;

  private:
    /// Whether it lies among the model's longest run of equal layers, with one of them before it.
    bool is_inner(Index chunk, Index first_layer, Index layers) const {
        return first_layer > equal_.first && first_layer + layers <= equal_.end &&
               chunk + 1 < std::ssize(which_);
    }

    PricedChunk* look_up(Index chunk, Index first_layer, Index layers) const;
    Seconds receive_mixed(Index chunk, Index unit) const;

    PriceBook* book_;
    Setting setting_;
    std::span<const Index> rank_of_chunk_;
    Accumulation accumulates_;
    Run equal_;  ///< empty on mixed GPUs
    Split split_;
    std::vector<PricedChunk*> which_;
    /// By size, the latest classes of inner chunks.
    std::array<PricedChunk*, 8> inner_ = {};
    std::vector<Standing> ranks_;
    mutable std::vector<std::pair<Index, Seconds>> receives_;  ///< each chunk's latest, if mixed
};

}  // namespace shardwright::pipeline
