#include "pipeline/split/capacity.hpp"

#include <numeric>
#include <optional>

#include "pipeline/step/memory.hpp"

namespace shardwright::pipeline {
namespace {

/// Covers the rounding of each duration to ticks, and of the divisions here.
constexpr double margin = 1 + 1e-5;

/// How many of `size` fit in `room`.
double whole(double room, double size) {
    if (room < 0) return 0;
    return room >= size * max_layers ? max_layers : Index(room / size);
}

/// Divides only where `room` binds, which is seldom.
double at_most(double count, double room, double size) {
    return room >= count * size ? count : std::min(count, whole(room, size));
}

void lower(Capacity::Load& a, const Capacity::Load& b) {
    using std::min;
    a = {min(a.pass, b.pass),
         min(a.lead, b.lead),
         min(a.late, b.late),
         min(a.link, b.link),
         min(a.state, b.state),
         min(a.saved, b.saved),
         min(a.working, b.working),
         min(a.buffers, b.buffers),
         min(a.if_recomputed, b.if_recomputed),
         min(a.if_plain, b.if_plain)};
}

/// A rank's room for layers, where only some of them are recomputed.
/// These bounds ignore which layers those are, so that each is a sum over the layers.
class Tradeoff {
  public:
    /// At least `fewest` are, if it has so many. Each micro-batch is spared at most `most_freed`.
    Tradeoff(const Capacity::Load& least, double passes, double in_flight, double fewest,
             Bytes most_freed, Seconds room, Bytes bytes)
        : passes_(passes),
          in_flight_(in_flight),
          redo_(passes * least.if_recomputed),
          fewest_(fewest),
          bytes_(bytes + in_flight * most_freed) {
        const Bytes freed = in_flight * least.if_plain;
        if (redo_ == 0 || freed < 1) return;
        price_ = redo_ / freed;
        both_ = room + price_ * bytes;
    }

    /// How many of `count` layers, which take `time` each if none is recomputed, fit in `room`.
    double most(double count, const Capacity::Load& layer, Seconds time, Seconds room) const {
        count = std::max(at_most(count, room, time + redo_),
                         at_most(count, room - fewest_ * redo_, time));
        return at_most(at_most(count, bytes_, plain_size(layer)), both_, cost(layer, time));
    }

    /// Returns the time that recomputing them adds.
    Seconds place(double count, const Capacity::Load& layer, Seconds time) {
        bytes_ -= count * plain_size(layer);
        both_ -= count * cost(layer, time);
        const double redone = std::min(count, fewest_);
        fewest_ -= redone;
        return redone * redo_;
    }

  private:
    Bytes plain_size(const Capacity::Load& layer) const {
        return layer.state + in_flight_ * (layer.saved + layer.if_plain);
    }

    /// A layer pays in time or in memory. At the price where both cost the same, it has no way out.
    Seconds cost(const Capacity::Load& layer, Seconds time) const {
        return time + price_ * (layer.state + in_flight_ * layer.saved) +
               std::min(passes_ * layer.if_recomputed, price_ * in_flight_ * layer.if_plain);
    }

