#pragma once

#include <algorithm>
#include <vector>

#include "pipeline/cost/tables.hpp"
#include "pipeline/schedule/program.hpp"

namespace shardwright::pipeline {

/// Layers in each chunk, in model order.
using Split = std::vector<Index>;

/// Consecutive units that run as one pipeline stage, on one kind of GPU.
struct Chunk {
    Costs costs;
    std::span<const Index> blocks;
    Index unit_before;  ///< whose output it receives; the embedding for the first chunk
    bool has_embedding;
    bool has_head;
    bool has_equal_blocks;

    Index size() const { return Index(blocks.size()) + has_embedding + has_head; }

    /// The unit at this position, in forward order.
    Index operator[](Index at) const {
        at -= has_embedding;
        return at < 0 ? embedding_unit : at < std::ssize(blocks) ? blocks[at] : head_unit;
    }

    /// The position of the first block that is not recomputed with those before it, or the size.
    Index first_plain() const {
        return costs.recomputed < std::ssize(blocks) ? costs.recomputed + has_embedding : size();
    }

    const ComputeCost& compute(Index at) const {
        const Index block = at - has_embedding;
        const bool is_plain = block >= costs.recomputed && block < std::ssize(blocks);
        return (is_plain ? costs.plain : costs.compute)[(*this)[at]];
    }

    /// Calls `visit(at, count)` for each run of units that cost the same. The last block is a run
    /// of its own where it may keep its copy.
    void for_each_run(auto visit) const {
        if (has_embedding) visit(0, 1);
        const Index alike = Index(blocks.size()) - (costs.state_step->keeps_last_block > 0);
        for (Index first = 0; first < std::ssize(blocks);) {
            Index end = has_equal_blocks ? std::max(alike, first + 1) : first + 1;
            while (end < alike && blocks[end] == blocks[first]) ++end;
            if (first < costs.recomputed) end = std::min(end, costs.recomputed);
            visit(first + has_embedding, end - first);
            first = end;
        }
        if (has_head) visit(size() - 1, 1);
    }

    /// The unit whose output it sends on.
    Index last_unit() const { return size() ? (*this)[size() - 1] : unit_before; }

    /// Whether the unit's gathered weights stay from forward to backward.
    bool keeps_copy(Index at) const {
        const bool is_last_block = !blocks.empty() && at == size() - 1 - has_head;
        return costs.state[(*this)[at]].keeps_copy > 0 ||
               (is_last_block && costs.state_step->keeps_last_block > 0);
    }
};

/// One unit's part in a pass, in the order of its tasks.
struct UnitTimes {
    Seconds gather = 0, unpack = 0, compute = 0, pack = 0;
    Seconds awaited_reduce = 0;  ///< holds the buffer that the next unit packs into
    Seconds reduce = 0;
    Seconds fetch = 0, flush = 0;  ///< from the host, and to it
    /// The weights have a place of their own, so their gather need not wait for the pass.
    bool gathers_early = false;

    bool has_traffic() const { return gather + awaited_reduce + reduce + fetch + flush > 0; }
};

/// Writes the units of a pass into `times`, in the order they run. Without traffic, they are one.
void time_pass(const Chunk& chunk, PassKind kind, std::vector<UnitTimes>& times);

/// A first or a last pass costs as the others do, if the chunk has nothing to do once a step.
PassKind plainest_alike(const Chunk& chunk, PassKind kind);

/// What is held once for all micro-batches.
struct Accumulation {
    bool gradients = false;  ///< there are several
    bool copies = false;     ///< they overlap; else each backward pass frees the kept copies

    bool operator==(const Accumulation&) const = default;
};

/// Sums over the units of a chunk or a rank, named as in the tables.
struct Totals {
    Seconds late_reduce = 0, optimizer = 0, late_gather = 0;
    Seconds late_copy = 0;  ///< counted in `optimizer` too
    Bytes weights = 0, gradients = 0, optimizer_state = 0, inputs = 0, update = 0;
    Bytes block_buffers = 0;  ///< the largest, as blocks share them
    Bytes own_buffers = 0;
    Bytes kept_copies = 0;
    Bytes new_gradients = 0;  ///< reduced, and not merged

    /// What is there before the step and after it.
    Bytes state() const {
        return weights + gradients + optimizer_state + inputs + block_buffers + own_buffers;
    }

    /// What is there under every pass.
    Bytes resident(Accumulation shared) const {
        return state() + shared.copies * kept_copies + shared.gradients * new_gradients;
    }

    /// By value, so that the compiler may add several fields at once.
    Totals& operator+=(Totals other) {
        late_reduce += other.late_reduce;
        optimizer += other.optimizer;
        late_gather += other.late_gather;
        late_copy += other.late_copy;
        weights += other.weights;
        gradients += other.gradients;
        optimizer_state += other.optimizer_state;
        inputs += other.inputs;
        update += other.update;
        block_buffers = std::max(block_buffers, other.block_buffers);
        own_buffers += other.own_buffers;
        kept_copies += other.kept_copies;
        new_gradients += other.new_gradients;
        return *this;
    }
};

Totals add_up(const Chunk& chunk);

}  // namespace shardwright::pipeline
