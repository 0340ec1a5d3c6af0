#pragma once

#include <cstdint>
#include <vector>

#include "common/units.hpp"

namespace shardwright::pipeline {

/// Backward computes both gradients; a schedule may run the two apart instead.
enum class Work : std::uint8_t { forward, backward, input_gradient, weight_gradient };

/// One pass of one micro-batch through one chunk of the model.
struct Op {
    Work work;
    Index chunk;
    Index micro_batch;
};

/// The order in which each rank runs its passes.
struct Schedule {
    Index micro_batches;
    std::vector<Index> rank_of_chunk;
    std::vector<std::vector<Op>> ops;  ///< per rank

    Index ranks() const { return static_cast<Index>(ops.size()); }
    Index chunks() const { return static_cast<Index>(rank_of_chunk.size()); }
};

/// kernels/pipeline.py lists these in the same order.
enum class ScheduleKind : Index { gpipe, one_f_one_b, interleaved, count };

struct Shape {
    Index ranks;
    Index virtual_stages;
    Index micro_batches;

    Index chunks() const { return ranks * virtual_stages; }
};

inline constexpr Index max_chunks = 1 << 13;
inline constexpr std::int64_t max_passes = 1 << 22;  ///< chunks times micro-batches

/// Throws InvalidArray unless this kind of schedule exists in this shape.
void check(ScheduleKind kind, Shape shape);

Schedule make_schedule(ScheduleKind kind, Shape shape);

/// For inference.
void drop_backward(Schedule& schedule);

}  // namespace shardwright::pipeline
