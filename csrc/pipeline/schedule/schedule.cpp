#include "pipeline/schedule/schedule.hpp"

#include <algorithm>
#include <string_view>

#include "common/errors.hpp"

namespace shardwright::pipeline {
namespace {

/// A rank's passes of one kind: `group` micro-batches go through each of its chunks in turn.
/// Chunks are dealt to ranks like cards, and backward visits them in reverse.
std::vector<Op> looped(Work work, Shape shape, Index rank, Index group) {
    std::vector<Op> ops;
    ops.reserve(shape.virtual_stages * shape.micro_batches);
    for (Index first = 0; first < shape.micro_batches; first += group) {
        for (Index turn = 0; turn < shape.virtual_stages; ++turn) {
            const Index round = work == Work::forward ? turn : shape.virtual_stages - 1 - turn;
            for (Index i = first; i < std::min(first + group, shape.micro_batches); ++i) {
                ops.push_back({work, round * shape.ranks + rank, i});
            }
        }
    }
    return ops;
}

/// How a rank of a looped schedule starts.
struct WarmUp {
    Index group;     ///< micro-batches that go through each chunk together
    Index forwards;  ///< before the first that is followed by a backward
};

/// Warm-up forwards, then one forward and one backward in turn, then the remaining backwards.
std::vector<Op> alternate(Shape shape, Index rank, WarmUp start) {
    const auto [group, warm_up] = start;
    const auto forwards = looped(Work::forward, shape, rank, group);
    const auto backwards = looped(Work::backward, shape, rank, group);
    const auto ahead = std::min<std::ptrdiff_t>(warm_up, std::ssize(forwards));

    std::vector<Op> ops;
    ops.reserve(2 * forwards.size());
    ops.insert(ops.end(), forwards.begin(), forwards.begin() + ahead);
    for (std::size_t i = ahead; i < forwards.size(); ++i) {
        ops.push_back(forwards[i]);
        ops.push_back(backwards[i - ahead]);
    }
    ops.insert(ops.end(), backwards.end() - ahead, backwards.end());
    return ops;
}

/// Splits each backward, and holds its weight gradient back for `lag` more of them.
std::vector<Op> postpone_weights(const std::vector<Op>& whole, Index lag) {
    std::vector<Op> ops;
    ops.reserve(whole.size() * 3 / 2);
    std::vector<Op> owed;
    std::size_t repaid = 0;
    for (const Op& op : whole) {
        if (op.work == Work::forward) {
            ops.push_back(op);
            continue;
        }
        ops.push_back({Work::input_gradient, op.chunk, op.micro_batch});
        owed.push_back({Work::weight_gradient, op.chunk, op.micro_batch});
        if (std::ssize(owed) > lag) ops.push_back(owed[repaid++]);
    }
    ops.insert(ops.end(), owed.begin() + repaid, owed.end());
    return ops;
}

/// Spells the order of a rank that holds one chunk on the way down a V and one on the way up.
///
/// F, B, I and W are the down chunk's next pass of that kind, and f, b, i and w the up chunk's.
/// `*` is the oldest weight gradient owed by either, and `&` pairs a forward with the pass after
/// it. Micro-batches past the last are left out.
class VOrder {
  public:
    VOrder(Shape shape, Index rank) : shape_(shape), rank_(rank) {
        ops_.reserve(std::size_t{6} * shape.micro_batches);
    }

    VOrder& repeat(Index times, std::string_view letters) {
        for (Index i = 0; i < times; ++i) {
            for (char letter : letters) {
                if (letter == '&') {
                    ops_.back().paired = true;
                } else {
                    add(letter);
                }
            }
        }
        return *this;
    }

    std::vector<Op> done() { return std::move(ops_); }

  private:
    void add(char letter) {
        const bool up = letter >= 'a';
        const auto work = Work(std::string_view("FBIWfbiw").find(letter) % 4);
        Op op{work, up ? shape_.chunks() - 1 - rank_ : rank_, 0};
        if (letter == '*' || work == Work::weight_gradient) {
            const auto oldest =
                letter == '*' ? owed_.begin() : std::ranges::find(owed_, op.chunk, &Op::chunk);
            op = *oldest;
            owed_.erase(oldest);
        } else {
            op.micro_batch = (work == Work::forward ? forwards_ : backwards_)[up]++;
        }
        if (op.work == Work::input_gradient) {
            owed_.push_back({Work::weight_gradient, op.chunk, op.micro_batch});
        }
        if (op.micro_batch < shape_.micro_batches) ops_.push_back(op);
    }

