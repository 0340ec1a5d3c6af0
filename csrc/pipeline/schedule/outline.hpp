#pragma once

#include <memory>
#include <span>

#include "pipeline/schedule/holdings.hpp"
#include "pipeline/schedule/program.hpp"

namespace shardwright::pipeline {

/// A schedule with one period of its steady state standing for all of them. Its size does not
/// depend on the number of micro-batches, except for `looped_bfs` and orders given pass by pass.
///
/// Each part is made on first use. Named schedules that differ only in their laps share the parts,
/// across threads and calls.
class Outline {
  public:
    Outline(ScheduleKind kind, Shape shape, bool forward_only);

    /// Of any order, with nothing left out.
    explicit Outline(Schedule whole);

    Index micro_batches() const { return micro_batches_; }
    Index ranks() const { return ranks_; }
    Index chunks() const { return Index(rank_of_chunk_.size()); }
    std::span<const Index> rank_of_chunk() const { return rank_of_chunk_; }
    Index rank_of(Index chunk) const { return rank_of_chunk_[chunk]; }
    bool trains() const { return trains_; }

    /// Whether every rank ends on a whole backward.
    bool drains() const { return drains_; }

    const Program& program() const;

    /// How often each of the program's loops runs.
    Index laps() const { return laps_; }

    /// The instructions of the whole step.
    std::int64_t length() const;

    /// For each rank.
    const std::vector<Holdings>& holdings() const;

    /// For each chunk, the micro-batches in flight when its rank has the most.
    std::span<const Index> in_flight() const;

    /// Every pass.
    Schedule whole() const;

  private:
    struct Parts;
    class Store;

    std::shared_ptr<Parts> parts_;
    std::span<const Index> rank_of_chunk_;
    Index ranks_, micro_batches_, laps_ = 1;
    bool trains_, drains_;
};

}  // namespace shardwright::pipeline
