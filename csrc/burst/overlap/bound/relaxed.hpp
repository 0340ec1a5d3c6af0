#pragma once

#include <vector>

#include "burst/overlap/passes.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {

/// How a bound counts the optimizer. The step waits for the GPU with the longest update.
enum class Update {
    of_group,  ///< that is at least any one group's, which `walk` follows
    of_mean,   ///< and at least the mean GPU's, which is a sum over the tasks
    /// and at least the mean GPU's in the full domains, where a last one is not full
    of_full_domains,
};

/// A step with ranks left open. A *group* is a choice on one list of ranks. A tensor that stays in
/// its group is free but for a halo, and one that leaves it takes the cheapest route.
class Relaxed {
  public:
    Relaxed(const Step& step, Ceilings ceilings, Blend blend, Update update);

    const Step& step;
    const Graph& graph;
    const Blend blend;
    const Update update;

    /// Both passes, and the update unless that is `of_group`; `infinity` if it is forbidden.
    Seconds time(Index task, Index choice) const {
        return time_[std::size_t(task) * graph.choices() + choice];
    }

    /// The least share that it takes of the GPUs over which the update is averaged.
    double share(Index task, Index choice) const;

    /// Its part of the update, on the mean of those.
    Seconds mean_update(Index task, Index choice) const {
        return step.passes(task, choice).update * share(task, choice);
    }

    /// The least of `amount(choice)` over the allowed choices.
    template <class Amount>
    double least(Index task, Amount amount) const {
        double found = infinity;
        for (Index choice = 0; choice < graph.choices(); ++choice) {
            if (time(task, choice) < infinity) found = std::min<double>(found, amount(choice));
        }
        return found;
    }

    Seconds stay(Index edge, Index choice) const {
        return is_alike(edge, choice) ? graph.transfers(edge, choice)[choice] : infinity;
    }

    Seconds leave(Index edge, Index from, Index to) const {
        const bool is_other_group = from == to && is_alike(edge, from);
        return graph.transfers(edge, from, is_other_group ? nearby : in_place)[to];
    }

  private:
    /// The source and the sink have no ranks, so no task shares their group.
    bool is_alike(Index edge, Index choice) const {
        const Index src = graph.src(edge), dst = graph.dst(edge);
        return src > 0 && dst + 1 < graph.tasks() &&
               graph.width(src, choice) == graph.width(dst, choice);
    }

    std::vector<Seconds> time_;
};

/// Tasks of a block, each of which reads the one before. No task is on two paths.
struct Path {
    std::vector<Index> tasks;
    /// Into each task, then to the join. The two ends are `none` where the path starts or ends
    /// within the block. `margin` must pass before it starts.
    std::vector<Index> edges;
    Seconds margin = 0;
};

/// Lower bounds on the time between a block's fork and its join, in both passes together.
struct BlockBound {
    Block block;
    /// [choice]: the block and the join are in the fork's group.
    std::vector<Seconds> still;
    /// [choice]: the join is, but not all of the block.
    std::vector<Seconds> detour;
    /// [the fork's choice, the join's]: the join is not.
    std::vector<Seconds> leave;
    /// Of the forward pass alone, in any case.
    Seconds forward = 0;
    /// Empty if it has no tasks, or too many ways to run them.
    std::vector<Path> paths = {};

    /// In any case but `still`.
    Seconds moving(Index from, Index to) const {
        return std::min(leave[from * still.size() + to], from == to ? detour[to] : infinity);
    }

    /// Takes in another bound on that.
    void raise(Index from, Index to, Seconds time) {
        Seconds& left = leave[from * still.size() + to];
        left = std::max(left, time);
        if (from == to) detour[to] = std::max(detour[to], time);
    }
};

/// Only the edges that are `kept` count.
BlockBound bound_block(const Relaxed& relaxed, Block block, const std::vector<bool>& kept,
                       Work& work);

}  // namespace shardwright::burst
