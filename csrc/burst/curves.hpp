#pragma once

#include <cstdint>
#include <span>

#include "common/units.hpp"

namespace shardwright::burst {

/// One GPU's part of a layer: into how many parts four axes are cut, and its samples.
struct Part {
    std::int64_t ways[4];
    std::int64_t batch;
};

struct PassTimes {
    Seconds forward;
    Seconds backward;
};

struct Timing {
    Part part;
    PassTimes times;
};

/// A part of the layer whose measurements are the rows from `first` up to `end`.
struct CurveQuery {
    std::int64_t first;
    std::int64_t end;
    Part part;
};

/// As `Origin` in costs/layers.py.
enum Origin : Index { unmeasured, measured, interpolated, extrapolated, whole_layer };

/// Reads each part's times off its layer's measurements, which are sorted by ways and batch. A
/// part that ran out of memory takes `infinity`. One whose ways were not measured gets the whole
/// layer's times, or else 0.
void read_curves(std::span<const Timing> timings, std::span<const CurveQuery> queries,
                 std::span<PassTimes> found, std::span<Index> origin);

}  // namespace shardwright::burst