    double passes_, in_flight_;
    Seconds redo_;
    double fewest_;
    Bytes bytes_;       ///< as if no layer were recomputed
    double price_ = 0;  ///< seconds for a byte
    Seconds both_ = infinity;
};

}  // namespace

Capacity::Capacity(const Tables& tables, const Pipeline& pipeline, bool trains)
    : tables_(tables),
      shape_(pipeline.shape),
      blocking_sends_(pipeline.blocking_sends),
      trains_(trains),
      copies_(tables_.units + 1) {
    const Index spare = tables_.layers() - std::max(chunks() - 2, 0);
    least_at_first_ = std::clamp(spare, 0, tables_.leading_layers);
    end_of_filled_ = spare >= 0 ? chunks() - 1 : 0;
    copies_[embedding_unit] = copies_[head_unit] = 1;
    copies_.back() = tables_.layers();
    for (const Run& run : tables_.runs) copies_[tables_.layer_unit[run.first]] += run.layers();
}

Capacity::Capacity(const Job& job, const Pipeline& pipeline)
    : Capacity(job.tables, pipeline, !job.forward_only) {
    using enum ScheduleKind;
    looped_ = trains_ && pipeline.kind <= interleaved_zb;
    if (!looped_) {
        const Outline outline = job.outline_of(pipeline);
        trains_ = outline.trains();
        drains_ = outline.drains();
        in_flight_.assign(outline.in_flight().begin(), outline.in_flight().end());
        place(outline.rank_of_chunk());
        return;
    }
    drains_ = pipeline.kind != zb1p && pipeline.kind != interleaved_zb;
    in_flight_ = forwards_before_backward(pipeline.kind, shape_);
    place(deal_chunks(pipeline.kind, shape_));
}

Capacity::Capacity(const Job& job, const Pipeline& pipeline, std::span<const Index> rank_of_chunk)
    : Capacity(job.tables, pipeline, !job.forward_only) {
    in_flight_.assign(chunks(), 1);
    place(rank_of_chunk);
}

void Capacity::place(std::span<const Index> rank_of_chunk) {
    std::vector<Index> ends(shape_.ranks + 1);
    for (Index rank : rank_of_chunk) ++ends[rank + 1];
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    by_rank_.resize(chunks());
    for (Index chunk = 0; chunk < chunks(); ++chunk) by_rank_[ends[rank_of_chunk[chunk]]++] = chunk;

    ranks_.reserve(shape_.ranks);
    for (Index index = 0, first = 0; index < shape_.ranks; first = ends[index++]) {
        Rank rank{std::span(by_rank_).subspan(first, ends[index] - first)};
        Index fewest = std::numeric_limits<Index>::max();
        std::int64_t filled = 0;
        for (Index chunk : rank.chunks) {
            if (in_flight_[chunk] <= fewest) fewest = in_flight_[chunk], rank.lightest = chunk;
            rank.in_flight += in_flight_[chunk];
            rank.least_layers += least_layers(chunk);
            filled += std::int64_t{least_layers(chunk)} * in_flight_[chunk];
        }
        rank.surplus = double(filled - std::int64_t{rank.least_layers} * fewest);
        ranks_.push_back(rank);
        in_order_ &= rank_of_chunk[index] == index;
    }
    ranks_[rank_of_chunk.front()].has_embedding = ranks_[rank_of_chunk.back()].has_head = true;
}

/// A pass takes the larger of host + serial × device and device + serial × host. Either one is a
/// sum over its units, so the one that is larger for a block is taken for all.
Capacity::Load Capacity::load_of(const Costs& costs, Index unit, const ComputeCost& c) const {
    const ComputeCost& block = costs.compute[tables_.layer_unit.back()];
    const StateCost& s = costs.state[unit];
    const double serial = std::min(costs.compute_step->host_serial, 1.0);
    const auto paced = [&](bool host_leads, Seconds host, Seconds device) {
        return host_leads ? host + serial * device : device + serial * host;
    };
    const double overlap_cost = costs.compute_step->overlap_cost;
    const double m = shape_.micro_batches;
    const Seconds forward = paced(block.host_forward > block.forward, c.host_forward, c.forward) +
                            overlap_cost * std::min(s.forward_gather, c.forward) + s.forward_unpack;
    Load load{forward,
              forward,
              s.late_reduce,
              m * s.forward_gather + s.first_gather + s.late_reduce,
              s.weights + s.gradients + s.optimizer_state + c.inputs,
              c.activations + c.logits,
              std::max(c.outer_forward_working, c.forward_working - c.logits),
              s.buffers};
    if (m > 1) load.state += (s.keeps_copy > 0) * s.copy + std::max(s.reduced - s.merged, 0.0);
    if (!trains_) return load;

    const bool may_keep =
        s.keeps_copy > 0 || (unit >= first_block_unit && costs.state_step->keeps_last_block > 0);
    const Seconds gather = !may_keep * s.backward_gather,
                  device = c.input_gradient + c.weight_gradient;
    const Seconds beside = drains_ && looped_ ? std::min(gather + s.reduce, device)
                                              : std::min(gather, c.input_gradient) +
                                                    std::min(s.reduce, c.weight_gradient);
    const bool host_leads = block.host_backward > block.input_gradient + block.weight_gradient;
    load.pass += paced(host_leads, c.host_backward, device) + overlap_cost * beside +
                 !may_keep * s.backward_unpack + s.pack;
    load.link += m * (gather + s.reduce) + s.last_reduce;
    if (drains_) load.lead = load.pass;
    if (looped_) {
        const Bytes made = !may_keep * s.copy + drains_ * s.whole_gradient + s.shared_working;
        load.working = std::max(c.outer_working, c.working + made - c.logits);
    }
    return load;
}

Capacity::Load Capacity::load_of(const Costs& costs, Index unit) const {
    const Load recomputed = load_of(costs, unit, costs.compute[unit]);
    if (unit < first_block_unit || !setting_.recomputes_some()) return recomputed;
    const Load plain = load_of(costs, unit, costs.plain[unit]);
    Load least = recomputed;
    lower(least, plain);
    least.if_recomputed = recomputed.pass - least.pass;
    least.if_plain = plain.saved - least.saved;
    return least;
}

void Capacity::take(const Setting& setting) {
    setting_ = setting;
    most_recomputed_ = setting.recomputed == fewest_blocks ? max_layers : setting.recomputed;
    const auto units = Index(tables_.units);
    const auto kinds = Index(setting.rank_kinds.empty() ? 1 : tables_.gpu_kinds);
    loads_.resize(kinds * (units + 1));
    Seconds closing = 0;
    near_send_ = far_send_ = infinity;
    most_freed_ = 0;
    for (Index unit = 0; unit < units; ++unit) {
        Seconds lead = infinity, late = infinity;
        for (Index kind = 0; kind < kinds; ++kind) {
            const Costs costs = tables_.costs(setting.index, kind);
            lead = std::min(lead, (loads_[kind * (units + 1) + unit] = load_of(costs, unit)).lead);
            if (unit != head_unit) {
                near_send_ = std::min(near_send_, costs.compute[unit].near_send);
                far_send_ = std::min(far_send_, costs.compute[unit].far_send);
            }
            late = std::min(late, costs.state[unit].optimizer + costs.state[unit].late_gather);
        }
        closing += copies_[unit] * late;
        for (Index kind = 0; kind < kinds; ++kind) {
            Load* row = &loads_[kind * (units + 1)];
            row[unit].lead = in_order_ * lead;
            most_freed_ = std::max(most_freed_, row[unit].if_plain);
            if (unit == first_block_unit) row[units] = row[unit];
            if (unit > first_block_unit) lower(row[units], row[unit]);
        }
    }
    // The optimizer's step takes at least as long as on the mean rank.
    const Costs first = setting.on(0);
    fixed_ = closing / shape_.ranks + first.compute_step->overhead;
    const StateCost& table = first.state[embedding_unit];
    start_ = in_order_ * (table.first_gather + drains_ * (table.last_reduce + table.late_reduce));
}

double Capacity::count_splits() const {
    const double free = spare_layers();
    double count = 1;
    for (Index cuts = 1; cuts < chunks(); ++cuts) count *= (free + cuts) / cuts;
    return count;
}

[[gnu::always_inline]] inline Bytes Capacity::room_beside(const Rank& rank, const Load* loads,
                                                          Bytes memory) const {
    const Load &block = loads[tables_.units], &embedding = loads[embedding_unit],
               &head = loads[head_unit];
    Bytes working =
        shape_.virtual_stages == 1 || chunks() - 2 <= tables_.layers() ? block.working : 0;
    if (rank.has_embedding) {
        memory -= embedding.state + embedding.buffers + in_flight_.front() * embedding.saved;
        if (!looped_) working = std::min(working, embedding.working);
    }
    if (rank.has_head) {
        memory -= head.state + head.buffers + in_flight_.back() * head.saved;
        working = looped_ ? head.working : std::min(working, head.working);
    }
    return memory - working - rank.surplus * block.saved;
}

Bytes Capacity::room_for_layers(Index rank, Bytes memory) const {
    return room_beside(ranks_[rank], loads_of(rank), memory);
}

/// Each rank takes as many layers as its time, link and memory allow, and none may be left over.
///
/// With one chunk a rank, the layers come in order. More of them on early ranks delay the later
/// ones, but never by as much as they relieve them, so filling each rank in turn places the most.
/// With several chunks a rank could have any layers, so each kind is counted on its own.
/// It `is_uniform` if the ranks have one kind of GPU and several chunks each.
template <bool recomputes_some, bool is_uniform>
bool Capacity::holds(Seconds time, bool must_fit, Bytes memory) const {
    const auto [ranks, loops, m] = shape_;
    const auto units = Index(tables_.units);
    const bool by_kind = is_uniform || loops > 1 || !in_order_;
    const bool is_mixed = !is_uniform && !setting_.rank_kinds.empty();
    const Index first_kind = tables_.runs.size() > 1 ? first_block_unit : units;
    const Seconds budget = time * margin - fixed_;
    const double ways = 1 + trains_, lead_ways = 1 + drains_;
    const double sends_each = looped_ ? loops : 1;

    Seconds journey = start_;  // to a rank and, if it drains, back
    Seconds send_back = 0, spare = 0;
    ComputeStep step = *setting_.on(0).compute_step;
    auto run = tables_.runs.begin();
    double taken = 0;  // of that run
    if (by_kind) placed_.assign(units + 1, 0);
    for (Index index = 0; index < ranks; ++index) {
        const Rank& rank = ranks_[index];
        const Load *loads = is_mixed ? loads_of(index) : loads_.data(), &least = loads[units];
        if (is_mixed) step = *setting_.on(index).compute_step;
        Seconds send_on = 0;
        if (in_order_ && index + 1 < ranks)
            send_on = setting_.share_domain(index, index + 1) ? near_send_ : far_send_;
        // What each micro-batch takes outside the rank's layers.
        Seconds outside = std::ssize(rank.chunks) * ways * step.handoff;
        if (rank.has_embedding) outside += loads[embedding_unit].pass;
        if (rank.has_head) outside += loads[head_unit].pass;
        Seconds room = budget - journey;
        if (blocking_sends_) {
            outside += sends_each * (send_on + trains_ * send_back);
            room += drains_ * send_back;
        }
        room -= m * outside;
        Seconds link = budget;
        const Bytes limit =
            must_fit ? std::min(memory, step.memory_limit + setting_.headroom) : memory;
        Bytes bytes = room_beside(rank, loads, limit * margin);
        if (rank.has_head && (room < 0 || (looped_ && bytes < 0))) return false;
        bytes -= least.buffers;

        const double in_flight = in_flight_[rank.lightest];
        const double late = index == 0 ? in_order_ : !drains_;
        std::optional<Tradeoff> tradeoff;
        if constexpr (recomputes_some) {
            const Bytes freed = most_freed_ * std::ssize(rank.chunks) * most_recomputed_;
            tradeoff.emplace(least, m, in_flight, std::max(setting_.recomputed, 0), freed, room,
                             bytes);
        }
        const auto most = [&](const Load& layer) {
            const Seconds each = m * layer.pass + late * layer.late;
            double count = whole(room, each);
            if constexpr (recomputes_some) count = tradeoff->most(count, layer, each, room);
            return at_most(at_most(count, link, layer.link), bytes,
                           layer.state + in_flight * layer.saved);
        };
        if (by_kind) {
            for (Index unit = first_kind; unit <= units; ++unit) placed_[unit] += most(loads[unit]);
            spare += std::max(room, 0.0);
            journey += least_layers(index) * least.lead;
        }
        for (; !by_kind && run != tables_.runs.end(); ++run, taken = 0) {
            const Load& layer = loads[tables_.layer_unit[run->first]];
            const double count = std::min(most(layer), run->layers() - taken);
            journey += count * layer.lead;
            if ((taken += count) < run->layers()) break;
            const Seconds each = m * layer.pass + late * layer.late;
            room -= count * each;
            if constexpr (recomputes_some) room -= tradeoff->place(count, layer, each);
            link -= count * layer.link;
            bytes -= count * (layer.state + in_flight * layer.saved);
        }
        journey += rank.has_embedding * loads[embedding_unit].lead +
                   in_order_ * lead_ways * (step.handoff + send_on);
        send_back = send_on;
    }
    if (!by_kind) return run == tables_.runs.end();
    for (Index unit = first_kind; unit <= units; ++unit) {
        if (placed_[unit] < copies_[unit]) return false;
        if (unit < units && setting_.rank_kinds.empty())
            spare -= 1.0 * m * copies_[unit] * loads_[unit].pass;
    }
    return spare >= 0;
}

bool Capacity::may_hold(Seconds time, bool must_fit, Bytes memory) const {
    if (shape_.virtual_stages > 1 && setting_.rank_kinds.empty()) {
        return setting_.recomputes_some() ? holds<true, true>(time, must_fit, memory)
                                          : holds<false, true>(time, must_fit, memory);
    }
    return setting_.recomputes_some() ? holds<true, false>(time, must_fit, memory)
                                      : holds<false, false>(time, must_fit, memory);
}

}  // namespace shardwright::pipeline
