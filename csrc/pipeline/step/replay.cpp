#include "pipeline/step/replay.hpp"

#include <cstdint>

#include "pipeline/schedule/laps.hpp"

namespace shardwright::pipeline {
namespace {

/// Vectors go by reference, as passing wide ones by value depends on the instruction set.
template <class Vector>
[[gnu::always_inline]] inline void raise(Vector& value, const Vector& floor) {
    value = value > floor ? value : floor;
}

/// They keep their buffers from one replay to the next.
std::array<Laps, lanes>& spare_laps() {
    thread_local std::array<Laps, lanes> laps;
    return laps;
}

/// Replays `width` vectors of settings.
template <class Vector, std::size_t width>
class Replay {
  public:
    Replay(const Outline& outline, std::span<Stages> settings)
        : outline_(outline),
          program_(outline.program()),
          settings_(settings),
          routes_(outline.chunks()),
          ranks_(outline.ranks()),
          // The first mailbox stays at time 0, for passes whose input is already there.
          mailboxes_(program_.mailboxes + 1) {
        load_passes();
        load_sends();
    }

    [[gnu::always_inline]] void run(bool blocking_sends, std::span<Measures> results) {
        blocking_sends ? run_times<true>() : run_times<false>();
        run_memory();
        for (std::size_t lane = 0; lane < settings_.size(); ++lane) results[lane] = measures(lane);
    }

  private:
    static constexpr std::size_t per_vector = sizeof(Vector) / sizeof(double);

    struct alignas(sizeof(Vector)) Lanes {
        Vector part[width];

        double get(std::size_t lane) const { return part[lane / per_vector][lane % per_vector]; }
        void set(std::size_t lane, double to) { part[lane / per_vector][lane % per_vector] = to; }
    };
    struct Pass {
        Lanes compute_after_start, compute_after_link, link_after_start, link_after_link;
        Lanes rise, net;
        bool uses_link;
    };
    struct Rank {
        Lanes compute, link, sender;  ///< when each stream comes free
        Lanes peak;
    };
    /// Where a chunk's costs are. Chunks share them, so that the tables stay in the nearest cache.
    struct Route {
        Index passes;
        Index send[2];  ///< onward, and back
    };

    template <bool blocking_sends>
    [[gnu::always_inline]] void run_times() {
        const std::span<const Instruction> all = program_.instructions;
        Index done = 0;
        for (const Loop& loop : program_.loops) {
            if (outline_.laps() == 1) break;
            run_passes<blocking_sends>(all.subspan(done, loop.first - done));
            start_loop(loop, blocking_sends);
            do {
                run_passes<blocking_sends>(all.subspan(loop.first, loop.end - loop.first));
            } while (next_lap());
            done = loop.end;
        }
        run_passes<blocking_sends>(all.subspan(done));
    }

    void start_loop(const Loop& loop, bool blocking_sends) {
        state_ = loop_state(loop, blocking_sends, std::span(ranks_), mailboxes_.data() + 1);
        std::vector<Seconds> times(state_.size());
        for (std::size_t lane = 0; lane < settings_.size(); ++lane) {
            for (std::size_t i = 0; i < times.size(); ++i) times[i] = state_[i].before->get(lane);
            laps_[lane].start(times, outline_.laps(), outline_.ranks());
        }
    }

    /// Each lane skips laps on its own, and then idles. False once all are through the loop.
    bool next_lap() {
        bool goes_on = false;
        for (std::size_t lane = 0; lane < settings_.size(); ++lane) {
            if (laps_[lane].is_done()) continue;
            const std::span<Seconds> times = laps_[lane].state();
            for (std::size_t i = 0; i < times.size(); ++i) times[i] = state_[i].after->get(lane);
            laps_[lane].advance();
            goes_on |= !laps_[lane].is_done();
        }
        for (std::size_t lane = 0; lane < settings_.size(); ++lane) {
            if (goes_on && laps_[lane].is_done()) continue;
            const std::span<const Seconds> times = laps_[lane].state();
            for (std::size_t i = 0; i < times.size(); ++i)
                (goes_on ? state_[i].before : state_[i].after)->set(lane, times[i]);
        }
        return goes_on;
    }

