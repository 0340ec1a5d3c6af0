#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "burst/pool.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// A tensor that a placed task has made, and that a task still to be placed will read.
struct Flow {
    Index edge;
    Index choice;
    Index first_rank;
    Seconds ready;
};

/// A partial schedule: all that its future depends on.
struct State {
    /// Sorted by edge. They tell which tasks are placed.
    std::span<const Flow> flows;
    Pool pool;
    /// When the last finished branch reaches the join.
    Seconds arrival;
    /// No completion ends sooner.
    Seconds bound;
    /// The search's record of the last task placed.
    Index step;
};

/// The Lamport-min set of partial schedules: none is as late in every time as an earlier one with
/// the same flows. Add them best bound first, so that those which dominate come first.
class Frontier {
  public:
    void reset(std::size_t capacity) {
        entries_.clear();
        flows_.clear();
        runs_.clear();
        buckets_.assign(std::bit_ceil(2 * capacity), none);
    }

    std::size_t size() const { return entries_.size(); }

    State operator[](std::size_t index) const {
        const Entry& entry = entries_[index];
        State state = entry.state;
        state.flows = {flows_.data() + entry.first_flow, state.flows.size()};
        state.pool = {runs_.data() + entry.first_run, state.pool.size()};
        return state;
    }

    /// Copies the state in, unless one that is here dominates it.
    bool add(const State& state, Work& work) {
        const std::uint64_t key = hash(state.flows);
        Index& bucket = buckets_[key & (buckets_.size() - 1)];
        for (Index other = bucket; other != none; other = entries_[other].next) {
            work.spend(1);
            if (entries_[other].key == key && dominates((*this)[other], state)) return false;
        }
        entries_.push_back({state, flows_.size(), runs_.size(), key, bucket});
        bucket = entries_.size() - 1;
        flows_.insert(flows_.end(), state.flows.begin(), state.flows.end());
        runs_.insert(runs_.end(), state.pool.begin(), state.pool.end());
        return true;
    }

  private:
    struct Entry {
        /// Only the lengths of its spans are used.
        State state;
        std::size_t first_flow;
        std::size_t first_run;
        std::uint64_t key;
        Index next;
    };

    static std::uint64_t hash(std::span<const Flow> flows) {
        constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
        std::uint64_t key = 0;
        for (const Flow& flow : flows) {
            for (Index part : {flow.edge, flow.choice, flow.first_rank}) {
                key = (key + part + 1) * golden_ratio;
            }
        }
        return key ^ key >> 32;
    }

    static bool dominates(const State& a, const State& b) {
        const auto same_but_no_later = [](const Flow& x, const Flow& y) {
            return x.ready <= y.ready && x.edge == y.edge && x.choice == y.choice &&
                   x.first_rank == y.first_rank;
        };
        return a.arrival <= b.bound && std::ranges::equal(a.flows, b.flows, same_but_no_later) &&
               no_later(a.pool, b.pool);
    }

    std::vector<Entry> entries_;
    std::vector<Flow> flows_;
    std::vector<Run> runs_;
    std::vector<Index> buckets_;
};

}  // namespace shardwright::burst
