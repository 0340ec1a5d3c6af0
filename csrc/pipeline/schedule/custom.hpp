#pragma once

#include <span>
#include <vector>

#include "pipeline/schedule/schedule.hpp"

namespace shardwright::pipeline {

/// A row of a schedule as a table. kernels/pipeline.py lists the fields in this order.
struct ListedOp {
    Index rank;
    Index work;
    Index chunk;
    Index micro_batch;
    Index paired;
};

/// Rank by rank, each in its own order.
std::vector<ListedOp> to_list(const Schedule& schedule);

/// Throws InvalidArray, naming the pass, unless every rank has chunks of its own, and every chunk
/// runs each micro-batch once forward and, if any goes backward, once backward.
/// `compile` finds the deadlocks.
Schedule from_list(std::span<const ListedOp> list, Shape shape);

}  // namespace shardwright::pipeline