    template <bool blocking_sends>
    [[gnu::always_inline]] void run_passes(std::span<const Instruction> instructions) {
        const Route* const routes = routes_.data();
        const Pass* const passes = passes_.data();
        const Lanes* const sends = sends_.data();
        Rank* const ranks = ranks_.data();
        Lanes* const mailboxes = mailboxes_.data() + 1;
        for (const Instruction& instruction : instructions) {
            const Route& route = routes[instruction.chunk];
            const Pass& pass = passes[route.passes + slot_[Index(instruction.kind)]];
            Rank& rank = ranks[instruction.rank];

            Vector finish[width];
            for (std::size_t i = 0; i < width; ++i) {
                Vector start = rank.compute.part[i];
                raise(start, mailboxes[instruction.inbox].part[i]);
                finish[i] = start + pass.compute_after_start.part[i];
                if (!pass.uses_link) continue;
                Vector link = rank.link.part[i];
                raise(finish[i], link + pass.compute_after_link.part[i]);
                link += pass.link_after_link.part[i];
                raise(link, start + pass.link_after_start.part[i]);
                rank.link.part[i] = link;
            }
            if (instruction.outbox != none) {
                const Lanes& send = sends[route.send[instruction.kind > PassKind::first_forward]];
                for (std::size_t i = 0; i < width; ++i) {
                    Vector arrival = finish[i];
                    if (!blocking_sends) raise(arrival, rank.sender.part[i]);
                    arrival += send.part[i];
                    mailboxes[instruction.outbox].part[i] = arrival;
                    (blocking_sends ? finish[i] : rank.sender.part[i]) = arrival;
                }
            }
            for (std::size_t i = 0; i < width; ++i) rank.compute.part[i] = finish[i];
        }
    }

    /// A rank's memory follows from its own order alone.
    [[gnu::always_inline]] void run_memory() {
        for (Index index = 0; index < outline_.ranks(); ++index) {
            Vector held[width] = {}, peak[width] = {};
            for (const auto& [chunk, passes, work, may_peak] : outline_.holdings()[index]) {
                const Pass& pass = passes_[routes_[chunk].passes + work_slot_[Index(work)]];
                for (std::size_t i = 0; i < width; ++i) {
                    if (may_peak) raise(peak[i], held[i] + pass.rise.part[i]);
                    held[i] += double(passes) * pass.net.part[i];
                }
            }
            for (std::size_t i = 0; i < width; ++i) ranks_[index].peak.part[i] = peak[i];
        }
    }

    Measures measures(std::size_t lane) const {
        const Stages& stages = settings_[lane];
        Measures result{0, {}, 0};
        for (Index index = 0; index < outline_.ranks(); ++index) {
            const Rank& rank = ranks_[index];
            const Seconds done = std::max(rank.compute.get(lane), rank.link.get(lane));
            const Bytes peak = stages.peak(index, rank.peak.get(lane));
            result.step_time = std::max(result.step_time, done + stages.rank(index).late_reduce);
            result.memory.add(peak, stages.setting().memory_limit(index));
            if (index == 0) result.first_rank_peak = peak;
        }
        result.step_time += stages.closing();
        return result;
    }

    void load_passes() {
        Index slots = 0;
        for (Index kind = 0; kind < pass_kinds; ++kind) {
            if (!program_.uses(PassKind(kind))) continue;
            slot_[kind] = work_slot_[Index(work_of(PassKind(kind)))] = slots++;
        }

        using Classes = std::array<const PricedChunk*, width * per_vector>;
        std::vector<Classes> known;
        known.reserve(8);
        std::vector<Index> examples;
        for (Index chunk = 0; chunk < outline_.chunks(); ++chunk) {
            Classes classes = {};
            for (std::size_t lane = 0; lane < settings_.size(); ++lane) {
                classes[lane] = settings_[lane].class_of(chunk);
            }
            const auto found = std::ranges::find(known, classes);
            routes_[chunk].passes = Index(found - known.begin()) * slots;
            if (found == known.end()) known.push_back(classes), examples.push_back(chunk);
        }

        passes_.resize(examples.size() * slots);
        for (Index chunk : examples) {
            for (Index kind = 0; kind < pass_kinds; ++kind) {
                if (program_.uses(PassKind(kind))) load_pass(chunk, PassKind(kind));
            }
        }
    }

