#pragma once

#include "burst/overlap/bound/relaxed.hpp"

namespace shardwright::burst {

/// For one choice of a block's fork and each of its join: the block's two passes and its mean
/// update take at least this, on any ranks. Times are followed only up to the `cutoffs`, and are
/// worked out in single precision.
///
/// Any list of ranks has one of three places beside the fork's. The place says what share of the
/// fork's GPUs and of their domain a task must take, and what a move to it must cost. So each path
/// has a list of ways, each with its length and its loads, and a plan must take one way of each.
/// Past `most_ways` for one seat of a task, ways are merged, which lowers the result.
std::vector<Seconds> bound_by_places(const Relaxed& relaxed, const BlockBound& bound, Index from,
                                     std::span<const Seconds> cutoffs, std::size_t most_ways,
                                     Work& work);

}  // namespace shardwright::burst
