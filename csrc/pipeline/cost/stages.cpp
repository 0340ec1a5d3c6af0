#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {
namespace {

Accumulation accumulation_of(const Outline& outline) {
    if (outline.micro_batches() == 1) return {};
    const bool one_by_one =
        outline.chunks() == 1 && outline.drains() && outline.in_flight()[0] == 1;
    return {.gradients = true, .copies = !one_by_one};
}

}  // namespace

Stages::Stages(PriceBook& book, const Setting& setting, const Outline& outline, Split split)
    : book_(&book),
      setting_(setting),
      rank_of_chunk_(outline.rank_of_chunk()),
      accumulates_(accumulation_of(outline)),
      equal_(setting.rank_kinds.empty() ? setting.tables->longest_run : Run{}),
      which_(split.size()),
      ranks_(outline.ranks()) {
    resplit(std::move(split));
}

void Stages::resplit(Split split) {
    if (!split_.empty()) std::ranges::fill(ranks_, Standing{});
    split_ = std::move(split);
    for (Index chunk = 0, first = 0; chunk < std::ssize(split_); first += split_[chunk++]) {
        which_[chunk] = find_class(chunk, first, split_[chunk]);
        ranks_[rank_of_chunk_[chunk]] += which_[chunk]->standing();
    }
}

std::vector<Totals> Stages::totals() const {
    std::vector<Totals> totals(ranks());
    for (Index index = 0; index < std::ssize(which_); ++index)
        totals[rank_of(index)] += add_up(chunk(index));
    return totals;
}

PricedChunk* Stages::look_up(Index chunk, Index first, Index layers) const {
    const Tables& tables = *setting_.tables;
    const auto blocks = tables.layer_unit.subspan(first, layers);
    const bool is_equal = tables.has_equal_layers() ||
                          std::ranges::adjacent_find(blocks, std::not_equal_to{}) == blocks.end();
    return book_->find({.costs = setting_.on(rank_of_chunk_[chunk]),
                        .blocks = blocks,
                        .unit_before = first ? tables.layer_unit[first - 1] : embedding_unit,
                        .has_embedding = chunk == 0,
                        .has_head = chunk + 1 == std::ssize(which_),
                        .has_equal_blocks = is_equal},
                       accumulates_);
}

Seconds Stages::receive_mixed(Index chunk, Index unit) const {
    if (receives_.empty()) receives_.assign(which_.size(), {none, 0});
    auto& [sent, time] = receives_[chunk];
    if (sent != unit) sent = unit, time = setting_.send(unit, rank_of(chunk - 1), rank_of(chunk));
    return time;
}

Seconds Stages::overhead() const {
    Seconds longest = 0;
    for (Index rank = 0; rank < (setting_.rank_kinds.empty() ? 1 : ranks()); ++rank) {
        longest = std::max(longest, setting_.on(rank).compute_step->overhead);
    }
    return in_ticks(longest);
}

Seconds Stages::closing() const {
    Seconds slowest = 0;
    for (const Standing& rank : ranks_) slowest = std::max(slowest, rank.closing);
    return slowest + overhead();
}

}  // namespace shardwright::pipeline
