#include "pipeline/cost/footprint.hpp"

#include <numeric>
#include <type_traits>
#include <utility>

namespace shardwright::pipeline {
namespace {

void add(Bytes& size, Category, Bytes bytes) { size += bytes; }
void add(ByCategory& sizes, Category category, Bytes bytes) { sizes[category] += bytes; }

template <class Size>
class Walk {
  public:
    Walk(const Chunk& chunk, Accumulation shared) : chunk_(chunk), once_(shared) {}

    Growth<Size> forward() {
        Bytes lingering = 0;  // a gather's buffer is freed only once the next gather is unpacked
        for (Index at = 0; at < chunk_.size(); ++at) {
            at += skip_steady(at, chunk_.first_plain());
            const auto [compute, state, keeps_copy, copy, working] = unit_at(at);
            take(buffers, state.gather_buffer + copy);
            touch(activations, compute.carried);
            if (state.gather_buffer > 0)
                take(buffers, -std::exchange(lingering, state.gather_buffer));

            take(activations, compute.activations);
            touch(working, compute.forward_working);
            if (!keeps_copy) take(buffers, -copy);
            take(logits, compute.logits);
            touch(working, compute.outer_forward_working);
        }
        take(buffers, -lingering);
        return growth_;
    }

    Growth<Size> backward(Work work) {
        const bool inputs = work != Work::weight_gradient, weights = work != Work::input_gradient;
        const Index last = chunk_.size() - 1;
        if (inputs && last >= 0 && !chunk_.has_head) carry(chunk_.compute(last).carried, 0);
        Bytes deferred = 0;
        for (Index at = last; at >= 0; --at) {
            const Index skipped = skip_steady(last - at, chunk_.size() - chunk_.first_plain());
            at -= skipped;
            const Unit unit = unit_at(at);
            deferred += (1 + skipped) * unit.compute.deferred;
            if (inputs) begin_unit(unit, at);
            if (weights) take(gradients, unit.state.whole_gradient);
            if (inputs) finish_unit(unit, chunk_[at] == embedding_unit);
            if (weights) reduce(unit.state);
        }
        carry(0, 0);
        take(buffers, -reduce_buffer_);
        take(activations, (inputs - weights) * deferred);
        touch();
        return growth_;
    }

  private:
    struct Unit {
        const ComputeCost& compute;
        const StateCost& state;
        bool keeps_copy;
        Bytes own_copy;
        Category working;
    };

    Unit unit_at(Index at) const {
        const StateCost& state = chunk_.costs.state[chunk_[at]];
        const bool keeps_copy = chunk_.keeps_copy(at);
        return {chunk_.compute(at), state, keeps_copy, once_.copies && keeps_copy ? 0 : state.copy,
                chunk_[at] == head_unit ? logits : activations};
    }
    Bytes regather_buffer(Index at) const {
        return at < 0 || chunk_.keeps_copy(at) ? 0 : chunk_.costs.state[chunk_[at]].gather_buffer;
    }

    /// In a long run of equal blocks each adds the same, so the peak is near one end of it. Given
    /// how many units are done, this returns how many of the next it has accounted for. A second
    /// run starts after `turn` units.
    Index skip_steady(Index done, Index turn) {
        if constexpr (std::is_same_v<Size, Bytes>) {
            constexpr Index edge = 4;  // the embedding or head, an odd block, and two to settle
            const Index run = done < turn ? turn : chunk_.size() - turn;
            if (done >= turn) done -= turn;
            if (done == edge - 1) before_ = growth_.net;
            const Index skipped = run - 2 * edge;
            if (done == edge && skipped > 0 && chunk_.has_equal_blocks) {
                growth_.net += skipped * (growth_.net - before_);
                return skipped;
            }
        }
        return 0;
    }

    void take(Category category, Bytes bytes) { add(growth_.net, category, bytes); }

    /// Counts this moment, with so much on top, towards the peak.
    void touch(Category category = buffers, Bytes transient = 0) {
        if constexpr (std::is_same_v<Size, Bytes>) {
            growth_.rise = std::max(growth_.rise, growth_.net + transient);
        } else if (total(growth_.net) + transient > total(growth_.rise)) {
            growth_.rise = growth_.net;
            add(growth_.rise, category, transient);
        }
    }

    /// Replaces the gradients that flow from unit to unit.
    void carry(Bytes activation_gradient, Bytes shared_gradient) {
        take(activations, activation_gradient - carried_);
        take(gradients, shared_gradient - shared_);
        carried_ = activation_gradient;
        shared_ = shared_gradient;
    }

    void begin_unit(const Unit& unit, Index at) {
        const Bytes regathered = unit.keeps_copy ? 0 : unit.state.gather_buffer;
        touch(unit.working, unit.compute.outer_working);
        take(logits, -unit.compute.logits);
        if (at == chunk_.size() - 1) take(buffers, regathered);
        if (!unit.keeps_copy) take(buffers, unit.state.copy);
        touch();
        take(buffers, regather_buffer(at - 1) - regathered);
    }

    void finish_unit(const Unit& unit, bool is_end) {
        take(gradients, unit.state.shared_working);
        touch(unit.working, unit.compute.working);
        take(gradients, -unit.state.shared_working);
        take(activations, -unit.compute.activations);
        carry(unit.compute.carried, is_end ? 0 : std::max(shared_, unit.state.shared_carried));
        touch();
        take(buffers, -unit.own_copy);
    }

    void reduce(const StateCost& unit) {
        touch();
        take(buffers, unit.reduce_buffer - reduce_buffer_);
        reduce_buffer_ = unit.reduce_buffer;
        touch();
        take(gradients, unit.reduced - unit.whole_gradient);
        touch();
        take(gradients, once_.gradients ? -unit.reduced : -std::min(unit.merged, unit.reduced));
    }

    const Chunk& chunk_;
    const Accumulation once_;
    Growth<Size> growth_;
    Bytes carried_ = 0, shared_ = 0, reduce_buffer_ = 0, before_ = 0;
};

}  // namespace

Bytes total(const ByCategory& sizes) { return std::accumulate(sizes.begin(), sizes.end(), 0.0); }

template <class Size>
Growth<Size> walk_pass(const Chunk& chunk, Work work, Accumulation shared) {
    Walk<Size> walk(chunk, shared);
    return work == Work::forward ? walk.forward() : walk.backward(work);
}

template Growth<Bytes> walk_pass(const Chunk&, Work, Accumulation);
template Growth<ByCategory> walk_pass(const Chunk&, Work, Accumulation);

ByCategory resident_memory(const Totals& rank, Accumulation shared) {
    ByCategory sizes = {rank.weights, rank.gradients, rank.optimizer_state, rank.inputs};
    sizes[gradients] += shared.gradients * rank.new_gradients;
    sizes[buffers] = rank.block_buffers + rank.own_buffers + shared.copies * rank.kept_copies;
    return sizes;
}

ByCategory update_memory(const Totals& rank) {
    ByCategory sizes = resident_memory(rank, {});
    const Bytes read = std::min(rank.new_gradients, rank.update);
    sizes[gradients] += read;
    sizes[buffers] += rank.update - read;
    return sizes;
}

}  // namespace shardwright::pipeline
