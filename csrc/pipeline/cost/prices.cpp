#include "pipeline/cost/prices.hpp"

#include <bit>

namespace shardwright::pipeline {
namespace {

constexpr Index page_size = 32;

bool cost_the_same(const Chunk& a, const Chunk& b) {
    return a.costs == b.costs && a.blocks.size() == b.blocks.size() &&
           a.has_embedding == b.has_embedding && a.has_head == b.has_head &&
           a.unit_before == b.unit_before && a.has_equal_blocks == b.has_equal_blocks &&
           (a.has_equal_blocks ? a.blocks.empty() || a.blocks[0] == b.blocks[0]
                               : std::ranges::equal(a.blocks, b.blocks));
}

std::uint64_t hash_of(const Chunk& chunk) {
    std::uint64_t hash = std::bit_cast<std::uintptr_t>(chunk.costs.compute);
    const auto mix = [&](std::uint64_t value) { hash = hash * 1'000'003 + value; };
    mix(std::bit_cast<std::uintptr_t>(chunk.costs.state));
    mix(chunk.blocks.size());
    mix(chunk.costs.recomputed);
    mix(4 * chunk.unit_before + 2 * chunk.has_embedding + chunk.has_head);
    if (!chunk.has_equal_blocks) {
        for (Index unit : chunk.blocks) hash = 31 * hash + unit;
    }
    return hash * 0x9e37'79b9'7f4a'7c15 >> 32;  // Fibonacci hashing
}

}  // namespace

PricedChunk::PricedChunk(const Chunk& own, Accumulation shared, Index serial)
    : chunk(own), accumulates(shared), number(serial) {
    const Totals totals = add_up(own);
    figures_.standing = {.late_reduce = totals.late_reduce,
                         .closing = totals.optimizer + totals.late_gather,
                         .resident = totals.resident(shared) - totals.block_buffers,
                         .updating = totals.state() + totals.update - totals.block_buffers,
                         .block_buffers = totals.block_buffers};
}

void PricedChunk::price(Needs needs) {
    while (const Needs missing = needs & ~known_) {
        const Index bit = std::countr_zero(missing), work = bit - pass_kinds;
        if (work < 0) {
            figures_.passes[bit] = price(PassKind(bit));
        } else {
            figures_.growths[work] = walk_pass<Bytes>(chunk, Work(work), accumulates);
        }
        known_ |= 1 << bit;
    }
}

Streams<Delay> PricedChunk::price(PassKind kind) {
    if (kind == PassKind::exchange) return empty_pass;
    if (const PassKind usual = plainest_alike(chunk, kind); usual != kind) return pass(usual);
    thread_local std::vector<UnitTimes> scratch;
    std::vector<UnitTimes>& units = scratch;
    time_pass(chunk, kind, units);
    return summarise_pass(units, work_of(kind));
}

PricedChunk* PriceBook::find(Chunk chunk, Accumulation accumulates) {
    chunk.costs.recomputed = std::min(chunk.costs.recomputed, Index(chunk.blocks.size()));
    if (2 * size_ >= std::ssize(slots_)) grow();
    PricedChunk*& slot = slot_of(chunk, accumulates);
    if (slot) return slot;
    const Index page = size_ / page_size;
    if (page == std::ssize(pages_)) pages_.emplace_back().reserve(page_size);
    return slot = &pages_[page].emplace_back(chunk, accumulates, size_++);
}

PricedChunk*& PriceBook::slot_of(const Chunk& chunk, Accumulation accumulates) {
    for (std::uint64_t at = hash_of(chunk);; ++at) {
        PricedChunk*& slot = slots_[at & (slots_.size() - 1)];
        if (!slot || (cost_the_same(slot->chunk, chunk) && slot->accumulates == accumulates))
            return slot;
    }
}

void PriceBook::grow() {
    slots_.assign(std::max<std::size_t>(8 * slots_.size(), 32), nullptr);
    for (auto& page : pages_) {
        for (PricedChunk& priced : page) slot_of(priced.chunk, priced.accumulates) = &priced;
    }
}

void PriceBook::clear() {
    size_ = 0;
    for (auto& page : pages_) page.clear();
    slots_.clear();
}

}  // namespace shardwright::pipeline
