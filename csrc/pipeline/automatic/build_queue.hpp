#pragma once

#include "pipeline/search/leaderboard.hpp"

namespace shardwright::pipeline {

/// A layout of an automatic pipeline, and a bound on its score.
struct Prospect {
    double bound;
    Index pipeline, setting;
};

/// Ranks such layouts best first, and builds orders only for those that the bounds leave.
///
/// Each goes through dearer and dearer steps: a bound for all splits, the named schedules, a bound
/// for each split, one built order, and the tuned one. Unless the query has a `work_cap`, a fixed
/// amount of work follows every bound. After that, only a few layouts that look able to rank go
/// on, and all whose named schedule does. The others are in `Ranking::untried_bound`.
///
/// Adds to `board`, and to the counts of `ranking`.
void rank_automatic(const Job& job, const Query& query, std::span<const Prospect> prospects,
                    Depth depth, Leaderboard& board, Ranking& ranking, Interrupt& interrupt);

}  // namespace shardwright::pipeline
