#pragma once

#include <vector>

#include "burst/tables.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// How an edge's transfer counts in a sum.
struct Exposure {
    double share = 1;
    /// Other work hides this share of it, up to that time.
    double hidden_share = 0;
    Seconds most_hidden = 0;

    Seconds of(Seconds time) const {
        return share * (time - std::min(hidden_share * time, most_hidden));
    }
};

struct SequentialChoices {
    std::vector<Index> choice;
    bool series_parallel;
};

/// The choices that minimise the sum of all task and transfer times, as when branches run one
/// after another from rank 0. Exact for a series-parallel graph. Otherwise the tasks that stand in
/// the way all get one choice, the best of a few. `exposures` may have one for each edge.
SequentialChoices choose_sequential(const Graph& graph, Work& work,
                                    std::span<const Exposure> exposures = {});

}  // namespace shardwright::burst
