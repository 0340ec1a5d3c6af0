#pragma once

#include <functional>
#include <vector>

#include "burst/overlap/bound/relaxed.hpp"
#include "burst/overlap/bound/room.hpp"

namespace shardwright::burst {

/// A time in each of the four replays: both passes at both paces. Each is weighted by its part in a
/// blend, and is a share of a horizon, so that single precision is enough.
struct Replays {
    float at[4] = {};

    static Replays all(float value) { return {{value, value, value, value}}; }
    float sum() const { return (at[0] + at[1]) + (at[2] + at[3]); }

    template <class Combine>
    Replays with(Replays other, Combine combine) const {
        for (int i = 0; i < 4; ++i) other.at[i] = combine(at[i], other.at[i]);
        return other;
    }

    friend Replays operator+(Replays a, Replays b) { return a.with(b, std::plus{}); }
    friend Replays operator-(Replays a, Replays b) { return a.with(b, std::minus{}); }
    friend Replays operator*(Replays a, float b) { return a.with(all(b), std::multiplies{}); }
    friend Replays max(Replays a, Replays b) {
        return a.with(b, [](float x, float y) { return x > y ? x : y; });
    }
    friend Replays min(Replays a, Replays b) {
        return a.with(b, [](float x, float y) { return x < y ? x : y; });
    }
};

/// A task's choice and place.
struct Seat : Spot {
    Index choice;
    /// As `Room` has them.
    float of_fork, of_pool;
    /// Nothing for the fork and the join. The update is that of the mean GPU.
    Replays time = {};
    float update = 0;
    /// The least from the fork to its start, and from its finish to the join.
    Replays before = {}, after = {};
};

/// For one choice of a block's fork, the seats that each task can have in a block that takes less
/// than `horizon`.
class Seats {
  public:
    Seats(const Relaxed& relaxed, Block block, Index from, Seconds horizon, Work& work);

    const std::vector<Seat>& of(Index task) const { return seats_[task - block_.fork]; }

    Route route(const Seat& a, const Seat& b) const { return room_.route(a, b); }
    Replays move(Index edge, const Seat& from, const Seat& to, Route route) const;

    bool is_fixed(const Seat& seat) const { return room_.is_fixed(seat); }

    /// Whether a block with a path of that length reaches the horizon.
    bool is_too_long(Replays length) const { return !(max(length, shortest_).sum() < 1); }

    /// The least that the pool's mean GPU idles: others than the fork's until a first move, and
    /// others than the join's after a last one.
    Replays idle(const Seat& join) const;

  private:
    Seat seat(Index task, Index choice, Spot spot) const;
    Replays weigh(const Paced& time) const;
    void find_before(Index task, Seat& seat) const;
    void find_after(Index task, Seat& seat) const;
    Replays least_tail(const Seat& join) const;

    const Relaxed& relaxed_;
    const Graph& graph_;
    Block block_;
    Seconds horizon_;
    Work& work_;
    Room room_;
    /// For each task from the fork to the join.
    std::vector<std::vector<Seat>> seats_;
    /// The least from the fork to the join, and to the start of a task on other GPUs.
    Replays shortest_, head_;
    /// What a second of each replay counts for.
    Paced weight_;
};

}  // namespace shardwright::burst
