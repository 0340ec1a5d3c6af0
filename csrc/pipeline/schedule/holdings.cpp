#include "pipeline/schedule/holdings.hpp"

#include <algorithm>

namespace shardwright::pipeline {
namespace {

/// A forward, an input gradient and a weight gradient of each of a V's two chunks.
constexpr std::size_t longest_pattern = 6;

bool holds_alike(const Op& a, const Op& b) { return a.work == b.work && a.chunk == b.chunk; }

void count_only(std::span<const Op> pattern, Index times, Holdings& holdings) {
    for (const Op& op : pattern) {
        if (!holdings.empty()) {
            Holding& last = holdings.back();
            if (!last.may_peak && last.work == op.work && last.chunk == op.chunk) {
                last.passes += times;
                continue;
            }
        }
        holdings.push_back({op.chunk, times, op.work, false});
    }
}

void watch(std::span<const Op> ops, Holdings& holdings) {
    for (const Op& op : ops) holdings.push_back({op.chunk, 1, op.work, true});
}

/// Adds the pattern that `ops` start with and its repeats, or else one pass. Returns how many.
std::size_t append_run(std::span<const Op> ops, Holdings& holdings) {
    for (std::size_t length = 1; length <= longest_pattern && 4 * length <= ops.size(); ++length) {
        std::size_t end = length;
        while (end < ops.size() && holds_alike(ops[end], ops[end - length])) ++end;
        if (end < 4 * length) continue;
        const auto pattern = ops.first(length);
        watch(pattern, holdings);
        count_only(pattern, Index(end / length) - 2, holdings);
        watch(pattern, holdings);
        return end / length * length;
    }
    watch(ops.first(1), holdings);
    return 1;
}

void append(std::span<const Op> ops, Holdings& holdings) {
    while (!ops.empty()) ops = ops.subspan(append_run(ops, holdings));
}

/// With whole backwards and no short last round, the end of the step is the steady state without
/// its forwards. So it holds less.
std::span<const Op> up_to_fullest(const Schedule& schedule, Index rank) {
    const std::span<const Op> ops = schedule.ops[rank];
    if (schedule.steady.size() != 1 || ops.back().work != Work::backward) return ops;
    const auto [first, end, length] = schedule.steady.front()[rank];
    const bool is_even =
        schedule.chunks() == schedule.ranks() || schedule.micro_batches % schedule.period == 0;
    return is_even && first + length <= end ? ops.first(first + length) : ops;
}

}  // namespace

std::vector<Holdings> holdings_of(const Schedule& schedule, Index growing_laps) {
    std::vector<Holdings> ranks;
    Holdings holdings;
    for (Index rank = 0; rank < schedule.ranks(); ++rank) {
        const std::span<const Op> ops = up_to_fullest(schedule, rank);
        Index done = 0;
        for (std::size_t phase = 0; growing_laps > 1 && phase < schedule.steady.size(); ++phase) {
            const auto [first, end, length] = schedule.steady[phase][rank];
            append(ops.subspan(done, first + length - done), holdings);
            count_only(ops.subspan(first, length), growing_laps - 2, holdings);
            done = first;
        }
        append(ops.subspan(done), holdings);
        ranks.push_back(holdings);
        holdings.clear();
    }
    return ranks;
}

std::vector<Index> most_in_flight(std::span<const Holdings> ranks, Index chunks) {
    const auto change = [](const Holding& holding) {
        if (holding.work == Work::weight_gradient) return 0;
        return holding.work == Work::forward ? holding.passes : -holding.passes;
    };
    std::vector<Index> in_flight(chunks);
    for (const Holdings& own : ranks) {
        Index held = 0, most = 0;
        std::size_t until = 0;
        for (std::size_t i = 0; i < own.size(); ++i) {
            held += change(own[i]);
            if (own[i].may_peak && held > most) most = held, until = i + 1;
        }
        for (std::size_t i = 0; i < until; ++i) in_flight[own[i].chunk] += change(own[i]);
    }
    return in_flight;
}

}  // namespace shardwright::pipeline
