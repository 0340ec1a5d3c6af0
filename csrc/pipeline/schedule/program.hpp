#pragma once

#include <vector>

#include "pipeline/schedule/schedule.hpp"

namespace shardwright::pipeline {

/// A chunk's first forward and last weight gradient carry traffic that the others do not.
enum class PassKind : std::uint8_t {
    /// Takes no time. Before a pair it waits for the backward's input, and after it sends the
    /// forward's result.
    exchange,
    forward,
    first_forward,
    backward,
    last_backward,
    input_gradient,
    weight_gradient,
    last_weight_gradient,
};
inline constexpr Index pass_kinds = 8;

constexpr Work work_of(PassKind kind) {
    constexpr Work works[pass_kinds] = {
        Work::forward,  Work::forward,        Work::forward,         Work::backward,
        Work::backward, Work::input_gradient, Work::weight_gradient, Work::weight_gradient};
    return works[Index(kind)];
}

/// The chunk that waits for this work's result; it may lie outside the model.
constexpr Index next_chunk(Work work, Index chunk) {
    if (work == Work::weight_gradient) return none;
    return work == Work::forward ? chunk + 1 : chunk - 1;
}

/// A pass with the messages it receives and sends. A mailbox is reused once it has been read.
struct Instruction {
    PassKind kind;
    Index rank;
    Index chunk;
    Index micro_batch;
    Index inbox;   ///< `none` if the input is already on this rank
    Index outbox;  ///< `none` if nothing is sent
};

/// The instructions from `first` to `end`: one period of the steady state, on every rank.
struct Loop {
    /// A message on its way as the loop starts, and the one a period later as it ends.
    struct Carried {
        Index before, after;  ///< mailboxes
    };

    Index first, end;
    std::vector<Carried> carried = {};
    std::vector<Index> senders = {};  ///< the ranks that send in it
};

/// A schedule's passes in an order in which each comes after all that it waits for.
struct Program {
    std::vector<Instruction> instructions;
    std::vector<Loop> loops;  ///< in order
    Index mailboxes = 0;
    unsigned kinds_used = 0;  ///< a bit for each PassKind

    bool uses(PassKind kind) const { return kinds_used >> Index(kind) & 1; }
};

/// Throws InvalidArray, naming the passes that wait on each other, if the schedule deadlocks.
/// `with_loops` needs as many micro-batches as `fewest_with_a_period` says.
Program compile(const Schedule& schedule, bool with_loops = false);

}  // namespace shardwright::pipeline
