#include "pipeline/cost/job.hpp"

#include "common/errors.hpp"

namespace shardwright::pipeline {
namespace {

void check_split(const Job& job, const Pipeline& pipeline) {
    if (pipeline.split == best_split || pipeline.split == even_split_only) return;
    if (pipeline.split < 0 || pipeline.split > std::ssize(job.splits) - pipeline.shape.chunks()) {
        reject("a pipeline's split starts at ", pipeline.split, ", outside the splits given");
    }
    std::int64_t total = 0;
    for (Index layers : job.fixed_split(pipeline)) {
        if (layers < 0) reject("a chunk has ", layers, " layers; it must have at least 0");
        total += layers;
    }
    if (total != std::ssize(job.tables.layer_unit)) {
        reject("a split has ", total, " layers; the model has ", job.tables.layer_unit.size());
    }
}

void check_rank_kinds(const Job& job, const Pipeline& pipeline) {
    if (pipeline.rank_kinds == same_gpus) return;
    if (pipeline.rank_kinds < 0 ||
        pipeline.rank_kinds > std::ssize(job.rank_kinds) - pipeline.shape.ranks) {
        reject("a pipeline's GPU kinds start at ", pipeline.rank_kinds, ", outside rank_kinds");
    }
    for (Index kind : job.rank_kinds.subspan(pipeline.rank_kinds, pipeline.shape.ranks)) {
        if (kind >= 0 && kind < job.tables.gpu_kinds) continue;
        reject("a rank has GPU kind ", kind, "; there are ", job.tables.gpu_kinds, " kinds");
    }
}

}  // namespace

Setting Job::setting_of(const Pipeline& pipeline, Index setting, Index recomputed) const {
    if (!tables.searches_blocks(setting))
        recomputed = tables.recomputed.empty() ? max_layers : tables.recomputed[setting];
    if (pipeline.rank_kinds == same_gpus) return {&tables, setting, {}, recomputed};
    const auto kinds = rank_kinds.subspan(pipeline.rank_kinds, pipeline.shape.ranks);
    return {&tables, setting, kinds, recomputed};
}

Outline Job::outline_of(const Pipeline& pipeline) const {
    if (pipeline.kind != ScheduleKind::custom) return {pipeline.kind, pipeline.shape, forward_only};
    Schedule schedule = from_list(order, pipeline.shape);
    if (forward_only) drop_backward(schedule);
    return Outline(std::move(schedule));
}

Split Job::fixed_split(const Pipeline& pipeline) const {
    const Index chunks = pipeline.shape.chunks();
    if (pipeline.split == best_split && chunks > 1) return {};
    if (pipeline.split < 0) return even_split(tables.layers(), chunks);
    const auto given = splits.subspan(pipeline.split, chunks);
    return {given.begin(), given.end()};
}

Split even_split(Index layers, Index chunks) {
    Split split(chunks, layers / chunks);
    for (Index i = 1; i <= layers % chunks; ++i) ++split[chunks - i];
    return split;
}

void check(const Job& job) {
    check(job.tables);
    for (const Pipeline& pipeline : job.pipelines) {
        check(pipeline.kind, pipeline.shape);
        if (pipeline.first_setting < 0 || pipeline.first_setting > pipeline.end_setting ||
            pipeline.end_setting > job.tables.settings()) {
            reject("a pipeline takes settings ", pipeline.first_setting, " to ",
                   pipeline.end_setting, "; there are ", job.tables.settings());
        }
        check_split(job, pipeline);
        check_rank_kinds(job, pipeline);
    }
}

}  // namespace shardwright::pipeline
