#pragma once

#include <vector>

#include "burst/tables.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

struct SequentialChoices {
    std::vector<Index> choice;
    bool series_parallel;
};

/// The choices that minimise the sum of all task and transfer times, as when branches run one
/// after another from rank 0. Exact for a series-parallel graph. Otherwise the tasks that stand in
/// the way all get one choice, the best of a few. If `shares` is given, each edge's transfer counts
/// for only that part.
SequentialChoices choose_sequential(const Graph& graph, Work& work,
                                    std::span<const double> shares = {});

}  // namespace shardwright::burst
