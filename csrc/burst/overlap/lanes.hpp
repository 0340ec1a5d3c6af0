#pragma once

#include <map>
#include <vector>

#include "burst/overlap/dealer.hpp"
#include "burst/overlap/stages.hpp"

namespace shardwright::burst {

/// Runs the branches of a graph's blocks side by side, on lanes with ranks of their own below
/// `room`. A block's whole lanes are as wide as its widest task between the fork and the join.
/// Where few fit in the room or the domain, tasks may take half of one. Each starts at its lane's
/// first rank.
class Lanes {
  public:
    Lanes(const Step& step, Index room, Dealers& dealers, Work& work);

    /// [task, choice]: the time of its block on lanes over that on one, if the whole block has that
    /// choice. At most 1. It is not worked out for choices that `ceilings` rule out.
    std::vector<double> shares(Blend blend, Ceilings ceilings);

    /// `placement` has every task at rank 0, and in its own order.
    Placement side_by_side(Placement placement);

  private:
    /// A block with its choices made.
    struct Laid {
        Block block;
        /// As `Branches` has them: how many lanes are whole, and the first rank of each lane.
        Index whole;
        std::vector<Index> first_rank;
        /// For each task from the fork on: its choice on a whole lane, and on a half or `none`.
        std::vector<Index> on_whole, on_half;
        /// Null if there is only one lane.
        std::pair<const Branches, Dealer>* dealt = nullptr;
        /// Whether the next block's fork is its join, and can be on either of the first two lanes.
        bool can_swap = false;

        Index choice(Index task, Index lane) const {
            return lane < whole ? on_whole[task] : on_half[task];
        }

        /// The lane that takes its place if the first two whole ones swap.
        Index swapped(Index lane) const {
            if (lane >= whole) return whole + ((lane - whole) ^ 2);
            return lane < 2 ? 1 - lane : lane;
        }
    };

    /// Which of its deals a block takes.
    struct Pick {
        Blend blend;
        Index swaps;
    };

    const Laid& lay(std::size_t at, std::span<const Index> choice);
    void find_lanes(Laid& laid) const;
    Index narrower(Index task, Index choice, Index width) const;
    Branches branches_of(const Laid& laid) const;
    const Deal& deal(const Laid& laid, Pick pick);
    Seconds step_of(std::span<const Laid> blocks, std::span<Pick> picks, Paced total);
    bool is_allowed(Block block, Index choice, Ceilings ceilings) const;
    Paced in_a_row(Block block, Index choice) const;

    const Step& step_;
    const Graph& graph_;
    Index room_;
    Dealers& dealers_;
    Work& work_;
    /// Those with branches, and what each was laid out as, by its choices.
    std::vector<Block> blocks_;
    std::vector<std::map<std::vector<Index>, Laid>> laid_;
};

}  // namespace shardwright::burst
