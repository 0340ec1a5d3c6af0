#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/units.hpp"

namespace shardwright::pipeline {

/// Backward computes both gradients; a schedule may run the two apart instead.
enum class Work : std::uint8_t { forward, backward, input_gradient, weight_gradient };

/// One pass of one micro-batch through one chunk of the model.
struct Op {
    Op(Work work, Index chunk, Index micro_batch)
        : work(work), chunk(chunk), micro_batch(micro_batch) {}

    Work work;
    /// A forward may be paired with the backward after it, as in PyTorch's OVERLAP_F_B. The pair
    /// starts when both inputs are there, and sends when both passes are done.
    bool paired = false;
    Index chunk;
    Index micro_batch;

    bool operator==(const Op&) const = default;
};

/// As PyTorch writes it: `2F5` is chunk 2's forward of micro-batch 5.
std::string name_of(const Op& op);

/// The passes of a rank from `first` to `end`, of which each is followed `length` later by the same
/// pass of a micro-batch that is one period later.
struct Steady {
    Index first, end, length;
};

/// The order in which each rank runs its passes.
struct Schedule {
    Index micro_batches;
    std::vector<Index> rank_of_chunk;
    std::vector<std::vector<Op>> ops;  ///< per rank
    /// With so many more micro-batches, each steady stretch would be longer by its `length`.
    Index period = 0;
    std::vector<std::vector<Steady>> steady = {};  ///< [phase, rank]

    Index ranks() const { return static_cast<Index>(ops.size()); }
    Index chunks() const { return static_cast<Index>(rank_of_chunk.size()); }
};

/// kernels/pipeline.py lists these in the same order.
enum class ScheduleKind : Index {
    gpipe,
    one_f_one_b,
    interleaved,
    looped_bfs,
    zb1p,
    interleaved_zb,
    zbv,
    dualpipev,
    automatic,  ///< built for each layout's costs
    custom,     ///< given with the job
};
/// The kinds before `automatic` follow from their shape alone.
inline constexpr Index named_kinds = Index(ScheduleKind::automatic);

struct Shape {
    Index ranks;
    Index virtual_stages;
    Index micro_batches;

    Index chunks() const { return ranks * virtual_stages; }
};

inline constexpr Index max_chunks = 1 << 13;
inline constexpr std::int64_t max_passes = 1 << 20;  ///< chunks times micro-batches

bool exists(ScheduleKind kind, Shape shape);

/// Throws InvalidArray unless the shape is within the limits and this kind exists in it.
void check(ScheduleKind kind, Shape shape);

// These four are for named kinds.

/// Each chunk's rank.
std::vector<Index> deal_chunks(ScheduleKind kind, Shape shape);

/// The micro-batches after which the steady state repeats.
Index period_of(ScheduleKind kind, Shape shape);

/// The micro-batches, less as many periods as leave one in the steady state of all ranks at once.
/// 0 if there is no such period.
Index fewest_with_a_period(ScheduleKind kind, Shape shape);

/// `period` is that of this shape, or of one that is longer by whole periods.
Schedule make_schedule(ScheduleKind kind, Shape shape, Index period);

/// For the kinds up to `interleaved_zb`: each chunk's forwards before its rank's first backward.
std::vector<Index> forwards_before_backward(ScheduleKind kind, Shape shape);

/// For inference.
void drop_backward(Schedule& schedule);

}  // namespace shardwright::pipeline
