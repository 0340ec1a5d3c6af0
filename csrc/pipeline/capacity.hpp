#pragma once

#include <span>
#include <vector>

#include "pipeline/job.hpp"

namespace shardwright::pipeline {

/// Rules a setting out before its layers are split: if each rank takes as many layers as the time
/// and the memory allow, and some are left over, then no split will do.
///
/// It covers what the Partitioner makes of equal layers on a looped schedule with whole backwards.
/// There, a rank between the first and the last gives each of its chunks at least one layer, and
/// no chunk two more than another.
class Capacity {
  public:
    /// `in_flight` is per chunk, from `most_in_flight`.
    Capacity(const Job& job, const Pipeline& pipeline, std::span<const Index> in_flight);

    /// False only if every such split is slower than `time` or larger than `memory`.
    bool may_hold(const Setting& setting, Seconds time, Bytes memory) const;

  private:
    struct InFlight {
        double total = 0;  ///< over the rank's chunks
        double fewest = infinity;
    };

    double layers_in_memory(const Setting& setting, Index rank, Bytes memory) const;

    Shape shape_;
    bool blocking_sends_;
    std::vector<InFlight> in_flight_;  ///< per rank; empty if the pipeline is not covered
};

}  // namespace shardwright::pipeline
