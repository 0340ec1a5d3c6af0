#pragma once

#include <algorithm>
#include <vector>

#include "pipeline/program.hpp"
#include "pipeline/tables.hpp"

namespace shardwright::pipeline {

/// Layers in each chunk, in model order.
using Split = std::vector<Index>;

/// Consecutive units that run as one pipeline stage.
struct Chunk {
    std::span<const Index> blocks;
    bool has_embedding;
    bool has_head;

    /// Calls `visit(unit index)` in forward order.
    template <class Visit>
    void for_each_unit(Visit visit) const {
        if (has_embedding) visit(embedding_unit);
        for (Index unit : blocks) visit(unit);
        if (has_head) visit(head_unit);
    }
};

/// One unit's part in a pass.
struct UnitTimes {
    Seconds gather;
    Seconds compute;
    Seconds reduce;
    /// The weights have a place of their own, so their gather need not wait for the pass.
    bool gathers_early = false;
};

/// Writes the units of a pass into `times`, in the order they run.
void time_pass(const Setting& setting, const Chunk& chunk, PassKind kind,
               std::vector<UnitTimes>& times);

/// Sums over a chunk's units, named as in UnitCost.
struct ChunkTotals {
    Seconds backward = 0;  ///< both gradients, on the device alone
    Seconds late_reduce = 0, optimizer = 0, late_gather = 0;
    Bytes weights = 0, gradients = 0, optimizer_state = 0;
    Bytes block_buffers = 0;  ///< shared with the rank's other chunks
    Bytes own_buffers = 0;
    Bytes activations = 0, logits = 0, deferred = 0, working = 0;
    bool head_works_hardest = false;  ///< whether `working` is logits

    Bytes saved() const { return activations + logits; }
};

ChunkTotals add_up(const Setting& setting, const Chunk& chunk);

}  // namespace shardwright::pipeline
