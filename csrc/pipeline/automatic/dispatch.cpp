#include "pipeline/automatic/dispatch.hpp"

#include <bit>
#include <cmath>

namespace shardwright::pipeline {
namespace {

struct PassCost {
    Seconds time, send;
    Seconds progress;  ///< what it takes off its rank's `work_left`
    Bytes rise, net;   ///< as in Growth
};

struct ChunkState {
    std::array<PassCost, work_kinds> costs;
    Index most_in_flight = 0;
    Index forwards = 0, backwards = 0;  ///< started so far
    std::vector<Index> owed;            ///< micro-batches whose backward was split
    std::size_t repaid = 0;
    std::vector<Seconds> activations,
        gradients;  ///< when each arrives; infinite until sent, and past the last

    const PassCost& cost(Work work) const { return costs[Index(work)]; }
    Index in_flight() const { return forwards - backwards; }
    Bytes saved() const { return cost(Work::forward).net; }
};

struct RankState {
    std::vector<Index> chunks;
    Seconds free = 0, sender = 0;
    Seconds work_left = 0;  ///< at the least
    Bytes room = 0;         ///< under the limit, now
    /// What is left once every weight gradient is done, each chunk has a place for one micro-batch
    /// and any pass has its working space. While it is not negative, the oldest micro-batch can
    /// always move on, so the ranks cannot deadlock.
    Bytes spare = 0;
    Index owed = 0;
    bool went_forward = false;
    std::size_t in_guide = 0;
};

/// What a rank could do now.
struct Options {
    Index forward = none, backward = none;  ///< chunks
    Seconds next_arrival = infinity;
    bool short_of_room = false;
};

class Dispatcher {
  public:
    Dispatcher(Stages& stages, const Outline& like, bool blocking_sends, const Policy& policy)
        : like_(like),
          policy_(policy),
          blocking_sends_(blocking_sends),
          most_owed_(Index(std::min(std::ceil(policy.backlog * like.chunks()), 1e9))),
          schedule_{
              like.micro_batches(), {like.rank_of_chunk().begin(), like.rank_of_chunk().end()}, {}},
          chunks_(like.chunks()),
          ranks_(like.ranks()),
          wake_(like.ranks()) {
        schedule_.ops.resize(like.ranks());
        for (Index chunk = 0; chunk < like.chunks(); ++chunk) load_chunk(stages, chunk);
        for (Index rank = 0; rank < like.ranks(); ++rank) load_rank(stages, rank);
        std::fill_n(chunks_.front().activations.begin(), like.micro_batches(), 0);
        limit_in_flight();
    }

    std::optional<Schedule> run(Seconds deadline) {
        for (;;) {
            const auto [rank, now] = first_to_wake();
            if (now == infinity) break;
            if (now + ranks_[rank].work_left > deadline) return std::nullopt;
            wake_[rank] = decide(rank, now);
        }
        if (chunks_.front().backwards < like_.micro_batches()) return std::nullopt;
        return std::move(schedule_);
    }

  private:
    /// Times are not negative, so their bits order as they do. Integers compare without a branch.
    std::pair<Index, Seconds> first_to_wake() const {
        Index first = 0;
        auto least = std::bit_cast<std::int64_t>(wake_[0]);
        for (Index rank = 1; rank < std::ssize(wake_); ++rank) {
            const auto own = std::bit_cast<std::int64_t>(wake_[rank]);
            first += (rank - first) & -Index(own < least);
            least = std::min(least, own);
        }
        return {first, std::bit_cast<Seconds>(least)};
    }

    void load_chunk(Stages& stages, Index index) {
        ChunkState& chunk = chunks_[index];
        using enum PassKind;
        for (PassKind kind : {forward, backward, input_gradient, weight_gradient}) {
            const Work work = work_of(kind);
            const auto [rise, net] = stages.growth(index, work);
            const Seconds time = stages.pass(index, kind).compute.after_start;
            const Seconds send = stages.send(index, work);
            chunk.costs[Index(work)] = {time, send, time + blocking_sends_ * send, rise, net};
        }
        auto& [forwards, whole, inputs, weights] = chunk.costs;
        whole.progress = std::min(whole.progress, inputs.progress + weights.progress);
        inputs.progress = whole.progress - weights.progress;
        RankState& rank = ranks_[like_.rank_of(index)];
        rank.work_left += like_.micro_batches() * (forwards.progress + whole.progress);
        rank.chunks.push_back(index);
        chunk.activations.assign(like_.micro_batches() + 1, infinity);
        chunk.gradients = chunk.activations;
    }

