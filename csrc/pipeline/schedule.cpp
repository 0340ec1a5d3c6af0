#include "pipeline/schedule.hpp"

#include <algorithm>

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
            for (Index i = first; i < first + group; ++i) {
                ops.push_back({work, round * shape.ranks + rank, i});
            }
        }
    }
    return ops;
}

/// Warm-up forwards, then one forward and one backward in turn, then the remaining backwards.
std::vector<Op> alternate(Shape shape, Index rank, Index group, Index warm_up) {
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

/// Huang et al. 2019: every forward, then every backward.
std::vector<Op> gpipe(Shape shape, Index rank) {
    return alternate(shape, rank, shape.micro_batches, shape.micro_batches);
}

/// Narayanan et al. 2021, figure 4, top.
std::vector<Op> one_f_one_b(Shape shape, Index rank) {
    return alternate(shape, rank, shape.micro_batches, shape.ranks - 1 - rank);
}

/// Narayanan et al. 2021, figure 4, bottom.
std::vector<Op> interleaved(Shape shape, Index rank) {
    const Index warm_up = 2 * (shape.ranks - 1 - rank) + (shape.virtual_stages - 1) * shape.ranks;
    return alternate(shape, rank, shape.ranks, warm_up);
}

constexpr std::vector<Op> (*rank_orders[])(Shape, Index) = {gpipe, one_f_one_b, interleaved};
static_assert(std::size(rank_orders) == std::size_t(ScheduleKind::count));

}  // namespace

void check(ScheduleKind kind, Shape shape) {
    if (Index(kind) < 0 || kind >= ScheduleKind::count)
        reject("there is no schedule ", Index(kind));
    const auto [ranks, virtual_stages, micro_batches] = shape;
    if (ranks < 1 || virtual_stages < 1 || micro_batches < 1 ||
        std::int64_t{ranks} * virtual_stages > max_chunks ||
        std::int64_t{shape.chunks()} * micro_batches > max_passes) {
        reject("a pipeline of ", ranks, " ranks, ", virtual_stages, " virtual stages and ",
               micro_batches, " micro-batches must have from 1 to ", max_chunks,
               " chunks and at most ", max_passes, " forward passes");
    }
    if (kind == ScheduleKind::interleaved ? micro_batches % ranks != 0 : virtual_stages != 1) {
        reject("schedule ", Index(kind), " cannot run ", micro_batches, " micro-batches on ", ranks,
               " ranks with ", virtual_stages, " virtual stages");
    }
}

Schedule make_schedule(ScheduleKind kind, Shape shape) {
    Schedule schedule{shape.micro_batches, std::vector<Index>(shape.chunks()), {}};
    for (Index rank = 0; rank < shape.ranks; ++rank) {
        schedule.ops.push_back(rank_orders[Index(kind)](shape, rank));
        for (const Op& op : schedule.ops.back()) schedule.rank_of_chunk[op.chunk] = rank;
    }
    return schedule;
}

void drop_backward(Schedule& schedule) {
    for (auto& ops : schedule.ops) {
        std::erase_if(ops, [](const Op& op) { return op.work != Work::forward; });
    }
}

}  // namespace shardwright::pipeline
