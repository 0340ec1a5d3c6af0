#pragma once

#include <functional>
#include <span>

#include "burst/tables.hpp"

namespace shardwright::burst {

/// Who sets a pass's pace. A pass takes the longer of its two replays.
enum Pace { by_device, by_host };

/// The times of the two passes, at each `Pace`.
struct Paced {
    Seconds forward[2];
    Seconds backward[2];

    static constexpr Paced never() { return {{infinity, infinity}, {infinity, infinity}}; }

    Seconds slower() const { return std::ranges::max(forward) + std::ranges::max(backward); }

    Paced with(Paced other, auto combine) const {
        for (Pace pace : {by_device, by_host}) {
            other.forward[pace] = combine(forward[pace], other.forward[pace]);
            other.backward[pace] = combine(backward[pace], other.backward[pace]);
        }
        return other;
    }

    Paced& operator+=(const Paced& other) { return *this = with(other, std::plus{}); }
    friend Paced operator+(Paced a, const Paced& b) { return a += b; }
    Paced operator*(double by) const { return with({{by, by}, {by, by}}, std::multiplies{}); }
    friend Paced min(const Paced& a, const Paced& b) { return a.with(b, std::ranges::min); }
    friend Paced max(const Paced& a, const Paced& b) { return a.with(b, std::ranges::max); }

    auto operator<=>(const Paced&) const = default;
};

/// What one task costs each of its GPUs. `Passes` in kernels/overlap.py explains the fields.
struct Passes {
    Paced paced;
    Seconds sync, sync_latency, last_sync, update;
    Bytes held;
    double amplification;
};

/// What a step needs of a graph beside its `Tables`, whose transfers cover both ways.
struct Gradients {
    /// For each task. Buckets are runs of tasks.
    std::span<const Index> bucket;
    /// For each edge: what it carries, and whether a gradient returns.
    std::span<const Index> tensor;
    std::span<const Index> returns;
};

/// A step to plan. The tables' own times are not read.
struct Step {
    const Graph& graph;
    Gradients gradients;
    /// [task, choice]
    std::span<const Passes> table;

    const Passes& passes(Index task, Index choice) const {
        return table[std::size_t(task) * graph.choices() + choice];
    }

    /// It carries nothing, but keeps two tasks that share a weight on the same ranks.
    bool is_tie(Index edge) const {
        const bool is_inner = graph.src(edge) > 0 && graph.dst(edge) + 1 < graph.tasks();
        return is_inner && gradients.tensor[edge] == none;
    }

    Seconds one_way(Index edge, Seconds both) const {
        return gradients.returns[edge] ? both / 2 : both;
    }
};

/// What a plan may not pass.
struct Ceilings {
    double amplification;
    Bytes held;

    bool allow(const Passes& passes) const {
        return passes.amplification <= amplification && passes.amplification < infinity &&
               passes.held <= held;
    }
};

/// The host's share in a blend of the two paces, for each pass. No pass is shorter than any blend.
struct Blend {
    double forward_host, backward_host;

    Seconds forward(const Paced& p) const { return mix(p.forward, forward_host); }
    Seconds backward(const Paced& p) const { return mix(p.backward, backward_host); }
    Seconds both(const Paced& p) const { return forward(p) + backward(p); }
    auto operator<=>(const Blend&) const = default;

  private:
    static Seconds mix(const Seconds (&paces)[2], double host) {
        return (1 - host) * paces[by_device] + host * paces[by_host];
    }
};

/// Rejects times that are not finite and at least 0, and buckets that are not runs.
void check_passes(std::span<const Passes> table, std::span<const Index> bucket);

/// That, and the same of the transfers.
void check_step(const Tables& tables, std::span<const Passes> table, const Gradients& gradients);

}  // namespace shardwright::burst
