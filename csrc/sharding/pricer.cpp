#include "sharding/pricer.hpp"

#include <algorithm>
#include <utility>

namespace shardwright::sharding {
namespace {

void add(Weights& total, const Weights& part) {
    total.gather_buffer += part.gather_buffer;
    total.copy += part.copy;
    total.gradient += part.gradient;
    total.reduce_buffer += part.reduce_buffer;
    total.reduced += part.reduced;
    total.merged += part.merged;
    total.cast = total.gather_buffer > 0 ? total.cast + part.cast : std::max(total.cast, part.cast);
    if (part.gradient > 0) total.last_gradient = part.last_gradient;
}

}  // namespace

/// The clocks and the memory, part of the way through a step.
struct Pricer::Step {
    Bytes cap;
    Index messages = 0;
    Index forward_reach = 0, backward_reach = 0, delay_reach = 0;  ///< the plan's deepest
    bool first = true, last = true;  ///< whether the pass is of that micro-batch
    Seconds compute = 0, link = 0, host = 0, update_time = 0;
    Bytes update = 0;
    Bytes level = 0;  ///< all but the current unit's activations
    Bytes local = 0;  ///< those
    Bytes high = 0;   ///< since the last `close`
    Price price = {};

    void touch(Bytes activations) { high = std::max(high, level + activations); }

    void close() {
        price.peak = std::max(price.peak, high);
        price.area += high;
        price.area_over_cap += std::max(high, cap) - cap;
        high = 0;
    }

    /// Returns when the transfer is done. One that takes no time does not join the queue.
    static Seconds send(Seconds& stream, Seconds ready, Seconds duration) {
        return duration > 0 ? stream = std::max(stream, ready) + duration : ready;
    }

    void gather(Message& message, Seconds ready) {
        const Seconds fetched = send(host, ready, message.transfer->fetch);
        message.gathered = send(link, fetched, message.transfer->gather);
        level += message.weights.gather_buffer;
        touch(local + (message.weights.gather_buffer > 0 ? message.weights.cast : 0));
    }

    void unpack(const Message& message) {
        compute = std::max(compute, message.gathered) + message.transfer->unpack;
        level += message.weights.copy;
        touch(local + (message.weights.gather_buffer > 0 ? 0 : message.weights.cast));
    }

