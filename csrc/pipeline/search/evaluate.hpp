#pragma once

#include <functional>
#include <span>
#include <vector>

#include "common/interrupt.hpp"
#include "pipeline/cost/job.hpp"
#include "pipeline/step/replay.hpp"

namespace shardwright::pipeline {

/// A layout, with the best split found for it.
struct Outcome {
    Index pipeline;
    Index setting;
    Measures measures;
    Split split;
    /// A bound on the time of the first splits that were too slow or too large.
    Seconds estimate = infinity;
    std::int64_t work = 0;  ///< spent on refining, as the passes that a replay takes in that time
    Index recomputed = max_layers;  ///< as in the attempt

    bool fits() const { return measures.memory.fits(); }
};

/// How far to take a layout whose split is free.
enum class Depth {
    bounds,       ///< not timed at all, but estimated
    first_split,  ///< the better of the balanced split, squeezed to fit, and the even one
    usual,        ///< as the next if layers or GPUs are unequal; else the first split that fits
    best_split,   ///< refined until no move gains
};

/// A setting to try, and what its result must meet to be of interest.
struct Attempt {
    Index setting;
    Depth depth = Depth::usual;
    Seconds time_cutoff = infinity;
    Bytes memory_cutoff = infinity;
    bool must_fit = false;
    /// If not, a layout that cannot fit may get an infinite time, for `measure` to fill in.
    bool timed_if_too_large = true;
    /// If no split fits, one that passes the limits by no more than this is the next best.
    Bytes headroom = 0;
    /// For a setting that leaves it open. `fewest_blocks` tries each number that may be the best.
    Index recomputed = max_layers;
    /// With that, also the numbers that only a split far from the balanced one could need.
    bool every_count = false;
    /// The numbers short of all blocks are variants of the layout, and must also meet this.
    Seconds variant_cutoff = infinity;
    /// If so, a first split that does not fit gets an infinite time.
    bool times_only_fitting = false;

    bool rules_out(const Fullness& memory) const {
        return memory.peak > memory_cutoff || (must_fit && !memory.fits());
    }
};

/// Times the attempts on one pipeline, in order, and leaves `Outcome::pipeline` to the caller.
///
/// An attempt is left out if the bounds show that no split meets its cutoffs. One that is only
/// ruled out at this depth has `no_measures`. If no split fits, the balanced one is timed.
/// It may clear the book. `hopeless` gains the settings that `Capacity` rules out at first sight.
std::vector<Outcome> evaluate_pipeline(const Job& job, const Pipeline& pipeline,
                                       std::span<const Attempt> attempts, PriceBook& book,
                                       const std::function<void()>& poll,
                                       std::vector<Index>* hopeless = nullptr);

/// Times an outcome of a named or custom schedule, with its split.
Measures measure(const Job& job, const Outcome& outcome);

/// Every layout of the job, in order, at the usual depth.
std::vector<Outcome> evaluate(const Job& job, Bytes headroom, int threads, Interrupt interrupt);

}  // namespace shardwright::pipeline