    void load_rank(const Stages& stages, Index index) {
        RankState& rank = ranks_[index];
        rank.spare = rank.room = stages.setting().memory_limit(index) - stages.resident(index);
        Bytes working = 0;
        for (Index chunk : rank.chunks) {
            rank.spare -= chunks_[chunk].saved();
            const auto& [forward, whole, inputs, weights] = chunks_[chunk].costs;
            working = std::max({working, forward.rise - forward.net, whole.rise});
        }
        rank.spare -= working;
        schedule_.ops[index].reserve(3 * rank.chunks.size() * like_.micro_batches());
    }

    /// Little's law: a chunk holds each micro-batch for its trip to the head and back.
    void limit_in_flight() {
        const auto busy = [](const ChunkState& chunk) {
            return chunk.cost(Work::forward).time + chunk.cost(Work::backward).time;
        };
        Seconds period = std::numeric_limits<Seconds>::min(), trip = 0;
        for (const RankState& rank : ranks_) {
            Seconds load = 0;
            for (Index chunk : rank.chunks) load += busy(chunks_[chunk]);
            period = std::max(period, load);
        }
        for (auto chunk = chunks_.rbegin(); chunk != chunks_.rend(); ++chunk) {
            trip += busy(*chunk) + 2 * chunk->cost(Work::forward).send;
            const double most = std::ceil(policy_.depth * trip / period);
            chunk->most_in_flight = Index(std::clamp(most, 1.0, double(like_.micro_batches())));
        }
    }

    /// Starts a pass if there is one to start. Returns when the rank should look again.
    Seconds decide(Index index, Seconds now) {
        RankState& rank = ranks_[index];
        const Options options = policy_.guide ? guided(index, now) : unguided(rank, now);
        const bool is_ready = options.forward != none || options.backward != none;
        if (rank.owed > 0) {
            // The last chunks finish first, which lets their gradients be reduced early.
            const Index chunk =
                *std::find_if(rank.chunks.rbegin(), rank.chunks.rend(),
                              [&](Index c) { return chunks_[c].repaid < chunks_[c].owed.size(); });
            const Seconds gap = policy_.least_gap * chunks_[chunk].cost(Work::weight_gradient).time;
            const bool fills = options.short_of_room || options.next_arrival - now >= gap;
            if (rank.owed > most_owed_ || (!is_ready && fills)) {
                return start(index, Work::weight_gradient, chunk, now);
            }
        }
        if (!is_ready) return options.next_arrival;

        const bool wants_forward = policy_.preference == Preference::alternate
                                       ? !rank.went_forward
                                       : policy_.preference == Preference::forward;
        rank.went_forward = options.forward != none && (wants_forward || options.backward == none);
        ++rank.in_guide;
        if (rank.went_forward) return start(index, Work::forward, options.forward, now);
        const bool splits = most_owed_ > 0 && options.backward > 0 &&
                            chunks_[options.backward].cost(Work::input_gradient).rise <= rank.room;
        return start(index, splits ? Work::input_gradient : Work::backward, options.backward, now);
    }

    Options guided(Index index, Seconds now) {
        RankState& rank = ranks_[index];
        const auto& ops = policy_.guide->ops[index];
        std::size_t& next = rank.in_guide;
        while (next < ops.size() && ops[next].work == Work::weight_gradient) ++next;
        Options options;
        if (next == ops.size()) return options;
        const Work work = ops[next].work == Work::forward ? Work::forward : Work::backward;
        consider(rank, work, ops[next].chunk, now, options);
        return options;
    }

