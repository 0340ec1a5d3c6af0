#pragma once

#include <algorithm>

#include "burst/tables.hpp"

namespace shardwright::burst {

/// Where a task's ranks lie beside those of its block's fork. Every list of ranks has one.
enum class Place {
    nested,  ///< all among the fork's, or all of the fork's among them
    near,    ///< else within the domain that holds all the fork's, if one does
    far,
};

/// What is known of a task's ranks.
struct Spot {
    Index width;
    Place place;

    bool operator==(const Spot&) const = default;
};

/// What a spot must take of the fork's GPUs, and of a *pool*: the fork's domain if that has room to
/// spare, and else all the GPUs.
class Room {
  public:
    Room(const Graph& graph, Index fork_width)
        : gpus_(graph.gpus()),
          domain_(std::min(graph.domain_size(), gpus_)),
          fork_(fork_width),
          pool_(fork_ < domain_ ? domain_ : gpus_) {}

    Spot fork() const { return {fork_, Place::nested}; }

    bool has(Spot spot) const {
        if (spot.place == Place::near) return std::max(spot.width, fork_) < domain_;
        return spot.place == Place::nested || std::max({spot.width, fork_, domain_}) < gpus_;
    }

    /// The least share of the fork's GPUs.
    float of_fork(Spot spot) const {
        if (spot.place == Place::nested) return float(std::min(spot.width, fork_)) / fork_;
        const Index among = spot.place == Place::near ? domain_ : gpus_;
        return float(std::max(spot.width + fork_ - among, 0)) / fork_;
    }

    /// The least share of the pool's.
    float of_pool(Spot spot) const {
        if (pool_ < gpus_ && spot.place == Place::far) return 0;
        if (spot.width <= pool_) return float(spot.width) / pool_;
        return float(std::max(fork_, (spot.width - 1) % domain_ + 1)) / pool_;
    }

    /// The least share of the pool's that a task of that width leaves out.
    float outside(Index width) const { return std::max(1 - float(width) / pool_, 0.f); }

    bool is_within_fork(Spot spot) const {
        return spot.place == Place::nested && spot.width <= fork_;
    }

    /// Whether only one set of ranks has that spot.
    bool is_fixed(Spot spot) const { return spot == fork() || spot.width == gpus_; }

    /// The cheapest that there can be between the two.
    Route route(Spot a, Spot b) const {
        if (a.place == b.place) return in_place;
        const Spot narrow = a.width < b.width ? a : b, wide = a.width < b.width ? b : a;
        const bool is_far = a.place == Place::far || b.place == Place::far;
        if (is_far && std::max(fork_, wide.width) <= domain_) return remote;
        // Data stays in place only if the wider has all the narrower's ranks.
        const bool covers_fork = narrow.place == Place::nested && narrow.width >= fork_;
        return a.width == b.width || is_within_fork(wide) || covers_fork ? nearby : in_place;
    }

  private:
    Index gpus_, domain_, fork_, pool_;
};

}  // namespace shardwright::burst
