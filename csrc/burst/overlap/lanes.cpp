#include "burst/overlap/lanes.hpp"

#include <ranges>
#include <set>
#include <utility>

#include "burst/blocks.hpp"
#include "burst/overlap/picks.hpp"

namespace shardwright::burst {
namespace {

/// A larger block runs its branches one after another.
constexpr Index most_tasks = 200;
/// Past this many choices, the widths are chosen as if no branches ran side by side.
constexpr Index most_choices = 64;
/// A choice that is so many times slower on one lane than another is not tried on several.
constexpr double most_gain = 2.5;

bool has_branches(const Graph& graph, Block block) {
    for (Index task = block.fork + 1; task + 1 < block.join; ++task) {
        const auto is_next = [&](Index edge) { return graph.dst(edge) == task + 1; };
        if (std::ranges::none_of(graph.outputs(task), is_next)) return true;
    }
    return false;
}

}  // namespace

Lanes::Lanes(const Step& step, Index room, Dealers& dealers, Work& work)
    : step_(step), graph_(step.graph), room_(room), dealers_(dealers), work_(work) {
    for (Block block : cut_into_blocks(graph_)) {
        if (block.size() <= most_tasks && has_branches(graph_, block)) blocks_.push_back(block);
    }
    laid_.resize(blocks_.size());
}

std::vector<double> Lanes::shares(Blend blend, Ceilings ceilings) {
    const Index choices = graph_.choices();
    std::vector<double> share(step_.table.size(), 1);
    for (std::size_t at = 0; at < blocks_.size() && choices <= most_choices; ++at) {
        const Block block = blocks_[at];
        std::vector<Paced> row;
        Seconds fastest = infinity;
        for (Index choice = 0; choice < choices; ++choice) {
            fastest = std::min(fastest, row.emplace_back(in_a_row(block, choice)).slower());
        }
        for (Index choice = 0; choice < choices; ++choice) {
            if (fastest * most_gain < row[choice].slower()) continue;
            if (!is_allowed(block, choice, ceilings)) continue;
            const Laid& laid = lay(at, std::vector<Index>(block.size() + 2, choice), {});
            if (!laid.dealt) continue;
            const Seconds before = blend.both(row[choice]);
            Seconds after = before;
            for (const Deal& deal : deals(laid, false))
                after = std::min(after, blend.both(deal.time));
            for (Index task = block.fork + 1; task < block.join && after < before; ++task) {
                share[task * choices + choice] = after / before;
            }
        }
    }
    return share;
}

Placement Lanes::side_by_side(Placement placement, std::optional<Ceilings> widening) {
    std::vector<Laid> blocks;
    std::vector<bool> is_dealt(graph_.tasks()), is_entered(graph_.tasks());
    for (std::size_t at = 0; at < blocks_.size(); ++at) {
        const auto [fork, join] = blocks_[at];
        const auto choice = std::span(placement.choice).subspan(fork, join - fork + 1);
        const Laid& laid = lay(at, choice, widening);
        if (!laid.dealt) continue;
        if (!blocks.empty() && blocks.back().block.join == fork && laid.whole > 1) {
            Laid& before = blocks.back();
            const Index second = laid.lanes[1].ranks.first;
            before.can_swap = before.whole > 1 && before.lanes[1].ranks.first == second &&
                              before.join_lane == 0 && laid.fork_lane == 0 &&
                              graph_.width(fork, placement.choice[fork]) <= second;
        }
        blocks.push_back(laid);
        for (Index task = fork + 1; task <= join; ++task) is_entered[task] = true;
        for (Index task = fork + 1; task < join; ++task) is_dealt[task] = true;
    }
    Paced others{};
    for (Index task = 0; task < graph_.tasks(); ++task) {
        if (!is_dealt[task]) others += step_.passes(task, placement.choice[task]).paced;
        for (Index edge : graph_.outputs(task)) {
            if (is_entered[graph_.dst(edge)]) continue;
            const Seconds move = step_.one_way(edge, transfer(graph_, placement, edge));
            others += {{move, move}, {move, move}};
        }
    }

    std::vector<Offer> offers;
    for (const Laid& laid : blocks) {
        const bool may_swap = laid.can_swap || (!offers.empty() && !offers.back().ends_in_place);
        offers.push_back({{deals(laid, false), deals(laid, may_swap)}, !laid.can_swap});
    }
    const std::vector<Pick> picks = pick_deals(offers, others, work_);
    for (std::size_t at = 0; at < blocks.size(); ++at) {
        const Deal& own = *picks[at].deal;
        const Index fork = blocks[at].block.fork;
        for (std::size_t task = 1; task < own.lane.size(); ++task) {
            const Index lane =
                picks[at].is_swapped ? blocks[at].swapped(own.lane[task]) : own.lane[task];
            placement.choice[fork + task] = blocks[at].lanes[lane].choice[task];
            placement.first[fork + task] = blocks[at].lanes[lane].ranks.first;
            placement.order[fork + task] = fork + own.order[task];
        }
    }
    return placement;
}

const Lanes::Laid& Lanes::lay(std::size_t at, std::span<const Index> choice,
                              std::optional<Ceilings> widening) {
    const Block block = blocks_[at];
    const Index from = graph_.width(block.fork, choice.front());
    const auto [narrow, wide] = std::minmax({from, graph_.width(block.join, choice.back())});
    const Index inner = widest(block, choice);
    const bool changes = widening && narrow < wide && (inner == narrow || inner == wide);

    std::vector<Index> on_whole(choice.begin(), choice.end()), on_wide;
    if (changes) {
        on_wide = std::exchange(on_whole, narrowed(block, choice, narrow));
        for (Index task = block.fork + 1; task < block.join; ++task) {
            const Index wider = fastest(task, wide, *widening);
            if (wider != none) on_wide[task - block.fork] = wider;
        }
    }
    const auto [known, is_new] = laid_[at].try_emplace({on_whole, on_wide}, block);
    Laid& laid = known->second;
    if (!is_new) return laid;
    add_lanes(laid, on_whole);
    if (changes) {
        (from == wide ? laid.fork_lane : laid.join_lane) = laid.lanes.size();
        laid.lanes.push_back({{0, wide}, on_wide});
    }
    if (laid.lanes.size() > 1) {
        laid.dealt = &*dealers_.of_block.try_emplace(branches_of(laid)).first;
    }
    return laid;
}

/// The whole lanes, and their halves.
void Lanes::add_lanes(Laid& laid, std::span<const Index> choice) const {
    std::vector<Lane>& lanes = laid.lanes;
    const Index width = widest(laid.block, choice);
    for (Index first = 0; std::ssize(lanes) < Branches::most_whole && first + width <= room_;) {
        lanes.push_back({{first, width}, {choice.begin(), choice.end()}});
        first = aligned(graph_, first + width, width);
    }
    laid.whole = lanes.size();
    // Halves pay only where moves are cheap. They then beat a third lane in another domain.
    const Index in_domain = std::min(laid.whole, graph_.domain_size() / width);
    if (width % 2 != 0 || in_domain < 1 || in_domain > Branches::most_halved) return;
    if (in_domain == 1 && laid.whole > Branches::most_halved) return;

    lanes.resize(laid.whole = std::min(laid.whole, Branches::most_halved));
    laid.halves = 2 * laid.whole;
    const std::vector<Index> on_half = narrowed(laid.block, choice, width / 2);
    for (Index lane = 0; lane < laid.halves; ++lane) {
        lanes.push_back({{lanes[lane / 2].ranks.first + lane % 2 * width / 2, width / 2}, on_half});
    }
}

/// Of the tasks between the fork and the join.
Index Lanes::widest(Block block, std::span<const Index> choice) const {
    Index width = 1;
    for (Index task = block.fork + 1; task < block.join; ++task) {
        const Index own = choice[task - block.fork];
        if (own != none) width = std::max(width, graph_.width(task, own));
    }
    return width;
}

/// Wider tasks get a choice of that width which every limit that allows their own allows too.
std::vector<Index> Lanes::narrowed(Block block, std::span<const Index> choice, Index width) const {
    std::vector<Index> found(choice.begin(), choice.end());
    for (Index task = block.fork + 1; task < block.join; ++task) {
        Index& own = found[task - block.fork];
        if (own == none || graph_.width(task, own) <= width) continue;
        own = fastest(task, width, {step_.passes(task, own).amplification, infinity});
    }
    return found;
}

/// Of the allowed choices of that width, or `none`.
Index Lanes::fastest(Index task, Index width, Ceilings ceilings) const {
    std::pair<Seconds, Index> found{infinity, none};
    for (Index choice = 0; choice < graph_.choices(); ++choice) {
        const Passes& passes = step_.passes(task, choice);
        if (graph_.width(task, choice) != width || !ceilings.allow(passes)) continue;
        found = std::min(found, {passes.paced.slower(), choice});
    }
    return found.second;
}

Branches Lanes::branches_of(const Laid& laid) const {
    const auto [fork, join] = laid.block;
    const Index lanes = laid.lanes.size();
    Branches branches{laid.whole, laid.halves, laid.fork_lane, {}, {}, {}, {}};
    std::set<Index> ends;
    for (const Lane& lane : laid.lanes) ends.insert(lane.ranks.end());
    const auto strip = [&](Index rank) -> Index {
        return std::distance(ends.begin(), ends.upper_bound(rank));
    };
    for (const auto& [ranks, _] : laid.lanes) {
        branches.lanes.push_back({strip(ranks.first), strip(ranks.end())});
    }
    for (Index task = fork; task <= join; ++task) {
        branches.bucket.push_back(step_.gradients.bucket[task] - step_.gradients.bucket[fork]);
        auto& own = branches.own.emplace_back();
        for (Index lane = 0; lane < lanes && task > fork && task < join; ++lane) {
            const Index choice = laid.lanes[lane].choice[task - fork];
            const Index first = laid.lanes[lane].ranks.first;
            const bool can_run =
                choice != none && graph_.allows({first, graph_.width(task, choice)});
            own[lane] = can_run ? step_.passes(task, choice).paced : Paced::never();
        }
    }
    for (Index edge = graph_.first_input(fork + 1); edge < graph_.first_input(join + 1); ++edge) {
        const Index src = graph_.src(edge) - fork, dst = graph_.dst(edge) - fork;
        auto& move = branches.edges.emplace_back(src, dst, step_.gradients.returns[edge] != 0).move;
        for (Index from = 0; from < lanes; ++from) {
            for (Index to = 0; to < lanes; ++to) {
                const Lane &made = laid.lanes[from], &read = laid.lanes[to];
                if (made.choice[src] == none || read.choice[dst] == none) continue;
                const Seconds both = graph_.transfer(edge, made.choice[src], made.ranks.first,
                                                     read.choice[dst], read.ranks.first);
                move[from * Branches::most_lanes + to] = step_.one_way(edge, both);
            }
        }
    }
    return branches;
}

std::span<const Deal> Lanes::deals(const Laid& laid, bool swaps) {
    const Index join_lane = laid.join_lane != 0 ? laid.join_lane : swaps;
    return laid.dealt->second.deals(laid.dealt->first, join_lane, work_);
}

/// Whether any of its tasks may have this choice.
bool Lanes::is_allowed(Block block, Index choice, Ceilings ceilings) const {
    const auto allows = [&](Index task) { return ceilings.allow(step_.passes(task, choice)); };
    return std::ranges::any_of(std::views::iota(block.fork + 1, block.join), allows);
}

Paced Lanes::in_a_row(Block block, Index choice) const {
    Paced sum{};
    for (Index task = block.fork + 1; task < block.join; ++task) {
        sum += step_.passes(task, choice).paced;
    }
    return sum;
}

}  // namespace shardwright::burst
