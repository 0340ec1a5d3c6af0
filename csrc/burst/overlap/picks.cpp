#include "burst/overlap/picks.hpp"

#include <ranges>

namespace shardwright::burst {
namespace {

/// The partial picks that are kept, with the lanes in place and with them swapped.
constexpr std::size_t beam = 16;
constexpr Index sweeps = 2;

/// Picks for the blocks up to one.
struct Partial {
    Paced sum;
    /// With the later blocks.
    Seconds step = 0;
    Pick last = {};
    const Partial* before = nullptr;
};

/// [whether the lanes are swapped]
using Beams = std::array<std::vector<Partial>, 2>;

/// Among the fastest, in order. Equal blocks give equal sums in many orders, of which one is kept.
void keep(std::vector<Partial>& kept, const Partial& found) {
    if (kept.size() == beam && kept.back().step <= found.step) return;
    const auto place = std::ranges::lower_bound(kept, found.step * (1 - 1e-12), {}, &Partial::step);
    if (place != kept.end() && place->step <= found.step * (1 + 1e-12)) return;
    kept.insert(place, found);
    if (kept.size() > beam) kept.pop_back();
}

Beams advance(const Beams& from, const Offer& offer, const Paced& rest) {
    Beams next;
    for (bool is_swapped : {false, true}) {
        for (bool swaps : {false, true}) {
            if (offer.ends_in_place && is_swapped != swaps) continue;
            for (const Partial& before : from[is_swapped]) {
                for (const Deal& deal : offer.deals[swaps]) {
                    const Paced sum = before.sum + deal.time;
                    keep(next[is_swapped != swaps],
                         {sum, (sum + rest).slower(), {&deal, is_swapped}, &before});
                }
            }
        }
    }
    return next;
}

}  // namespace

std::vector<Pick> pick_deals(std::span<const Offer> offers, Paced others, Work& work) {
    std::vector<Pick> picks;
    for (const Offer& offer : offers) {
        const auto time = [](const Deal& deal) { return deal.time.slower(); };
        picks.push_back({&*std::ranges::min_element(offer.deals[0], {}, time), false});
    }
    for (Index sweep = 0; sweep < sweeps; ++sweep) {
        std::vector<Paced> rest(offers.size() + 1);
        for (std::size_t at = offers.size(); at-- > 0;)
            rest[at] = rest[at + 1] + picks[at].deal->time;
        std::vector<Beams> beams(offers.size() + 1);
        beams[0][false].push_back({others});
        for (std::size_t at = 0; at < offers.size(); ++at) {
            beams[at + 1] = advance(beams[at], offers[at], rest[at + 1]);
            work.spend(64 * beam);
        }
        const Partial* best = &beams.back()[false].front();
        for (Pick& pick : picks | std::views::reverse) {
            pick = best->last;
            best = best->before;
        }
    }
    return picks;
}

}  // namespace shardwright::burst