    Shape shape_;
    Index rank_;
    Index forwards_[2] = {}, backwards_[2] = {};
    std::vector<Op> owed_;
    std::vector<Op> ops_;
};

/// Interleaved schedules send the micro-batches round in equal groups, of at least one a rank.
Index rounds(Shape shape) { return std::max(shape.micro_batches / shape.ranks, 1); }

/// If they cannot be equal, Megatron lets the last be smaller, but not below one a rank.
Index group_size(Shape shape) {
    const Index all = shape.micro_batches;
    Index group = (all - 1) / rounds(shape) + 1;
    while (all % group != 0 && all % group < shape.ranks) ++group;
    return group;
}

WarmUp warm_up(ScheduleKind kind, Shape shape, Index period, Index rank) {
    using enum ScheduleKind;
    const Index below = shape.ranks - 1 - rank, all = shape.micro_batches;
    // Huang et al. 2019: every forward, then every backward.
    if (kind == gpipe || kind == looped_bfs) return {all, all * shape.virtual_stages};
    // Narayanan et al. 2021, figure 4, top and then bottom.
    if (kind == one_f_one_b || kind == zb1p) return {all, below};
    return {period, (kind == interleaved ? 2 : 1) * below + (shape.virtual_stages - 1) * period};
}

/// Lamy-Poirier 2023: every forward, chunk by chunk, then the same backwards.
std::vector<Op> looped_bfs(Shape shape, Index rank) {
    std::vector<Op> ops = looped(Work::forward, shape, rank, shape.micro_batches);
    for (std::size_t i = ops.size(); i-- > 0;) {
        ops.push_back({Work::backward, ops[i].chunk, ops[i].micro_batch});
    }
    return ops;
}

/// Qi et al. 2024, section 6.
std::vector<Op> zbv(Shape shape, Index rank) {
    const Index below = shape.ranks - rank;
    const Index steady = std::max(shape.micro_batches - shape.ranks, shape.ranks - 1);
    VOrder order(shape, rank);
    order.repeat(2 * below - 1, "F").repeat(rank, "fF").repeat(below, "fiw");
    order.repeat(steady, "FIWfiw");
    return order.repeat(rank, "Ii").repeat(below, "IW").repeat(rank, "w").repeat(rank, "W").done();
}

/// DeepSeek-AI 2024's DualPipe, cut in half.
std::vector<Op> dualpipev(Shape shape, Index rank) {
    const Index below = shape.ranks - 1 - rank;
    VOrder order(shape, rank);
    order.repeat(2 * below, "F").repeat(rank + 1, "Ff").repeat(below, "iwf");
    order.repeat(1, below > 0 ? "F&bf&B" : "Fbf&B");
    order.repeat(shape.micro_batches - shape.chunks() + rank, "F&bf&B").repeat(below, "bf&B");
    order.repeat((rank + 1) / 2, "bB").repeat(rank % 2 == 0, "bI").repeat((rank + 1) / 2, "iI");
    return order.repeat(below, "*I").repeat(rank + 1, "*").done();
}

std::vector<Op> order_of(ScheduleKind kind, Shape shape, Index period, Index rank) {
    if (kind == ScheduleKind::looped_bfs) return looped_bfs(shape, rank);
    if (kind == ScheduleKind::zbv) return zbv(shape, rank);
    if (kind == ScheduleKind::dualpipev) return dualpipev(shape, rank);
    std::vector<Op> ops = alternate(shape, rank, warm_up(kind, shape, period, rank));
    // Qi et al. 2024, ZB-H1: later ranks keep weight gradients to fill the drain.
    return kind < ScheduleKind::zb1p ? ops : postpone_weights(ops, rank);
}

/// A rank's steady stretches. They start after each chunk's first forward.
std::vector<Steady> steady_stretches(ScheduleKind kind, Shape shape, Index period, Index rank) {
    using enum ScheduleKind;
    const Index all = shape.micro_batches, below = shape.ranks - 1 - rank;
    const auto repeats = [&](Index first, Index times, Index passes) {
        return Steady{first, first + times * passes, period * shape.virtual_stages * passes};
    };
    if (kind == looped_bfs) return {};
    if (kind == gpipe) return {repeats(1, all - 1, 1), repeats(all, all - 1, 1)};
    if (kind == zbv)
        return {repeats(5 * below + 2 * rank + 4, 2 * (all - shape.chunks() + rank + 1), 3)};
    if (kind == dualpipev)
        return {repeats(5 * below + 2 * rank + 6, 2 * (all - shape.chunks() + rank), 2)};

    const auto [group, ahead] = warm_up(kind, shape, period, rank);
    const Index in_turn = all / group * group * shape.virtual_stages - ahead;
    Steady steady =
        kind < zb1p ? repeats(ahead, in_turn, 2) : repeats(ahead + 2 * rank, in_turn - rank, 3);
    ++steady.first;
    return {steady};
}

}  // namespace

std::string name_of(const Op& op) {
    return std::to_string(op.chunk) + "FBIW"[Index(op.work)] + std::to_string(op.micro_batch);
}

bool exists(ScheduleKind kind, Shape shape) {
    const auto [ranks, virtual_stages, micro_batches] = shape;
    using enum ScheduleKind;
    switch (kind) {
        case gpipe:
        case one_f_one_b:
            return virtual_stages == 1;
        case zb1p:
            return virtual_stages == 1 && ranks > 1;
        case interleaved_zb:
            return virtual_stages > 1 && micro_batches % rounds(shape) == 0;
        case interleaved:
        case looped_bfs:
            return virtual_stages > 1;
        case zbv:
            return virtual_stages == 2;
        case dualpipev:
            return virtual_stages == 2 && micro_batches >= shape.chunks();
        case automatic:
        case custom:
            return true;
    }
    return false;
}

void check(ScheduleKind kind, Shape shape) {
    const auto [ranks, virtual_stages, micro_batches] = shape;
    if (ranks < 1 || virtual_stages < 1 || micro_batches < 1 ||
        std::int64_t{ranks} * virtual_stages > max_chunks ||
        std::int64_t{shape.chunks()} * micro_batches > max_passes) {
        reject("a pipeline of ", ranks, " ranks, ", virtual_stages, " virtual stages and ",
               micro_batches, " micro-batches must have from 1 to ", max_chunks,
               " chunks and at most ", max_passes, " forward passes");
    }
    if (!exists(kind, shape)) {
        reject("schedule ", Index(kind), " cannot run ", micro_batches, " micro-batches on ", ranks,
               " ranks with ", virtual_stages, " virtual stages");
    }
}

std::vector<Index> deal_chunks(ScheduleKind kind, Shape shape) {
    const bool in_a_v = kind == ScheduleKind::zbv || kind == ScheduleKind::dualpipev;
    std::vector<Index> ranks(shape.chunks());
    for (Index chunk = 0; chunk < shape.chunks(); ++chunk)
        ranks[chunk] = in_a_v ? std::min(chunk, shape.chunks() - 1 - chunk) : chunk % shape.ranks;
    return ranks;
}

/// The others repeat with every micro-batch, but their times seldom do before `ranks` of them.
Index period_of(ScheduleKind kind, Shape shape) {
    const bool in_groups =
        kind == ScheduleKind::interleaved || kind == ScheduleKind::interleaved_zb;
    return in_groups ? group_size(shape) : shape.ranks;
}

Index fewest_with_a_period(ScheduleKind kind, Shape shape) {
    if (kind == ScheduleKind::looped_bfs) return 0;
    const Index period = period_of(kind, shape);
    const Index periods = kind <= ScheduleKind::one_f_one_b ? 2 : kind < ScheduleKind::zbv ? 3 : 4;
    const Index fewest = periods * period + shape.micro_batches % period;
    return fewest <= shape.micro_batches ? fewest : 0;
}

Schedule make_schedule(ScheduleKind kind, Shape shape, Index period) {
    Schedule schedule{shape.micro_batches, deal_chunks(kind, shape), {}, period};
    for (Index rank = 0; rank < shape.ranks; ++rank) {
        schedule.ops.push_back(order_of(kind, shape, period, rank));
        const std::vector<Steady> own = steady_stretches(kind, shape, period, rank);
        schedule.steady.resize(own.size());
        for (std::size_t phase = 0; phase < own.size(); ++phase)
            schedule.steady[phase].push_back(own[phase]);
    }
    return schedule;
}

std::vector<Index> forwards_before_backward(ScheduleKind kind, Shape shape) {
    std::vector<Index> counts(shape.chunks());
    const Index period = period_of(kind, shape);
    for (Index rank = 0; rank < shape.ranks; ++rank) {
        const auto [group, ahead] = warm_up(kind, shape, period, rank);
        const Index round = group * shape.virtual_stages;
        const Index all = std::min(ahead + 1, shape.micro_batches * shape.virtual_stages);
        const Index done = all / round * group, next = std::min(group, shape.micro_batches - done);
        for (Index turn = 0; turn < shape.virtual_stages; ++turn) {
            counts[turn * shape.ranks + rank] =
                done + std::clamp(all % round - turn * next, 0, next);
        }
    }
    return counts;
}

void drop_backward(Schedule& schedule) {
    schedule.steady.resize(std::min<std::size_t>(schedule.steady.size(), 1));
    for (Index rank = 0; rank < schedule.ranks(); ++rank) {
        auto& ops = schedule.ops[rank];
        const auto forwards_before = [&](Index end) {
            const auto last = ops.begin() + std::clamp(end, 0, Index(ops.size()));
            return Index(std::ranges::count(ops.begin(), last, Work::forward, &Op::work));
        };
        for (auto& phase : schedule.steady) {
            const Index length = schedule.period * (schedule.chunks() / schedule.ranks());
            phase[rank] = {forwards_before(phase[rank].first), forwards_before(phase[rank].end),
                           length};
        }
        std::erase_if(ops, [](const Op& op) { return op.work != Work::forward; });
        for (Op& op : ops) op.paired = false;
    }
}

}  // namespace shardwright::pipeline
