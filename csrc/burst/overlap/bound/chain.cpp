#include "burst/overlap/bound/chain.hpp"

#include <ranges>

#include "burst/blocks.hpp"
#include "burst/overlap/bound/places.hpp"

namespace shardwright::burst {
namespace {

/// More than single precision can lose.
constexpr double rounding = 1e-4;

}  // namespace

RelaxedChain::RelaxedChain(Relaxed step, const std::vector<bool>& kept, Work& work)
    : relaxed(std::move(step)) {
    for (Block block : cut_into_blocks(relaxed.graph, kept)) {
        blocks_.push_back(bound_block(relaxed, block, kept, work));
    }
    find_rests(work);
}

void RelaxedChain::tighten(Effort effort, std::int64_t cap, Work& work) {
    const auto choices = std::views::iota(0, relaxed.graph.choices());
    std::set<Crossing> settled;
    for (bool has_risen = true; has_risen; find_rests(work)) {
        has_risen = false;
        Index from = 0;  // the source has no other choice
        for (std::size_t block = 0; block < blocks_.size() && work.spent() < cap; ++block) {
            const Index to =
                std::ranges::min(choices, {}, [&](Index c) { return rest_by(block, from, c); });
            has_risen |= raise({block, from, to}, effort, settled, work);
            from = to;
        }
    }
}

/// Gives whether there was anything to look at. A crossing is `settled` once its bound is found.
bool RelaxedChain::raise(Crossing crossing, Effort effort, std::set<Crossing>& settled,
                         Work& work) {
    const auto [block, from, to] = crossing;
    BlockBound& bound = blocks_[block];
    const Seconds time = bound.moving(from, to), shortest = rest_by(block, from, to);
    if (bound.paths.empty() || settled.contains(crossing)) return false;
    if (from == to && bound.still[to] <= time) return false;
    if (!(time > rounding * shortest && time > 1e-100)) return false;

    // One look serves every choice of the join that could take this one's place.
    std::vector<Seconds> cutoffs(relaxed.graph.choices());
    for (Index c = 0; c < std::ssize(cutoffs); ++c) {
        const Seconds cutoff = shortest + effort.stride * time - from_join(block, c);
        if (bound.moving(from, c) < cutoff && !settled.contains({block, from, c})) {
            cutoffs[c] = cutoff;
        }
    }
    const auto least = bound_by_places(relaxed, bound, from, cutoffs, effort.most_ways, work);
    for (Index c = 0; c < std::ssize(cutoffs); ++c) {
        if (least[c] < cutoffs[c]) settled.insert({block, from, c});
        bound.raise(from, c, least[c] * (1 - rounding));
    }
    return true;
}

Seconds RelaxedChain::from_join(std::size_t block, Index to) const {
    return relaxed.time(blocks_[block].block.join, to) + rest(block + 1, to);
}

Seconds RelaxedChain::rest_by(std::size_t block, Index from, Index to) const {
    const BlockBound& bound = blocks_[block];
    const Seconds still = from == to ? bound.still[to] : infinity;
    return std::min(bound.moving(from, to), still) + from_join(block, to);
}

void RelaxedChain::find_rests(Work& work) {
    const Index choices = relaxed.graph.choices();
    rest_.assign(blocks_.size() * choices, infinity);
    rest_.resize(rest_.size() + choices, 0);
    for (std::size_t block = blocks_.size(); block-- > 0;) {
        for (Index from = 0; from < choices; ++from) {
            Seconds& least = rest_[block * choices + from];
            for (Index to = 0; to < choices; ++to)
                least = std::min(least, rest_by(block, from, to));
        }
        work.spend(choices * choices);
    }
}

}  // namespace shardwright::burst
