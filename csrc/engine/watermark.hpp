#pragma once

#include <span>
#include <vector>

#include "common/units.hpp"

namespace shardwright {

/// Memory that tasks take when they start (positive) and return when they finish (negative).
struct MemoryChanges {
    std::span<const Index> task;
    std::span<const Index> device;
    std::span<const Bytes> bytes;
};

/// The changes in the order they happen, and each device's total along the way.
struct Watermark {
    std::vector<Index> order;   ///< indices of the changes
    std::vector<Seconds> time;  ///< when each of those happens
    std::vector<Bytes> level;   ///< its device's total just after
    std::vector<Bytes> peak;    ///< per device
};

/// At one instant, finishing tasks free first. Then tasks of no duration take and free, by index.
/// Then starting tasks take.
Watermark watermark(const MemoryChanges& changes, std::span<const Seconds> start,
                    std::span<const Seconds> finish, Index devices);

}  // namespace shardwright
