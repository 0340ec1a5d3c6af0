#include "pipeline/step/critical_path.hpp"

#include <ranges>

#include "pipeline/schedule/laps.hpp"

namespace shardwright::pipeline {
namespace {

/// A moment in the step, and the last leg of the longest way to it.
struct Event {
    Seconds time = 0;
    Index leg = none;
};

/// No branch, as a balanced pipeline makes the winner hard to predict.
Event later(Event a, Event b) {
    return {std::max(a.time, b.time), a.leg + (b.time > a.time) * (b.leg - a.leg)};
}

class Tracer {
  public:
    Tracer(Stages& stages, const Outline& outline, bool blocking_sends)
        : stages_(stages),
          outline_(outline),
          blocking_sends_(blocking_sends),
          ranks_(outline.ranks()),
          mailboxes_(outline.program().mailboxes + 1),
          sends_(outline.chunks()),
          passes_(outline.chunks() * pass_kinds),
          tally_(outline.chunks()) {
        const Program& program = outline.program();
        for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
            sends_[chunk] = stages.send(chunk, Work::forward);
            for (Index kind = 0; kind < pass_kinds; ++kind) {
                if (program.uses(PassKind(kind)))
                    passes_[chunk * pass_kinds + kind] = &stages.pass(chunk, PassKind(kind));
            }
        }
    }

    CriticalPath run() {
        const Program& program = outline_.program();
        Index done = 0;
        for (const Loop& loop : program.loops) {
            if (outline_.laps() == 1) break;
            run_passes(done, loop.first);
            run_loop(loop);
            done = loop.end;
        }
        run_passes(done, Index(program.instructions.size()));

        const auto end_of = [&](Index r) { return later(ranks_[r].compute, ranks_[r].link); };
        const Index last =
            std::ranges::max(std::views::iota(0, outline_.ranks()), {},
                             [&](Index r) { return end_of(r).time + stages_.rank(r).late_reduce; });
        for (Index leg = follow(end_of(last).leg, 1); leg != none;) {
            const auto [entry, mark] = legs_[leg];
            leg = follow(follow_loop(loops_[~mark], entry), 1);
        }
        return {std::move(tally_), last};
    }

  private:
    /// A way that starts from a loop's state has the entry as `before`, and ~loop as `slot`.
    struct Leg {
        Index before, slot;
    };
    struct Rank {
        Event compute, link, sender;
    };
    struct TracedLoop {
        Laps laps;
        std::vector<Index> starts;  ///< [entry]: the leg that leads into the loop
        std::vector<Index> ends;    ///< [lap, entry]
    };

    /// The buffer is kept from one trace to the next.
    static std::vector<Leg>& spare_legs() {
        thread_local std::vector<Leg> legs;
        return legs;
    }

    void make_room(std::size_t legs) {
        if (legs_.size() < count_ + legs) legs_.resize(count_ + legs);
    }

    void run_passes(Index first, Index end) {
        // A pass adds at most three legs.
        make_room(3 * (end - first));
        Leg* const legs = legs_.data();
        Index count = count_;
        const auto after = [&](Event from, Seconds delay, Index slot) {
            legs[count] = {from.leg, slot};
            return Event{from.time + delay, count++};
        };
        const std::span<const Instruction> all = outline_.program().instructions;
        for (const Instruction& pass : all.subspan(first, end - first)) {
            Rank& rank = ranks_[pass.rank];
            const Event start = later(rank.compute, mailboxes_[pass.inbox + 1]), link = rank.link;
            const auto& delays = *passes_[pass.chunk * pass_kinds + Index(pass.kind)];
            const auto finish = [&](const Delay& delay, Index slot) {
                return link.time + delay.after_link > start.time + delay.after_start
                           ? after(link, delay.after_link, slot + 1)
                           : after(start, delay.after_start, slot);
            };
            rank.compute = finish(delays.compute, Tally::slot(pass));
            if (delays.link.after_link > 0) rank.link = finish(delays.link, Tally::slot(pass) + 2);
            if (pass.outbox == none) continue;
            const Seconds send = sends_[pass.chunk - (pass.kind > PassKind::first_forward)];
            Event& stream = blocking_sends_ ? rank.compute : rank.sender;
            stream = after(later(rank.compute, stream), send, Tally::send_slot(pass));
            mailboxes_[pass.outbox + 1] = stream;
        }
        count_ = count;
    }

    void run_loop(const Loop& loop) {
        const auto state = loop_state(loop, blocking_sends_, std::span(ranks_), &mailboxes_[1]);
        const Index size = Index(state.size()), marks = count_, mark = ~Index(loops_.size());
        auto& [laps, starts, ends] = loops_.emplace_back();
        std::vector<Seconds> times;
        make_room(size);
        count_ += size;
        for (Index i = 0; i < size; ++i) {
            times.push_back(state[i].before->time), starts.push_back(state[i].before->leg);
            legs_[marks + i] = {i, mark};
        }
        for (laps.start(times, outline_.laps(), outline_.ranks()); !laps.is_done();
             laps.advance()) {
            for (Index i = 0; i < size; ++i) *state[i].before = {laps.state()[i], marks + i};
            run_passes(loop.first, loop.end);
            for (Index i = 0; i < size; ++i)
                laps.state()[i] = state[i].after->time, ends.push_back(state[i].after->leg);
        }
        for (Index i = 0; i < size; ++i) *state[i].after = {laps.state()[i], marks + i};
    }

    /// Counts a way so many times, back to the step's start or to the leg that marks a loop.
    Index follow(Index leg, Index times) {
        for (; leg != none && legs_[leg].slot >= 0; leg = legs_[leg].before)
            tally_.counts[legs_[leg].slot] += times;
        return leg;
    }

    /// From an entry of the state after the loop, back to the leg that leads into it.
    Index follow_loop(const TracedLoop& loop, Index entry) {
        const std::size_t size = loop.starts.size();
        std::vector<Index> left_at(size);
        for (const Laps::Stretch& stretch : loop.laps.route() | std::views::reverse) {
            const auto go_round = [&](Index times) {
                for (Index lap = stretch.end; lap-- > stretch.first;)
                    entry = legs_[follow(loop.ends[lap * size + entry], times)].before;
            };
            // Once the way comes back to an entry, it goes in that circle to the stretch's start.
            std::ranges::fill(left_at, 0);
            Index left = stretch.times;
            for (; left > 0 && left_at[entry] == 0; --left) left_at[entry] = left, go_round(1);
            if (left == 0) continue;
            const Index circle = left_at[entry] - left;
            for (Index i = 0; i < circle; ++i) go_round(left / circle);
            for (Index i = 0; i < left % circle; ++i) go_round(1);
        }
        return loop.starts[entry];
    }

    Stages& stages_;
    const Outline& outline_;
    const bool blocking_sends_;
    std::vector<Rank> ranks_;
    std::vector<Event> mailboxes_;
    std::vector<Seconds> sends_;
    std::vector<const Streams<Delay>*> passes_;
    std::vector<Leg>& legs_ = spare_legs();
    Index count_ = 0;  ///< of the legs in use
    std::vector<TracedLoop> loops_;
    Tally tally_;
};

}  // namespace

CriticalPath trace_critical_path(Stages& stages, const Outline& outline, bool blocking_sends) {
    return Tracer(stages, outline, blocking_sends).run();
}

}  // namespace shardwright::pipeline
