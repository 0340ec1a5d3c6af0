#pragma once

#include <map>
#include <optional>
#include <vector>

#include "burst/overlap/dealer.hpp"
#include "burst/overlap/stages.hpp"

namespace shardwright::burst {

/// Runs the branches of a graph's blocks side by side, on lanes with ranks of their own below
/// `room`. A block's whole lanes are as wide as its widest task between the fork and the join.
/// Where few fit in the room or the domain, tasks may take half of one. Each starts at its lane's
/// first rank.
///
/// Where the step changes its width from a block's fork to its join, the whole lanes are as wide
/// as the narrower, and a wide lane as the other. Each branch then changes width where its move is
/// best hidden behind the others' work.
class Lanes {
  public:
    Lanes(const Step& step, Index room, Dealers& dealers, Work& work);

    /// Those with branches.
    std::span<const Block> blocks() const { return blocks_; }

    /// [task, choice]: the time of its block on lanes over that on one, if the whole block has that
    /// choice. At most 1. It is not worked out for choices that `ceilings` rule out.
    std::vector<double> shares(Blend blend, Ceilings ceilings);

    /// `placement` has every task at rank 0, and in its own order. With `widening`, blocks in which
    /// the width changes get a wide lane, where tasks stay within those ceilings.
    Placement side_by_side(Placement placement, std::optional<Ceilings> widening);

  private:
    struct Lane {
        Ranks ranks;
        /// For each task from the fork on: its choice there, or `none`.
        std::vector<Index> choice;
    };

    /// A block with its choices made.
    struct Laid {
        Block block;
        /// As `Branches` has them.
        Index whole = 0, halves = 0, fork_lane = 0;
        std::vector<Lane> lanes = {};
        /// The wide lane if the join is on that, and else 0.
        Index join_lane = 0;
        /// Null if there is only one lane.
        std::pair<const Branches, Dealer>* dealt = nullptr;
        /// Whether the next block's fork is its join, and can be on either of the first two lanes.
        bool can_swap = false;

        /// The lane that takes its place if the first two whole ones swap.
        Index swapped(Index lane) const {
            if (lane >= whole + halves) return lane;
            if (lane >= whole) return whole + ((lane - whole) ^ 2);
            return lane < 2 ? 1 - lane : lane;
        }
    };

    const Laid& lay(std::size_t at, std::span<const Index> choice,
                    std::optional<Ceilings> widening);
    void add_lanes(Laid& laid, std::span<const Index> choice) const;
    Index widest(Block block, std::span<const Index> choice) const;
    std::vector<Index> narrowed(Block block, std::span<const Index> choice, Index width) const;
    Index fastest(Index task, Index width, Ceilings ceilings) const;
    Branches branches_of(const Laid& laid) const;
    std::span<const Deal> deals(const Laid& laid, bool swaps);
    bool is_allowed(Block block, Index choice, Ceilings ceilings) const;
    Paced in_a_row(Block block, Index choice) const;

    const Step& step_;
    const Graph& graph_;
    Index room_;
    Dealers& dealers_;
    Work& work_;
    std::vector<Block> blocks_;
    /// What each was laid out as, by its choices on the whole lanes and on the wide one.
    std::vector<std::map<std::array<std::vector<Index>, 2>, Laid>> laid_;
};

}  // namespace shardwright::burst
