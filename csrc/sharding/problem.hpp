#pragma once

#include <array>
#include <vector>

#include "common/units.hpp"

namespace shardwright::sharding {

inline constexpr Index max_units = 1024;
/// The most that a lead, a delay or the count of reduce buffers may be.
inline constexpr Index max_depth = 64;
/// A reduction can be cut at multiples of one part in this many.
inline constexpr Index cut_parts = 4;

enum Mode : Index { replicate, keep, regather, modes };

template <class Record>
using ByMode = std::array<Record, modes>;

/// A unit is a module that can be wrapped, and the loose ops that follow it ("outer"). This is its
/// work with or without recomputation. Sizes count from what earlier units hold for backward.
struct Passes {
    Seconds forward, outer_forward, outer_backward, backward;
    Bytes held;  ///< stays under later units, from this one's forward to its backward
    Bytes forward_peak, outer_forward_peak, forward_exit;
    Bytes backward_entry, outer_backward_peak, backward_start, backward_peak;
    /// What traffic adds to a forward pass that gathers, and to the step's last backward pass.
    Seconds gather_drag, sync_drag;
};

/// What a unit's parameters take, in one mode.
struct Weights {
    Bytes state;          ///< always there: weights, optimizer state, kept gradients
    Bytes gather_buffer;  ///< the all-gather's output
    Bytes copy;           ///< the whole weights that compute reads
    Bytes gradient;       ///< the whole gradient that backward writes
    Bytes reduce_buffer;  ///< the reduction's input
    Bytes reduced;        ///< its output
    Bytes merged;         ///< the part of that which is freed at once, being added to `state`
    Bytes update;         ///< above `state`, during the optimizer step
    Seconds update_time;
    /// Shards in compute's type, while a gather is issued. With no gather, the largest tensor.
    Bytes cast;
    Bytes last_gradient;  ///< the part of `gradient` that is still held when `reduced` is made
};

/// The times of one message, in one mode.
struct Transfer {
    using Parts = std::array<Seconds, cut_parts>;  ///< of one part, two parts, ... and the whole

    Seconds gather, unpack, pack;
    Seconds fetch, flush;  ///< on the host link: before each gather, and after each reduction
    Parts reduce;          ///< in every backward pass
    Parts sync;            ///< after that, in the last only; it holds no buffer
};

/// What a unit may do. Each is 0 or 1.
struct Freedom {
    Index regather, recompute, join;
};

struct Limits {
    Index lead, reduce_buffers, reduce_delay, stays_gathered;
};

/// What holds for every unit.
struct Regime {
    Index micro_batches;
    Index least_mode;
    /// The framework is not FSDP2. Kept weights have a place of their own, and a backward pass does
    /// not wait for its reductions. The root may be in `regather`, but is not freed after forward.
    Index flat_buffers;
};

struct Problem {
    std::vector<ByMode<std::array<Passes, 2>>> passes;  ///< [unit][mode][recomputed]
    std::vector<ByMode<Weights>> weights;               ///< [unit][mode]
    std::vector<ByMode<Transfer>> transfers;            ///< [first unit, length - 1][mode]
    std::vector<Freedom> freedom;
    Index longest;  ///< the most units in one message
    Bytes resident;
    Regime regime;

    Index units() const { return Index(passes.size()); }
    bool accumulates() const { return regime.micro_batches > 1; }
    bool allows(Index unit, Index mode) const {
        return regime.least_mode <= mode && mode <= (freedom[unit].regather ? regather : keep);
    }
    /// Whether the unit's weights are freed after forward, and gathered again for backward.
    bool reshards(Index unit, Index mode) const {
        return mode == regather && !(unit == 0 && regime.flat_buffers);
    }
    const Transfer& transfer(Index first, Index length, Index mode) const {
        return transfers[std::size_t(first) * longest + length - 1][mode];
    }
};

/// What a plan says of one unit. All but `recompute` and `joins` are the same throughout a message.
struct Choice {
    Index mode = keep;
    Index recompute = 0;
    Index joins = 0;          ///< shares the message of the unit before
    Index forward_lead = 0;   ///< its gather is issued this many messages early
    Index backward_lead = 0;  ///< the same, for the gather before backward
    Index reduce_delay = 0;   ///< its reduction is issued this many messages late
    Index cut = 0;            ///< parts of a delayed reduction that go at once

    bool operator==(const Choice&) const = default;
};

struct Plan {
    std::vector<Choice> choices;
    Index reduce_buffers = 1;  ///< reductions in flight before backward waits for the oldest
    Index stays_gathered = 0;  ///< weights that are kept also stay from one micro-batch to the next

    /// One past the last unit of the message that holds `unit`.
    Index message_end(Index unit) const;
    Index message_start(Index unit) const;
};

/// The rule that the plan breaks at `unit`, or null.
const char* broken_rule(const Problem& problem, const Plan& plan, Index unit);

/// These throw InvalidArray.
void check(const Problem& problem, const Plan& plan);
void check(const Limits& limits);
void check(const Regime& regime);

}  // namespace shardwright::sharding
