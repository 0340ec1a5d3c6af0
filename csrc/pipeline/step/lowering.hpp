#pragma once

#include <vector>

#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {

/// What a task does. The first four match Work; kernels/pipeline.py lists all in the same order.
enum class TaskKind : Index {
    forward,
    backward,
    input_gradient,
    weight_gradient,
    gather,
    reduce,
    send,
    optimizer,
    overhead,
    unpack,
    pack,
    fetch,
    flush,
    offload,
};

/// A rank's resources are numbered `rank * streams_per_rank + stream`. The host links follow those
/// of the last rank.
enum Stream : Index { compute_stream, link_stream, send_stream, host_stream };
inline constexpr Index streams_per_rank = host_stream;

/// What a task is part of. `none` stands where a field does not apply.
struct TaskLabel {
    TaskKind kind;
    Index work = none;  ///< the Work of its pass
    Index chunk = none;
    Index micro_batch = none;
    Index part = none;  ///< the unit's position in its pass, where the pass is split
};

/// A step as the engine takes it.
struct LoweredStep {
    std::vector<Seconds> duration;
    std::vector<Index> resource;
    std::vector<TaskLabel> label;
    std::vector<Index> edge_src, edge_dst;
    std::vector<Index> memory_task, memory_rank, memory_category;
    std::vector<Bytes> memory_bytes;
};

inline constexpr std::size_t max_lowered_tasks = 4'000'000;

/// Edges fix the order of every stream. Throws InvalidArray past `max_lowered_tasks`.
LoweredStep lower(const Stages& stages, const Schedule& schedule, bool blocking_sends);

}  // namespace shardwright::pipeline