    void reduce(Message& message, Index parts, bool is_rest) {
        if (parts == 0) return;
        const Transfer& transfer = *message.transfer;
        message.reduced = send(link, compute, transfer.reduce[parts - 1]);
        const Seconds synced = send(link, message.reduced, last * transfer.sync[parts - 1]);
        if (is_rest) send(host, synced, transfer.flush);
    }
};

Price Pricer::operator()(const Plan& plan, Bytes cap) {
    Step step{.cap = std::min(cap, std::numeric_limits<Bytes>::max()), .level = problem_.resident};
    group(plan, step);
    const Bytes state = step.level;
    forward(plan, step);
    step.price.forward = step.compute;
    step.price.forward_peak = step.price.peak;
    if (problem_.accumulates()) accumulate(plan, step);
    backward(plan, step);
    step.high = state + step.update;
    step.close();
    step.price.step = std::max({step.compute, step.link, step.host}) + step.update_time;
    return step.price;
}

/// All that lies between the first forward pass and the last backward pass.
void Pricer::accumulate(const Plan& plan, Step& step) {
    const Index cycles = problem_.regime.micro_batches - 1;
    step.first = step.last = false;
    step.link = step.compute;
    Seconds compute = step.compute, link = step.link;
    const Seconds forward = cycle(plan, step);
    step.price.forward += cycles * forward;
    const Price price = step.price;
    // A cycle that leaves the link idle is followed by its like.
    Index walked = 1;
    for (; walked < std::min(cycles, most_cycles_walked) && step.link > step.compute; ++walked) {
        compute = step.compute, link = step.link;
        cycle(plan, step);
    }
    const Seconds each = std::max(step.compute - compute, step.link - link);
    step.compute += (cycles - walked) * each;
    step.link += (cycles - walked) * each;
    step.price = price;
    step.last = true;
}

/// A backward pass and the next forward pass. Returns the time of the latter.
Seconds Pricer::cycle(const Plan& plan, Step& step) {
    backward(plan, step);
    bool waits = !problem_.regime.flat_buffers;
    for (Index at = 0; at < step.messages; ++at) waits |= !messages_[at].stays;
    for (Bytes buffer : buffers_) step.level -= buffer;
    step.compute = std::max({step.compute, step.host, waits * step.link});

    const Seconds turned = step.compute;
    const Bytes peak = std::exchange(step.price.peak, step.price.forward_peak);
    forward(plan, step);
    step.price.forward_peak = step.price.peak;
    step.price.peak = std::max(step.price.peak, peak);
    return step.compute - turned;
}

void Pricer::group(const Plan& plan, Step& step) {
    for (Index unit = 0; unit < problem_.units(); ++unit) {
        const Choice& choice = plan.choices[unit];
        const Weights& weights = problem_.weights[unit][choice.mode];
        step.level += weights.state;
        step.update += weights.update;
        step.update_time += weights.update_time;
        Message& message = messages_[choice.joins ? step.messages - 1 : step.messages++];
        message.last = unit;
        if (choice.joins) {
            add(message.weights, weights);
        } else {
            message.first = unit;
            message.weights = weights;
        }
    }
    for (Index at = 0; at < step.messages; ++at) {
        Message& message = messages_[at];
        const Choice& choice = plan.choices[message.first];
        const bool sharded = choice.mode != replicate;
        const Index early = std::min(choice.forward_lead, at);
        const Index again = std::min(choice.backward_lead, step.messages - 1 - at);
        // A reduce-scatter must be under way by the time that its buffer is wanted back.
        const Index late = std::min({choice.reduce_delay, at, sharded ? plan.reduce_buffers : at});
        message.mode = choice.mode;
        message.reshards = problem_.reshards(message.first, choice.mode);
        message.stays =
            choice.mode != regather && (plan.stays_gathered || problem_.regime.flat_buffers);
        message.cut = late > 0 ? choice.cut : cut_parts;
        message.forward_trigger = sharded ? at - early : none;
        message.backward_trigger = message.reshards ? at + again : none;
        message.reduce_trigger = at - late;
        message.transfer =
            &problem_.transfer(message.first, message.last - message.first + 1, choice.mode);
        message.gathered = 0;
        step.forward_reach = std::max(step.forward_reach, early);
        step.backward_reach = std::max(step.backward_reach, again);
        step.delay_reach = std::max(step.delay_reach, late);
    }
}

void Pricer::forward(const Plan& plan, Step& step) {
    // A gather's buffer is freed only once the next message is unpacked. Gathers issued from then
    // on may reuse it, so they wait until it has been read.
    Seconds gate = step.compute, unpacked = step.compute;
    step.local = 0;
    Bytes lingering = 0;
    const auto unshards = [&](const Message& message) { return step.first || !message.stays; };
    for (Index at = 0; at < step.messages; ++at) {
        Message& message = messages_[at];
        if (unshards(message)) {
            const bool sharded = message.mode != replicate;
            if (message.forward_trigger == at) step.gather(message, gate);
            step.unpack(message);
            step.level -= lingering;
            lingering = sharded ? message.weights.gather_buffer : 0;
            gate = sharded ? unpacked : step.compute;
            unpacked = step.compute;
        }
        const Index reach = std::min(at + step.forward_reach, step.messages - 1);
        for (Index later = at + 1; later <= reach; ++later) {
            Message& other = messages_[later];
            if (other.forward_trigger == at && unshards(other)) step.gather(other, gate);
        }

        for (Index unit = message.first; unit <= message.last; ++unit) {
            const Passes& passes =
                problem_.passes[unit][message.mode][plan.choices[unit].recompute];
            step.compute += passes.forward + unshards(message) * passes.gather_drag;
            step.touch(std::max(step.local, passes.forward_peak));
            if (unit == message.last && message.reshards) step.level -= message.weights.copy;
            step.compute += passes.outer_forward;
            step.touch(std::max(passes.outer_forward_peak, passes.forward_exit));
            step.close();
            step.level += passes.held;
            step.local = passes.forward_exit - passes.held;
        }
    }
    step.level -= lingering;
}

void Pricer::backward(const Plan& plan, Step& step) {
    const auto passes_of = [&](Index unit) -> const Passes& {
        return problem_.passes[unit][plan.choices[unit].mode][plan.choices[unit].recompute];
    };
    buffers_.clear();
    for (Index at = step.messages - 1; at >= 0; --at) {
        const Message& message = messages_[at];
        for (Index unit = message.last; unit >= message.first; --unit) {
            const Passes& passes = passes_of(unit);
            step.level -= passes.held;
            step.compute += passes.outer_backward;
            step.local = passes.backward_start;
            step.touch(std::max({passes.backward_entry, passes.outer_backward_peak, step.local}));
            if (unit == message.last) begin_backward(at, step);
            step.compute += passes.backward + step.last * passes.sync_drag;
            step.touch(passes.backward_peak);
            step.level += problem_.weights[unit][message.mode].gradient;
            step.local = unit ? passes_of(unit - 1).backward_entry - passes_of(unit - 1).held : 0;
            step.touch(step.local);
            if (unit == message.first) end_backward(at, plan.reduce_buffers, step);
            step.close();
        }
    }
}

void Pricer::begin_backward(Index at, Step& step) {
    Message& message = messages_[at];
    if (message.backward_trigger == at) step.gather(message, step.compute);
    if (message.reshards) {
        step.unpack(message);
        step.level -= message.weights.gather_buffer;
    }
    for (Index next = at - 1; next >= std::max(at - step.backward_reach, 0); --next) {
        if (messages_[next].backward_trigger == at) step.gather(messages_[next], step.compute);
    }
    for (Index done = std::min(at + step.delay_reach, step.messages - 1); done > at; --done) {
        Message& waiting = messages_[done];
        if (waiting.reduce_trigger == at) step.reduce(waiting, cut_parts - waiting.cut, true);
    }
}

void Pricer::end_backward(Index at, Index reduce_buffers, Step& step) {
    Message& message = messages_[at];
    if (step.last || !message.stays) step.level -= message.weights.copy;
    if (at + reduce_buffers < step.messages) {
        const Message& oldest = messages_[at + reduce_buffers];
        // An all-reduce works on a copy, so its buffer is free without a wait.
        const bool packs = message.weights.reduce_buffer > 0 || !problem_.regime.flat_buffers;
        if (packs && oldest.mode != replicate)
            step.compute = std::max(step.compute, oldest.reduced);
    }
    // A message with no gradient frees the oldest buffer too, but adds none.
    if (std::ssize(buffers_) == reduce_buffers) {
        step.level -= buffers_.front();
        buffers_.erase(buffers_.begin());
    }
    if (message.weights.reduce_buffer > 0) buffers_.push_back(message.weights.reduce_buffer);
    step.compute += message.transfer->pack;
    step.level += message.weights.reduce_buffer;
    step.touch(step.local);
    step.level += message.weights.reduced - message.weights.gradient;
    step.touch(step.local + message.weights.last_gradient);
    step.level -= step.last ? message.weights.merged : message.weights.reduced;
    step.reduce(message, message.cut, message.cut == cut_parts);
}

}  // namespace shardwright::sharding
