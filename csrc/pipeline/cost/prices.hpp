#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "pipeline/cost/footprint.hpp"
#include "pipeline/cost/pass.hpp"

namespace shardwright::pipeline {

inline constexpr Index work_kinds = 4;

/// What chunks cost their rank outside their passes.
struct Standing {
    Seconds late_reduce = 0;
    Seconds closing = 0;      ///< the optimizer's step, and the gather after it
    Bytes resident = 0;       ///< under every pass, but for `block_buffers`
    Bytes updating = 0;       ///< in the optimizer's step, likewise
    Bytes block_buffers = 0;  ///< the largest, as blocks share them

    /// By value, so that the compiler may add several fields at once.
    Standing& operator+=(Standing other) {
        late_reduce += other.late_reduce;
        closing += other.closing;
        resident += other.resident;
        updating += other.updating;
        block_buffers = std::max(block_buffers, other.block_buffers);
        return *this;
    }
};

/// What a chunk costs, and so every chunk like it. Its passes are priced on demand.
class PricedChunk {
  public:
    /// A witness names one by its place.
    struct Figures {
        std::array<Streams<Delay>, pass_kinds> passes;
        std::array<Growth<Bytes>, work_kinds> growths;
        Standing standing;
    };

    /// Some of the passes and growths, as bits.
    using Needs = unsigned;
    static constexpr Needs need(PassKind kind) { return 1 << Index(kind); }
    static constexpr Needs need(Work work) { return 1 << (pass_kinds + Index(work)); }

    PricedChunk(const Chunk& own, Accumulation shared, Index serial);

    void prepare(Needs needs) {
        if (needs & ~known_) price(needs);
    }

    const Streams<Delay>& pass(PassKind kind) {
        prepare(need(kind));
        return figures_.passes[Index(kind)];
    }

    const Growth<Bytes>& growth(Work work) {
        prepare(need(work));
        return figures_.growths[Index(work)];
    }

    const Standing& standing() const { return figures_.standing; }

    /// So many bytes into `Figures`. It must be prepared.
    double figure(std::size_t offset) const {
        double value;
        std::memcpy(&value, reinterpret_cast<const char*>(&figures_) + offset, sizeof value);
        return value;
    }

    const Chunk chunk;
    const Accumulation accumulates;
    const Index number;  ///< in its book

  private:
    void price(Needs needs);
    Streams<Delay> price(PassKind kind);

    Needs known_ = 0;
    Figures figures_;
};

/// The chunks of one job that a thread has priced. A setting's splits and pipelines share most.
class PriceBook {
  public:
    /// The result lasts until `clear`.
    PricedChunk* find(Chunk chunk, Accumulation accumulates);

    /// Whether it has outgrown the processor's cache.
    bool is_full() const { return size_ > 2048; }
    void clear();

  private:
    PricedChunk*& slot_of(const Chunk& chunk, Accumulation accumulates);
    void grow();

    Index size_ = 0;
    std::vector<std::vector<PricedChunk>> pages_;  ///< none outgrows its room, so chunks stay put
    std::vector<PricedChunk*> slots_;              ///< a hash table that is at most half full
};

}  // namespace shardwright::pipeline
