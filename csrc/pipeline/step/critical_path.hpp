#pragma once

#include <vector>

#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {

/// How often each delay of each chunk lies on a path.
struct Tally {
    /// A chunk has the four delays of each PassKind, and then the send across the cut before it.
    static constexpr Index slots = 4 * pass_kinds + 1;

    explicit Tally(Index chunks) : counts(chunks * slots) {}

    /// The first of its delays, which are in the order of `Streams<Delay>`.
    static Index slot(const Instruction& pass) { return pass.chunk * slots + Index(pass.kind) * 4; }
    static Index send_slot(const Instruction& pass) {
        return (pass.chunk + (pass.kind <= PassKind::first_forward)) * slots + slots - 1;
    }

    std::vector<Index> counts;
};

struct CriticalPath {
    Tally tally;
    Index last_rank;  ///< to have reduced its gradients
};

/// The sums of `replay`, with a note of which side of each maximum won.
CriticalPath trace_critical_path(Stages& stages, const Outline& outline, bool blocking_sends);

}  // namespace shardwright::pipeline
