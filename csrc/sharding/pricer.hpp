#pragma once

#include <vector>

#include "sharding/problem.hpp"

namespace shardwright::sharding {

inline constexpr Index most_cycles_walked = 3;

struct Price {
    Seconds step = 0;
    Bytes peak = 0;
    Seconds forward = 0;  ///< the forward passes alone
    Bytes forward_peak = 0;
    /// Sums over each unit's highest level in each pass. They fall with savings that leave the
    /// peak where it is, so they lead a search across level ground.
    Bytes area = 0, area_over_cap = 0;
};

/// Walks through one training step in the order that FSDP2 issues it. Compute is one stream, all
/// collectives another, and copies to and from the host a third; memory follows the order of issue,
/// as PyTorch's allocator counts it. planners/sharding/lowering.py writes the same step as tasks.
///
/// A cycle is a backward pass and the next micro-batch's forward pass. Under FSDP2 each ends with
/// the links idle, so one stands for all. With flat buffers reductions may run on into the next;
/// then the last one that is walked stands for the rest.
class Pricer {
  public:
    explicit Pricer(const Problem& problem) : problem_(problem), messages_(problem.units()) {}

    /// The plan must be valid.
    Price operator()(const Plan& plan, Bytes cap = infinity);

  private:
    struct Message {
        Index first, last;
        Index mode, cut;
        bool reshards, stays;  ///< freed after forward; not freed between micro-batches
        Index forward_trigger, backward_trigger, reduce_trigger;  ///< messages, or `none`
        const Transfer* transfer;
        Weights weights;
        Seconds gathered, reduced;
    };
    struct Step;

    void group(const Plan& plan, Step& step);
    void forward(const Plan& plan, Step& step);
    void backward(const Plan& plan, Step& step);
    void accumulate(const Plan& plan, Step& step);
    Seconds cycle(const Plan& plan, Step& step);
    void begin_backward(Index at, Step& step);
    void end_backward(Index at, Index reduce_buffers, Step& step);

    const Problem& problem_;
    std::vector<Message> messages_;
    std::vector<Bytes> buffers_;  ///< of the reductions in flight, oldest first
};

}  // namespace shardwright::sharding
