#include "pipeline/search/model_totals.hpp"

#include <cmath>

namespace shardwright::pipeline {

template <class Figures>
auto ModelTotals::add_up(Index setting, Figures figures) const {
    decltype(figures(Costs{}, 0)) sums = {};
    for (Index unit = 0; unit < tables_.units; ++unit) {
        auto least = figures(tables_.costs(setting, 0), unit);
        for (Index kind = 1; kind < tables_.gpu_kinds; ++kind) {
            std::ranges::transform(least, figures(tables_.costs(setting, kind), unit),
                                   least.begin(), std::ranges::min);
        }
        for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += copies_[unit] * least[i];
    }
    return sums;
}

ModelTotals::ModelTotals(const Job& job)
    : tables_(job.tables),
      trains_(!job.forward_only),
      copies_(tables_.units),
      compute_(tables_.gpu_kinds == 1 ? std::ssize(tables_.compute_steps) : tables_.settings()),
      state_(tables_.gpu_kinds == 1 ? std::ssize(tables_.state_steps) : tables_.settings()) {
    copies_[embedding_unit] = copies_[head_unit] = 1;
    for (Index unit : tables_.layer_unit) ++copies_[unit];
    for (Index setting = 0; setting < tables_.settings(); ++setting) {
        const auto [a, b] = rows_of(setting);
        if (compute_[a].passes < 0) compute_[a] = sum_compute(setting);
        if (state_[b].packing < 0) state_[b] = sum_state(setting);
    }
}

ModelTotals::Compute ModelTotals::sum_compute(Index setting) const {
    Compute sums;
    double serial = 1;
    for (Index kind = 0; kind < tables_.gpu_kinds; ++kind) {
        const ComputeStep& step = *tables_.costs(setting, kind).compute_step;
        sums.handoffs = std::min(sums.handoffs, (1 + trains_) * step.handoff);
        sums.overhead = std::min(sums.overhead, step.overhead);
        sums.limit = std::max(sums.limit, step.memory_limit);
        serial = std::min(serial, step.host_serial);
    }
    const auto [forward, backward, host_forward, host_backward,
                saved] = add_up(setting, [](const Costs& costs, Index unit) {
        const auto figures = [](const ComputeCost& c) {
            return std::array{c.forward, c.input_gradient + c.weight_gradient, c.host_forward,
                              c.host_backward, c.activations};
        };
        auto least = figures(costs.compute[unit]);
        std::ranges::transform(least, figures(costs.plain[unit]), least.begin(), std::ranges::min);
        return least;
    });
    // max + serial × min is convex in (host, device), so summing first can only lower it.
    const auto paced = [&](Seconds host, Seconds device) {
        return std::max(host, device) + serial * std::min(host, device);
    };
    sums.passes = paced(host_forward, forward) + trains_ * paced(host_backward, backward);
    sums.saved = saved;
    return sums;
}

ModelTotals::State ModelTotals::sum_state(Index setting) const {
    Seconds spared = 0;
    const auto [packing, traffic, once, late, held] =
        add_up(setting, [&](const Costs& costs, Index unit) {
            const StateCost& s = costs.state[unit];
            const Seconds regather = s.keeps_copy > 0 ? 0 : s.backward_gather;
            if (costs.state_step->keeps_last_block > 0 && unit >= first_block_unit)
                spared = std::max(spared, regather);
            return std::array{
                s.forward_unpack + trains_ * s.pack, s.forward_gather + regather + s.reduce,
                s.first_gather + s.last_reduce, s.late_reduce + s.optimizer + s.late_gather,
                s.weights + s.gradients + s.optimizer_state};
        });
    return {packing, trains_ * traffic, trains_ * once, late, spared, held};
}

/// With one chunk a rank and whole backwards, a rank has the step, less one trip through the ranks
/// before it, for all of its micro-batches. Summed over the ranks, that is a geometric series.
ModelTotals::Spread::Spread(const Job& job, const Pipeline& pipeline, double reach)
    : chunks(pipeline.shape.chunks()),
      micro_batches(pipeline.shape.micro_batches),
      share(1.0 / pipeline.shape.ranks) {
    if (job.forward_only || pipeline.kind > ScheduleKind::looped_bfs) return;
    const double layers = job.tables.layers();
    const double fill = (pipeline.shape.ranks - 1) * std::floor(layers / chunks) / layers;
    if (pipeline.rank_kinds == same_gpus) trips = (micro_batches * share + fill) / reach;
    if (pipeline.kind <= ScheduleKind::one_f_one_b)
        trips = std::max(trips, 1 / (1 - std::pow(1 - 1 / micro_batches, chunks)));
}

}  // namespace shardwright::pipeline
