#pragma once

#include <optional>

#include "pipeline/cost/stages.hpp"

namespace shardwright::pipeline {

/// Which kind a rank runs when both a forward and a backward are ready.
enum class Preference { backward, alternate, forward };

/// The rules by which a free rank picks its next pass.
struct Policy {
    /// A chunk's micro-batches in flight, over the number that just keeps the slowest rank busy.
    double depth = 1.5;
    Preference preference = Preference::alternate;
    /// Among ready passes of one kind: the oldest micro-batch, or the one with furthest to go.
    bool oldest_first = true;
    /// Weight gradients that a rank may owe, per chunk of the model. At 0, backward stays whole.
    double backlog = 1;
    /// A weight gradient fills a wait that is at least this share of its own length.
    double least_gap = 0;
    /// Forwards and backwards keep the order they have in this; only weight gradients move.
    const Schedule* guide = nullptr;

    bool operator==(const Policy&) const = default;
};

/// List scheduling: plays the step on the real pass times and send delays, and lets each rank
/// pick its next pass as it comes free. No rank passes the memory limit, and each chunk takes
/// micro-batches in order. Chunks and micro-batches are those of `like`.
///
/// Empty if the limit leaves no way to finish, or as soon as a rank cannot finish by `deadline`.
std::optional<Schedule> dispatch(Stages& stages, const Outline& like, bool blocking_sends,
                                 const Policy& policy, Seconds deadline);

/// One micro-batch at a time, there and back. No order needs less memory.
Schedule one_at_a_time(const Outline& like);

}  // namespace shardwright::pipeline
