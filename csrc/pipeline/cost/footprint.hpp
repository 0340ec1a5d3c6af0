#pragma once

#include <array>

#include "pipeline/cost/chunk.hpp"

namespace shardwright::pipeline {

/// kernels/pipeline.py lists these in the same order.
enum Category : Index { weights, gradients, optimizer_state, activations, logits, buffers };
using ByCategory = std::array<Bytes, 6>;

Bytes total(const ByCategory& sizes);

/// A rank's memory at the fullest moment of a pass, and after the pass, over that before it.
template <class Size>
struct Growth {
    Size rise = {}, net = {};
};

/// Walks through a pass in the order of sharding/pricer.cpp. `Size` is Bytes or ByCategory.
///
/// What is `shared` is `resident`, and the passes leave it alone.
template <class Size>
Growth<Size> walk_pass(const Chunk& chunk, Work work, Accumulation shared);

/// What a rank holds under all of its passes.
ByCategory resident_memory(const Totals& rank, Accumulation shared);

/// What a rank holds in the optimizer's step.
ByCategory update_memory(const Totals& rank);

}  // namespace shardwright::pipeline
