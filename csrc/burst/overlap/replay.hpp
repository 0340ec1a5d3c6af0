#pragma once

#include <vector>

#include "burst/overlap/passes.hpp"

namespace shardwright::burst {

/// Where a task runs, and what it costs there.
struct Assigned {
    const Passes* passes;
    Ranks ranks;
};

struct Outcome {
    Seconds step;
    /// On the rank that holds most.
    Bytes held;
    /// Without the update, and the reductions that backward does not hide.
    Seconds passes;
};

/// Times placements of one graph, as the engine times the graph of
/// planners/burst/overlap/lowering.py. Only the graph's edges are read.
class Replay {
  public:
    Replay(const Graph& graph, const Gradients& gradients) : graph_(graph), gradients_(gradients) {}

    /// `sends` holds each edge's time, one way. `order` has the tasks from the source to the sink,
    /// each after its inputs.
    Outcome run(std::span<const Assigned> tasks, std::span<const Seconds> sends,
                std::span<const Index> order);

  private:
    /// Lanes are runs of ranks that always work together.
    struct Lanes {
        Index first, end;

        bool has(Index lane) const { return lane >= first && lane < end; }
        bool operator==(const Lanes&) const = default;
    };

    /// When each lane's stream is next free.
    struct Stream {
        std::vector<Seconds> free;

        /// Runs work on the lanes of both, and gives its finish.
        Seconds run(Seconds ready, Seconds duration, Lanes a, Lanes b = {0, 0});
    };

    void find_lanes();
    void share_sends();
    void close_buckets();
    void clear();
    Seconds forward(Pace pace);
    Seconds backward(Pace pace);
    double most_on_a_lane(double Passes::* amount);

    const Graph& graph_;
    Gradients gradients_;
    std::span<const Assigned> tasks_;
    std::span<const Seconds> sends_;
    /// Without the source and the sink.
    std::span<const Index> order_;

    std::vector<Index> borders_;
    std::vector<Lanes> lanes_;
    /// For each edge, the first that brings the same tensor to the same ranks.
    std::vector<Index> sent_by_;
    /// For each task, the edges that do so from it, in their readers' order.
    std::vector<std::vector<Index>> sent_from_;
    /// For each task, the reductions that follow its backward pass.
    std::vector<Seconds> reduces_;
    Stream compute_, link_, reduction_;
    std::vector<Seconds> ready_, arrival_;
    std::vector<double> load_;
};

/// For each choice of `passes` [task, choice], the step with every task on the same ranks.
std::vector<Seconds> replay_uniform(std::span<const Passes> passes, std::span<const Index> bucket);

}  // namespace shardwright::burst