    void load_pass(Index chunk, PassKind kind) {
        Pass& pass = passes_[routes_[chunk].passes + slot_[Index(kind)]];
        for (std::size_t lane = 0; lane < settings_.size(); ++lane) {
            const auto& [compute, link] = settings_[lane].pass(chunk, kind);
            const auto& growth = settings_[lane].growth(chunk, work_of(kind));
            pass.compute_after_start.set(lane, compute.after_start);
            pass.compute_after_link.set(lane, compute.after_link);
            pass.link_after_start.set(lane, link.after_start);
            pass.link_after_link.set(lane, link.after_link);
            pass.rise.set(lane, growth.rise);
            pass.net.set(lane, growth.net);
            pass.uses_link |= link.after_link > 0;
        }
    }

    /// A send costs the same in both directions, and mostly on each loop through the ranks.
    void load_sends() {
        const auto rank_of = outline_.rank_of_chunk();
        sends_.reserve(outline_.ranks());
        for (Index chunk = 0; chunk + 1 < outline_.chunks(); ++chunk) {
            const Index earlier = chunk - outline_.ranks();
            Index& row = routes_[chunk].send[0];
            const auto same_output = [&](const Stages& stages) {
                return stages.chunk(earlier + 1).unit_before == stages.chunk(chunk + 1).unit_before;
            };
            if (earlier >= 0 && rank_of[earlier] == rank_of[chunk] &&
                rank_of[earlier + 1] == rank_of[chunk + 1] &&
                std::ranges::all_of(settings_, same_output)) {
                row = routes_[earlier].send[0];
            } else {
                row = Index(sends_.size());
                Lanes& send = sends_.emplace_back();
                for (std::size_t lane = 0; lane < settings_.size(); ++lane) {
                    send.set(lane, settings_[lane].send(chunk, Work::forward));
                }
            }
            routes_[chunk + 1].send[1] = row;
        }
    }

    const Outline& outline_;
    const Program& program_;
    std::span<Stages> settings_;
    std::array<Index, pass_kinds> slot_ = {};  ///< each kind's place among those in use
    std::array<Index, work_kinds> work_slot_ = {};
    std::vector<Route> routes_;
    std::vector<Pass> passes_;
    std::vector<Lanes> sends_;
    std::vector<Rank> ranks_;
    std::vector<Lanes> mailboxes_;
    std::vector<Handover<Lanes>> state_;
    std::array<Laps, lanes>& laps_ = spare_laps();
};

template <class Vector>
[[gnu::always_inline]] inline void replay_with(const Outline& outline, bool blocking_sends,
                                               std::span<Stages> settings,
                                               std::span<Measures> results) {
    constexpr std::size_t per_vector = sizeof(Vector) / sizeof(double);
    if (settings.size() <= per_vector) {
        Replay<Vector, 1>(outline, settings).run(blocking_sends, results);
    } else if (settings.size() <= 2 * per_vector) {
        Replay<Vector, 2>(outline, settings).run(blocking_sends, results);
    } else if constexpr (2 * per_vector < lanes) {
        Replay<Vector, lanes / per_vector>(outline, settings).run(blocking_sends, results);
    }
}

#ifdef __x86_64__
/// Sums and maxima are the same at any width, so this changes no result.
[[gnu::target("avx2")]] void replay_avx2(const Outline& outline, bool blocking_sends,
                                         std::span<Stages> settings, std::span<Measures> results) {
    using Quad = double __attribute__((vector_size(32)));
    replay_with<Quad>(outline, blocking_sends, settings, results);
}

[[gnu::target("avx512f")]] void replay_avx512(const Outline& outline, bool blocking_sends,
                                              std::span<Stages> settings,
                                              std::span<Measures> results) {
    using Octet = double __attribute__((vector_size(64)));
    replay_with<Octet>(outline, blocking_sends, settings, results);
}
#endif

}  // namespace

void replay(const Outline& outline, bool blocking_sends, std::span<Stages> settings,
            std::span<Measures> results) {
#ifdef __x86_64__
    if (settings.size() > 4 && __builtin_cpu_supports("avx512f")) {
        return replay_avx512(outline, blocking_sends, settings, results);
    }
    if (settings.size() > 2 && __builtin_cpu_supports("avx2")) {
        return replay_avx2(outline, blocking_sends, settings, results);
    }
#endif
    replay_with<Pair>(outline, blocking_sends, settings, results);
}

}  // namespace shardwright::pipeline