    /// Of a rank's chunks, the last has the oldest forward and the first the oldest backward.
    Options unguided(const RankState& rank, Seconds now) const {
        Options options;
        for (std::size_t i = 0, last = rank.chunks.size() - 1; i <= last; ++i) {
            const Index ahead = rank.chunks[policy_.oldest_first ? last - i : i];
            const Index behind = rank.chunks[policy_.oldest_first ? i : last - i];
            const ChunkState& chunk = chunks_[ahead];
            const bool has_place =
                chunk.in_flight() == 0 ||
                (chunk.in_flight() < chunk.most_in_flight && chunk.saved() <= rank.spare);
            if (options.forward == none && has_place) {
                consider(rank, Work::forward, ahead, now, options);
            }
            if (options.backward == none) consider(rank, Work::backward, behind, now, options);
            if (options.forward != none && options.backward != none) break;
        }
        return options;
    }

    void consider(const RankState& rank, Work work, Index index, Seconds now,
                  Options& options) const {
        const ChunkState& chunk = chunks_[index];
        const bool is_forward = work == Work::forward;
        const Seconds arrival =
            is_forward ? chunk.activations[chunk.forwards] : chunk.gradients[chunk.backwards];
        if (arrival > now) {
            options.next_arrival = std::min(options.next_arrival, arrival);
        } else if (chunk.cost(work).rise > rank.room) {
            options.short_of_room = true;
        } else {
            (is_forward ? options.forward : options.backward) = index;
        }
    }

    /// Returns when the rank is free again.
    Seconds start(Index index, Work work, Index chunk, Seconds now) {
        RankState& rank = ranks_[index];
        const PassCost& cost = chunks_[chunk].cost(work);
        const Index micro_batch = take_next(rank, chunks_[chunk], work);
        schedule_.ops[index].push_back({work, chunk, micro_batch});
        rank.room -= cost.net;
        rank.work_left -= cost.progress;
        rank.free = now + cost.time;

        const Index receiver = next_chunk(work, chunk);
        if (receiver == like_.chunks()) {
            chunks_[chunk].gradients[micro_batch] = rank.free;
        } else if (receiver >= 0) {
            Seconds arrival = rank.free;
            if (cost.send > 0) arrival = rank.sender = std::max(rank.sender, arrival) + cost.send;
            if (blocking_sends_) rank.free = arrival;
            ChunkState& next = chunks_[receiver];
            (work == Work::forward ? next.activations : next.gradients)[micro_batch] = arrival;
            const Index other = like_.rank_of(receiver);
            wake_[other] = std::min(wake_[other], std::max(arrival, ranks_[other].free));
        }
        return rank.free;
    }

    static Index take_next(RankState& rank, ChunkState& chunk, Work work) {
        if (work == Work::weight_gradient) return --rank.owed, chunk.owed[chunk.repaid++];
        if (work == Work::forward) {
            if (chunk.in_flight() > 0) rank.spare -= chunk.saved();
            return chunk.forwards++;
        }
        if (chunk.in_flight() > 1) rank.spare += chunk.saved();
        if (work == Work::input_gradient) ++rank.owed, chunk.owed.push_back(chunk.backwards);
        return chunk.backwards++;
    }

    const Outline& like_;
    const Policy policy_;
    const bool blocking_sends_;
    const Index most_owed_;
    Schedule schedule_;
    std::vector<ChunkState> chunks_;
    std::vector<RankState> ranks_;
    std::vector<Seconds> wake_;  ///< when each rank next looks for work
};

}  // namespace

std::optional<Schedule> dispatch(Stages& stages, const Outline& like, bool blocking_sends,
                                 const Policy& policy, Seconds deadline) {
    return Dispatcher(stages, like, blocking_sends, policy).run(deadline);
}

Schedule one_at_a_time(const Outline& like) {
    Schedule schedule{
        like.micro_batches(), {like.rank_of_chunk().begin(), like.rank_of_chunk().end()}, {}};
    schedule.ops.resize(like.ranks());
    const auto add = [&](Op op) { schedule.ops[like.rank_of(op.chunk)].push_back(op); };
    for (Index i = 0; i < like.micro_batches(); ++i) {
        for (Index chunk = 0; chunk < like.chunks(); ++chunk) add({Work::forward, chunk, i});
        for (Index chunk = like.chunks(); chunk-- > 0;) add({Work::backward, chunk, i});
    }
    return schedule;
}

}  // namespace shardwright::pipeline
