#pragma once

#include <cstdint>

#include "burst/overlap/dealer.hpp"
#include "burst/overlap/stages.hpp"
#include "common/interrupt.hpp"

namespace shardwright::burst {

struct Proposal {
    Seconds step;
    Placement placement;
};

struct Proposals {
    /// Fastest first.
    std::vector<Proposal> found;
    std::int64_t work;
};

/// Placements that beat `cutoff`, hold at most `most_held` and fit the tables' GPUs.
///
/// The family that they come from is fixed by the choices, by the `room` that branches may spread
/// over, and by each of `limits`, which are on amplification and must fall. The GPUs only filter
/// it, and only sound bounds skip a part of it, until `work_cap` is spent. With no work allowed,
/// branches run one after another from rank 0. What `dealers` know saves work, and nothing else.
Proposals propose(const Tables& tables, const Gradients& gradients, std::span<const Passes> passes,
                  Index room, std::span<const double> limits, Bytes most_held, Seconds cutoff,
                  std::int64_t work_cap, Dealers& dealers, Interrupt interrupt);

}  // namespace shardwright::burst
