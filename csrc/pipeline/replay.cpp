#include "pipeline/replay.hpp"

#include <memory>

#include "pipeline/memory.hpp"

namespace shardwright::pipeline {
namespace {

/// Two lanes: the vector width that every x86-64 and Arm processor has.
using Pair = double __attribute__((vector_size(16)));

Pair later(Pair a, Pair b) { return a > b ? a : b; }

struct PassLanes {
    Pair compute_after_start, send;
    Pair rise, net;  ///< memory while the pass runs, and after it, over that before it
    Pair compute_after_link, link_after_start, link_after_link;
};

struct RankLanes {
    Pair compute, link, sender;  ///< when each stream comes free
    Pair held, peak;
};

template <std::size_t pairs>
class Replay {
  public:
    Replay(const Schedule& schedule, const Program& program, std::span<Stages> settings)
        : program_(program),
          settings_(settings),
          passes_(new PassLanes[std::size_t(schedule.chunks()) * pass_kinds * pairs]),
          uses_link_(schedule.chunks() * pass_kinds),
          ranks_(schedule.ranks() * pairs),
          // The first mailbox stays at time 0, for passes whose input is already there.
          mailboxes_((program.mailboxes + 1) * pairs) {
        for (Index kind = 0; kind < pass_kinds; ++kind) {
            if (!program.uses(PassKind(kind))) continue;
            for (Index chunk = 0; chunk < schedule.chunks(); ++chunk) load(chunk, PassKind(kind));
        }
    }

    void run(bool blocking_sends) {
        for (const Instruction& instruction : program_.instructions) {
            const std::size_t row = instruction.chunk * pass_kinds + Index(instruction.kind);
            const PassLanes* __restrict pass = &passes_[row * pairs];
            RankLanes* __restrict rank = &ranks_[instruction.rank * pairs];
            const Pair* inbox = &mailboxes_[(instruction.inbox + 1) * pairs];
            const bool uses_link = uses_link_[row];

            for (std::size_t p = 0; p < pairs; ++p) {
                const Pair start = later(rank[p].compute, inbox[p]);
                Pair finish = start + pass[p].compute_after_start;
                if (uses_link) {
                    const Pair link = rank[p].link;
                    finish = later(finish, link + pass[p].compute_after_link);
                    rank[p].link =
                        later(start + pass[p].link_after_start, link + pass[p].link_after_link);
                }
                rank[p].compute = finish;
                rank[p].peak = later(rank[p].peak, rank[p].held + pass[p].rise);
                rank[p].held += pass[p].net;
            }
            if (instruction.outbox == none) continue;
            Pair* outbox = &mailboxes_[(instruction.outbox + 1) * pairs];
            for (std::size_t p = 0; p < pairs; ++p) {
                const Pair arrival = later(rank[p].sender, rank[p].compute) + pass[p].send;
                outbox[p] = rank[p].sender = arrival;
                if (blocking_sends) rank[p].compute = arrival;
            }
        }
    }

    Measures measures(std::size_t lane) const {
        const Stages& stages = settings_[lane];
        Measures result{0, 0, 0};
        for (std::size_t index = 0; index < ranks_.size() / pairs; ++index) {
            const RankLanes& rank = ranks_[index * pairs + lane / 2];
            const RankTotals& totals = stages.rank(Index(index));
            const Seconds done = later(rank.compute, rank.link)[lane % 2] + totals.late_reduce;
            const Bytes peak = totals.resident() + rank.peak[lane % 2];
            result.step_time = std::max(result.step_time, done);
            result.peak = std::max(result.peak, peak);
            if (index == 0) result.first_rank_peak = peak;
        }
        result.step_time += stages.closing();
        return result;
    }

  private:
    void load(Index chunk, PassKind kind) {
        const std::size_t row = chunk * pass_kinds + Index(kind);
        for (std::size_t lane = 0; lane < 2 * pairs; ++lane) {
            Stages& stages = settings_[std::min(lane, settings_.size() - 1)];
            const auto& [compute, link] = stages.pass(chunk, kind);
            const PassMemory memory = pass_memory(stages.totals(chunk), work_of(kind));
            PassLanes& pass = passes_[row * pairs + lane / 2];
            const std::size_t side = lane % 2;
            pass.compute_after_start[side] = compute.after_start;
            pass.compute_after_link[side] = compute.after_link;
            pass.link_after_start[side] = link.after_start;
            pass.link_after_link[side] = link.after_link;
            pass.send[side] = stages.send(chunk, work_of(kind));
            pass.rise[side] = total(memory.takes);
            pass.net[side] = total(memory.takes) - total(memory.returns);
            uses_link_[row] |= link.after_link > 0;
        }
    }

    const Program& program_;
    std::span<Stages> settings_;
    std::unique_ptr<PassLanes[]> passes_;  ///< [chunk, kind, pair]; only the kinds in use are set
    std::vector<char> uses_link_;
    std::vector<RankLanes> ranks_;
    std::vector<Pair> mailboxes_;
};

}  // namespace

void replay(const Schedule& schedule, const Program& program, bool blocking_sends,
            std::span<Stages> settings, std::span<Measures> results) {
    const auto finish = [&](auto&& run) {
        run.run(blocking_sends);
        for (std::size_t lane = 0; lane < settings.size(); ++lane)
            results[lane] = run.measures(lane);
    };
    if (settings.size() <= 2) {
        finish(Replay<1>(schedule, program, settings));
    } else {
        finish(Replay<lanes / 2>(schedule, program, settings));
    }
}

}  // namespace shardwright::pipeline
