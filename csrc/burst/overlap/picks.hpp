#pragma once

#include "burst/overlap/dealer.hpp"

namespace shardwright::burst {

/// The deals of one block. One that *swaps* has its join on the other of the first two lanes than
/// its fork, and the later blocks then run on each other's lanes until one swaps back.
struct Offer {
    /// [whether it swaps]
    std::span<const Deal> deals[2];
    /// Whether the lanes must be back in their places at its join.
    bool ends_in_place;
};

struct Pick {
    const Deal* deal;
    /// Whether the lanes are swapped at its fork.
    bool is_swapped;
};

/// A deal for each block, for the shortest passes with `others` added.
///
/// A pass takes the longer of two sums over the blocks, so each one's best depends on the rest.
/// This is a beam search, which takes the later blocks to be as in the best picks so far.
std::vector<Pick> pick_deals(std::span<const Offer> offers, Paced others, Work& work);

}  // namespace shardwright::burst
