#include "pipeline/schedule/custom.hpp"

#include <algorithm>

#include "common/errors.hpp"

namespace shardwright::pipeline {
namespace {

constexpr unsigned bit(Work work) { return 1u << Index(work); }

Op checked_op(const ListedOp& row, Shape shape) {
    const auto within = [](Index value, Index end) { return value >= 0 && value < end; };
    if (!within(row.rank, shape.ranks) || !within(row.work, Index(Work::weight_gradient) + 1) ||
        !within(row.chunk, shape.chunks()) || !within(row.micro_batch, shape.micro_batches)) {
        reject("rank ", row.rank, " has work ", row.work, " on stage ", row.chunk,
               " and micro-batch ", row.micro_batch, ", which is outside the pipeline");
    }
    Op op{Work(row.work), row.chunk, row.micro_batch};
    op.paired = row.paired != 0;
    return op;
}

void check_pairs(std::span<const Op> ops) {
    for (std::size_t i = 0; i < ops.size(); ++i) {
        if (!ops[i].paired) continue;
        const Work second = i + 1 < ops.size() ? ops[i + 1].work : Work::forward;
        if (ops[i].work != Work::forward || second == Work::forward ||
            second == Work::weight_gradient) {
            reject(name_of(ops[i]), " opens an overlap, which must hold an F and then a B or an I");
        }
    }
}

/// `works` has a bit for each pass of one micro-batch through one chunk.
void check_complete(unsigned works, Index chunk, Index micro_batch, bool trains) {
    const auto name = [&](Work work) { return name_of({work, chunk, micro_batch}); };
    const auto has = [&](Work work) { return (works & bit(work)) != 0; };
    using enum Work;
    if (!has(forward)) reject(name(forward), " is missing; each stage must run every micro-batch");
    const Work half = has(input_gradient) ? input_gradient : weight_gradient;
    if (has(backward) && has(half)) {
        reject(name(backward), " and ", name(half), " both appear; keep either B, or I and W");
    }
    if (has(input_gradient) != has(weight_gradient)) {
        reject(name(half == input_gradient ? weight_gradient : input_gradient), " is missing; ",
               name(half), " computes only one of the two gradients");
    }
    if (trains && works == bit(forward)) {
        reject(name(backward), " is missing; each forward needs a B, or an I and a W");
    }
}

}  // namespace

std::vector<ListedOp> to_list(const Schedule& schedule) {
    std::vector<ListedOp> list;
    for (Index rank = 0; rank < schedule.ranks(); ++rank) {
        for (const Op& op : schedule.ops[rank]) {
            list.push_back({rank, Index(op.work), op.chunk, op.micro_batch, op.paired});
        }
    }
    return list;
}

Schedule from_list(std::span<const ListedOp> list, Shape shape) {
    check(ScheduleKind::custom, shape);
    Schedule schedule{shape.micro_batches, std::vector<Index>(shape.chunks(), none),
                      std::vector<std::vector<Op>>(shape.ranks)};
    std::vector<std::uint8_t> works(std::size_t(shape.chunks()) * shape.micro_batches);
    bool trains = false;
    for (const ListedOp row : list) {
        const Op op = checked_op(row, shape);
        Index& owner = schedule.rank_of_chunk[op.chunk];
        if (owner != none && owner != row.rank) {
            reject(name_of(op), " is on rank ", row.rank, ", but stage ", op.chunk, " is on rank ",
                   owner, "; keep each stage on one rank");
        }
        owner = row.rank;
        auto& seen = works[op.chunk * shape.micro_batches + op.micro_batch];
        if (seen & bit(op.work)) reject(name_of(op), " appears twice; remove one");
        seen |= bit(op.work);
        trains |= op.work != Work::forward;
        schedule.ops[row.rank].push_back(op);
    }
    for (Index i = 0; i < std::ssize(works); ++i) {
        check_complete(works[i], i / shape.micro_batches, i % shape.micro_batches, trains);
    }
    for (Index rank = 0; rank < shape.ranks; ++rank) {
        if (schedule.ops[rank].empty()) reject("rank ", rank, " has no pass; give it a stage");
        check_pairs(schedule.ops[rank]);
    }
    return schedule;
}

}  // namespace shardwright::pipeline
