#include "burst/overlap/lanes.hpp"

#include <cmath>
#include <ranges>
#include <utility>

#include "burst/blocks.hpp"
#include "burst/costs.hpp"

namespace shardwright::burst {
namespace {

/// A larger block runs its branches one after another.
constexpr Index most_tasks = 200;
/// Past this many choices, the widths are chosen as if no branches ran side by side.
constexpr Index most_choices = 64;
/// A choice that is so many times slower on one lane than another is not tried on several.
constexpr double most_gain = 2.5;
/// Blocks are dealt for these. Neither pace is ever ignored, so that it can break ties.
constexpr Blend blends[] = {{0.05, 0.05}, {0.5, 0.5}, {0.95, 0.95}, {0.05, 0.95}};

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
    const Blend nearest = std::ranges::min(blends, {}, [&](Blend own) {
        return std::hypot(own.forward_host - blend.forward_host,
                          own.backward_host - blend.backward_host);
    });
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
            const Laid& laid = lay(at, std::vector<Index>(block.size() + 2, choice));
            if (!laid.dealt) continue;
            const Seconds before = blend.both(row[choice]);
            const Seconds after = blend.both(deal(laid, {nearest, 0}).time);
            for (Index task = block.fork + 1; task < block.join && after < before; ++task) {
                share[task * choices + choice] = after / before;
            }
        }
    }
    return share;
}

