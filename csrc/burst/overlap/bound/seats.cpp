#include "burst/overlap/bound/seats.hpp"

namespace shardwright::burst {
namespace {

/// Any time past the horizon may stand for a longer one.
constexpr float past_horizon = 2;
const Replays never = Replays::all(past_horizon);

}  // namespace

Seats::Seats(const Relaxed& relaxed, Block block, Index from, Seconds horizon, Work& work)
    : relaxed_(relaxed),
      graph_(relaxed.graph),
      block_(block),
      horizon_(horizon),
      work_(work),
      room_(graph_, graph_.width(block.fork, from)),
      seats_(block.size() + 2) {
    const auto [forward, backward] = relaxed.blend;
    weight_ = {{(1 - forward) / horizon, forward / horizon},
               {(1 - backward) / horizon, backward / horizon}};
    seats_[0].push_back(seat(block.fork, from, room_.fork()));
    for (Index task = block.fork + 1; task <= block.join; ++task) {
        for (Index choice = 0; choice < graph_.choices(); ++choice) {
            if (relaxed.time(task, choice) == infinity) continue;
            for (Place place : {Place::nested, Place::near, Place::far}) {
                const Spot spot{graph_.width(task, choice), place};
                if (!room_.has(spot)) continue;
                Seat own = seat(task, choice, spot);
                if (!is_too_long(own.time)) find_before(task, own);
                if (!is_too_long(own.before + own.time)) seats_[task - block.fork].push_back(own);
            }
        }
    }
    shortest_ = head_ = never;
    for (const Seat& join : seats_.back()) shortest_ = min(shortest_, join.before);
    for (Index task = block.join - 1; task > block.fork; --task) {
        for (Seat& own : seats_[task - block.fork]) find_after(task, own);
        std::erase_if(seats_[task - block.fork], [&](const Seat& own) {
            return is_too_long(own.before + own.time + own.after);
        });
        for (const Seat& own : of(task)) {
            if (!room_.is_within_fork(own)) head_ = min(head_, own.before);
        }
    }
}

Replays Seats::move(Index edge, const Seat& from, const Seat& to, Route route) const {
    const Seconds both = graph_.transfers(edge, from.choice, route)[to.choice];
    const Seconds there = relaxed_.step.one_way(edge, both), back = both - there;
    return weigh({{there, there}, {back, back}});
}

Replays Seats::idle(const Seat& join) const {
    // A GPU that is never used idles only for as long as the block takes.
    const auto outside = [&](Index width, Replays time) {
        return min(time, join.before * 0.5f) * room_.outside(width);
    };
    return outside(room_.fork().width, head_) + outside(join.width, least_tail(join));
}

Seat Seats::seat(Index task, Index choice, Spot spot) const {
    Seat found{spot, choice, room_.of_fork(spot), room_.of_pool(spot)};
    if (task > block_.fork && task < block_.join) {
        found.time = weigh(relaxed_.step.passes(task, choice).paced);
        found.update =
            std::min<double>(relaxed_.mean_update(task, choice) / horizon_, past_horizon);
    }
    return found;
}

Replays Seats::weigh(const Paced& time) const {
    Replays found;
    for (Pace pace : {by_device, by_host}) {
        found.at[pace] = std::min<double>(time.forward[pace] * weight_.forward[pace], past_horizon);
        found.at[2 + pace] =
            std::min<double>(time.backward[pace] * weight_.backward[pace], past_horizon);
    }
    return found;
}

void Seats::find_before(Index task, Seat& seat) const {
    for (Index edge = graph_.first_input(task); edge < graph_.first_input(task + 1); ++edge) {
        Replays least = never;
        for (const Seat& made : of(graph_.src(edge))) {
            least = min(least, made.before + made.time + move(edge, made, seat, route(made, seat)));
        }
        work_.spend(8 * of(graph_.src(edge)).size());
        seat.before = max(seat.before, least);
    }
}

void Seats::find_after(Index task, Seat& seat) const {
    for (Index edge : graph_.outputs(task)) {
        Replays least = never;
        for (const Seat& read : of(graph_.dst(edge))) {
            least = min(least, move(edge, seat, read, route(seat, read)) + read.time + read.after);
        }
        work_.spend(8 * of(graph_.dst(edge)).size());
        seat.after = max(seat.after, least);
    }
}

/// From other ranks than the join's, some edge must lead to them.
Replays Seats::least_tail(const Seat& join) const {
    Replays least = never;
    for (Index task = block_.fork + 1; task <= block_.join; ++task) {
        for (const Seat& read : of(task)) {
            if (Spot(read) != join) continue;
            for (Index edge = graph_.first_input(task); edge < graph_.first_input(task + 1);
                 ++edge) {
                if (graph_.src(edge) == block_.fork) continue;
                for (const Seat& made : of(graph_.src(edge))) {
                    const Route moved = made.width == read.width ? nearby : in_place;
                    const Replays time = move(edge, made, read, std::max(route(made, read), moved));
                    least = min(least, time + read.time + read.after);
                }
            }
        }
    }
    return least;
}

}  // namespace shardwright::burst
