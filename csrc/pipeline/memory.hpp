#pragma once

#include <array>
#include <vector>

#include "pipeline/stages.hpp"

namespace shardwright::pipeline {

/// kernels/pipeline.py lists these in the same order.
enum Category : Index { weights, gradients, optimizer_state, activations, logits, buffers };
using ByCategory = std::array<Bytes, 6>;

/// What a rank holds all through the step.
ByCategory resident_memory(const RankTotals& rank);

/// What a pass takes when it starts and returns when it ends.
struct PassMemory {
    ByCategory takes = {};
    ByCategory returns = {};
};

PassMemory pass_memory(const ChunkTotals& chunk, Work work);

Bytes total(const ByCategory& sizes);

/// What each rank holds at its fullest.
std::vector<ByCategory> peak_memory(const Stages& stages, const Schedule& schedule);

/// For each chunk, the micro-batches in flight when its rank has the most.
std::vector<Index> most_in_flight(const Schedule& schedule);

/// The fullest rank's memory at that moment, which the peak cannot be below.
Bytes memory_bound(const Stages& stages, const Schedule& schedule,
                   std::span<const Index> in_flight);

}  // namespace shardwright::pipeline