Placement Lanes::side_by_side(Placement placement) {
    std::vector<Laid> blocks;
    std::vector<bool> is_dealt(graph_.tasks()), is_entered(graph_.tasks());
    for (std::size_t at = 0; at < blocks_.size(); ++at) {
        const auto [fork, join] = blocks_[at];
        const Laid& laid = lay(at, std::span(placement.choice).subspan(fork, join - fork + 1));
        if (!laid.dealt) continue;
        if (!blocks.empty() && blocks.back().block.join == fork && laid.whole > 1) {
            const Index second = laid.first_rank[1];
            blocks.back().can_swap = blocks.back().whole > 1 &&
                                     blocks.back().first_rank[1] == second &&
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

    // A pass takes the longer of two sums over the blocks, so each one's best depends on the rest.
    std::vector<Pick> picks(blocks.size(), {blends[1], 0});
    Seconds least = step_of(blocks, picks, others);
    for (bool again = true; std::exchange(again, false);) {
        for (std::size_t at = 0; at < blocks.size(); ++at) {
            for (Blend blend : blends) {
                for (Index swaps = 0; swaps <= blocks[at].can_swap; ++swaps) {
                    std::vector<Pick> tried = picks;
                    tried[at] = {blend, swaps};
                    const Seconds step = step_of(blocks, tried, others);
                    if (!improves(step, least)) continue;
                    least = step;
                    picks = tried;
                    again = true;
                }
            }
        }
    }

    Index swapped = 0;
    for (std::size_t at = 0; at < blocks.size(); swapped ^= picks[at++].swaps) {
        const Deal& own = deal(blocks[at], picks[at]);
        const Index fork = blocks[at].block.fork;
        for (std::size_t task = 1; task < own.lane.size(); ++task) {
            const Index lane = swapped ? blocks[at].swapped(own.lane[task]) : own.lane[task];
            placement.choice[fork + task] = blocks[at].choice(task, lane);
            placement.first[fork + task] = blocks[at].first_rank[lane];
            placement.order[fork + task] = fork + own.order[task];
        }
    }
    return placement;
}

const Lanes::Laid& Lanes::lay(std::size_t at, std::span<const Index> choice) {
    const Block block = blocks_[at];
    const auto [known, is_new] = laid_[at].try_emplace({choice.begin(), choice.end()});
    Laid& laid = known->second;
    if (!is_new) return laid;
    laid.block = block;
    laid.on_whole = known->first;
    find_lanes(laid);
    if (laid.first_rank.size() > 1) {
        laid.dealt = &*dealers_.of_block.try_emplace(branches_of(laid)).first;
    }
    return laid;
}

void Lanes::find_lanes(Laid& laid) const {
    const auto [fork, join] = laid.block;
    std::vector<Index>& firsts = laid.first_rank;
    Index width = 1;
    for (Index task = fork + 1; task < join; ++task) {
        width = std::max(width, graph_.width(task, laid.on_whole[task - fork]));
    }
    for (Index first = 0; std::ssize(firsts) < Branches::most_whole && first + width <= room_;) {
        firsts.push_back(first);
        first = aligned(graph_, first + width, width);
    }
    laid.whole = firsts.size();
    // Halves pay only where moves are cheap. They then beat a third lane in another domain.
    const Index in_domain = std::min(laid.whole, graph_.domain_size() / width);
    if (width % 2 != 0 || in_domain < 1 || in_domain > Branches::most_halved) return;
    if (in_domain == 1 && laid.whole > Branches::most_halved) return;

    firsts.resize(laid.whole = std::min(laid.whole, Branches::most_halved));
    for (Index lane = 0; lane < laid.whole; ++lane) {
        firsts.insert(firsts.end(), {firsts[lane], firsts[lane] + width / 2});
    }
    laid.on_half = laid.on_whole;
    for (Index task = fork + 1; task < join; ++task) {
        laid.on_half[task - fork] = narrower(task, laid.on_whole[task - fork], width / 2);
    }
}

/// The fastest choice of that width which every limit that allows `choice` allows too.
Index Lanes::narrower(Index task, Index choice, Index width) const {
    if (graph_.width(task, choice) <= width) return choice;
    const Ceilings ceilings{step_.passes(task, choice).amplification, infinity};
    std::pair<Seconds, Index> fastest{infinity, none};
    for (Index other = 0; other < graph_.choices(); ++other) {
        const Passes& passes = step_.passes(task, other);
        if (graph_.width(task, other) != width || !ceilings.allow(passes)) continue;
        fastest = std::min(fastest, {passes.paced.slower(), other});
    }
    return fastest.second;
}

Branches Lanes::branches_of(const Laid& laid) const {
    const auto [fork, join] = laid.block;
    const std::vector<Index>& firsts = laid.first_rank;
    Branches branches{laid.whole, Index(firsts.size()), {}, {}, {}};
    for (Index task = fork; task <= join; ++task) {
        branches.bucket.push_back(step_.gradients.bucket[task] - step_.gradients.bucket[fork]);
        auto& own = branches.own.emplace_back();
        for (Index lane = 0; lane < branches.lanes && task > fork && task < join; ++lane) {
            const Index choice = laid.choice(task - fork, lane);
            const bool can_run =
                choice != none && graph_.allows({firsts[lane], graph_.width(task, choice)});
            own[lane] = can_run ? step_.passes(task, choice).paced : Paced::never();
        }
    }
    for (Index edge = graph_.first_input(fork + 1); edge < graph_.first_input(join + 1); ++edge) {
        const Index src = graph_.src(edge) - fork, dst = graph_.dst(edge) - fork;
        auto& move = branches.edges.emplace_back(src, dst, step_.gradients.returns[edge] != 0).move;
        for (Index from = 0; from < branches.lanes; ++from) {
            for (Index to = 0; to < branches.lanes; ++to) {
                const Index made = laid.choice(src, from), read = laid.choice(dst, to);
                if (made == none || read == none) continue;
                move[from * Branches::most_lanes + to] = step_.one_way(
                    edge, graph_.transfer(edge, made, firsts[from], read, firsts[to]));
            }
        }
    }
    return branches;
}

const Deal& Lanes::deal(const Laid& laid, Pick pick) {
    return laid.dealt->second.deal(laid.dealt->first, pick.blend, pick.swaps, work_);
}

/// A block that cannot swap lanes freely is first made to end on the first.
Seconds Lanes::step_of(std::span<const Laid> blocks, std::span<Pick> picks, Paced total) {
    Index swapped = 0;
    for (std::size_t at = 0; at < blocks.size(); swapped ^= picks[at++].swaps) {
        if (!blocks[at].can_swap) picks[at].swaps = swapped;
        total += deal(blocks[at], picks[at]).time;
    }
    work_.spend(16 * blocks.size());
    return total.slower();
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
