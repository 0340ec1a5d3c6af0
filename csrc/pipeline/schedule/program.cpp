#include "pipeline/schedule/program.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/errors.hpp"

namespace shardwright::pipeline {
namespace {

/// Where the input of a pass is, if it is not in a mailbox.
constexpr Index not_yet = -2;
constexpr Index on_this_rank = none;

class Compiler {
  public:
    explicit Compiler(const Schedule& schedule)
        : schedule_(schedule),
          activations_(std::size_t(schedule.chunks()) * schedule.micro_batches, not_yet),
          gradients_(activations_),
          done_(activations_.size()),
          forwards_(schedule.chunks()),
          weight_gradients_(schedule.chunks()),
          next_(schedule.ranks()),
          goal_(schedule.ranks()) {
        for (Index i = 0; i < schedule.micro_batches; ++i) activations_[at(0, i)] = on_this_rank;
    }

    Program run(bool with_loops) {
        std::size_t total = 0;
        for (const auto& ops : schedule_.ops) total += ops.size();
        program_.instructions.reserve(total);
        for (std::size_t phase = 0; with_loops && phase < schedule_.steady.size(); ++phase)
            emit_loop(schedule_.steady[phase]);
        for (Index rank = 0; rank < schedule_.ranks(); ++rank)
            goal_[rank] = Index(schedule_.ops[rank].size());
        emit_to_goals();
        return std::move(program_);
    }

  private:
    enum Done : std::uint8_t { nothing, forward, input_gradient };

    /// Ranks take turns, one pass each, so that neighbouring passes seldom wait for each other and
    /// the processor can overlap their replay. A rank passes its goal only if another needs that.
    void emit_to_goals() {
        for (;;) {
            bool is_done = true, has_moved = false;
            for (Index rank = 0; rank < schedule_.ranks(); ++rank) {
                if (next_[rank] >= goal_[rank]) continue;
                is_done = false;
                const Op* op = &schedule_.ops[rank][next_[rank]];
                if (op->paired) [[unlikely]] {
                    if (try_emit_pair(rank, op[0], op[1])) next_[rank] += 2, has_moved = true;
                } else if (try_emit(rank, *op)) {
                    ++next_[rank], has_moved = true;
                }
            }
            if (is_done) return;
            if (!has_moved && !raise_goals()) reject_deadlock();
        }
    }

    /// Lets the ranks that others wait for run one more pass.
    bool raise_goals() {
        bool has_raised = false;
        for (Index rank = 0; rank < schedule_.ranks(); ++rank) {
            if (next_[rank] >= goal_[rank]) continue;
            const Op* stuck = &schedule_.ops[rank][next_[rank]];
            const Op& op = stuck[stuck->paired && input_of(*stuck) != not_yet];
            if (input_of(op) != not_yet) continue;
            const Index chunk = op.chunk + (op.work == Work::forward ? -1 : 1);
            const Index other = schedule_.rank_of_chunk[std::min(chunk, schedule_.chunks() - 1)];
            if (next_[other] < goal_[other] || next_[other] == std::ssize(schedule_.ops[other]))
                continue;
            goal_[other] = next_[other] + 1, has_raised = true;
        }
        return has_raised;
    }

    /// Takes every rank into its steady stretch, and then through one period of it.
    void emit_loop(const std::vector<Steady>& steady) {
        for (Index rank = 0; rank < schedule_.ranks(); ++rank) goal_[rank] = steady[rank].first;
        emit_to_goals();
        Loop loop{Index(program_.instructions.size()), none};
        std::vector<const Index*> later;
        for (Index mailbox = 0; mailbox < program_.mailboxes; ++mailbox) {
            if (messages_[mailbox] == nullptr) continue;
            loop.carried.push_back({mailbox, none});
            later.push_back(messages_[mailbox] + at(0, schedule_.period));
        }

        for (Index rank = 0; rank < schedule_.ranks(); ++rank) {
            goal_[rank] = next_[rank] + steady[rank].length;
            if (goal_[rank] > steady[rank].end) throw std::logic_error("no period fits");
        }
        emit_to_goals();
        loop.end = Index(program_.instructions.size());
        for (std::size_t i = 0; i < later.size(); ++i) loop.carried[i].after = *later[i];
        std::vector<bool> sends(schedule_.ranks());
        for (Index i = loop.first; i < loop.end; ++i) {
            const Instruction& pass = program_.instructions[i];
            if (pass.outbox == none || sends[pass.rank]) continue;
            sends[pass.rank] = true;
            loop.senders.push_back(pass.rank);
        }
        program_.loops.push_back(std::move(loop));
    }

    std::size_t at(Index chunk, Index micro_batch) const {
        return std::size_t(micro_batch) * schedule_.chunks() + chunk;
    }

    Index input_of(const Op& op) const {
        const std::size_t slot = at(op.chunk, op.micro_batch);
        if (op.work == Work::forward) return activations_[slot];
        if (op.work == Work::weight_gradient) {
            return done_[slot] == input_gradient ? on_this_rank : not_yet;
        }
        return gradients_[slot];
    }

    PassKind kind_of(const Op& op) {
        if (op.work == Work::forward) {
            return forwards_[op.chunk]++ == 0 ? PassKind::first_forward : PassKind::forward;
        }
        if (op.work == Work::input_gradient) return PassKind::input_gradient;
        const bool last = ++weight_gradients_[op.chunk] == schedule_.micro_batches;
        if (op.work == Work::backward) return last ? PassKind::last_backward : PassKind::backward;
        return last ? PassKind::last_weight_gradient : PassKind::weight_gradient;
    }

    [[gnu::always_inline]] bool try_emit(Index rank, const Op& op) {
        const Index inbox = input_of(op);
        if (inbox == not_yet) return false;
        if (inbox != on_this_rank) free_mailboxes_.push_back(inbox), messages_[inbox] = nullptr;

        const bool is_forward = op.work == Work::forward;
        done_[at(op.chunk, op.micro_batch)] = is_forward ? forward : input_gradient;
        const Index receiver = next_chunk(op.work, op.chunk);
        Index outbox = none;
        if (receiver == schedule_.chunks()) {
            gradients_[at(op.chunk, op.micro_batch)] = on_this_rank;
        } else if (receiver >= 0) {
            Index& input = (is_forward ? activations_ : gradients_)[at(receiver, op.micro_batch)];
            if (schedule_.rank_of_chunk[receiver] != rank) {
                outbox = take_mailbox();
                messages_[outbox] = &input;
            }
            input = outbox;
        }
        const PassKind kind = kind_of(op);
        program_.kinds_used |= 1u << Index(kind);
        program_.instructions.push_back({kind, rank, op.chunk, op.micro_batch, inbox, outbox});
        return true;
    }

    bool try_emit_pair(Index rank, const Op& first, const Op& second) {
        const bool feeds_second = first.chunk == schedule_.chunks() - 1 &&
                                  first.chunk == second.chunk &&
                                  first.micro_batch == second.micro_batch;
        if (input_of(first) == not_yet || (input_of(second) == not_yet && !feeds_second))
            return false;

        auto& emitted = program_.instructions;
        const std::size_t start = emitted.size();
        const Instruction exchange{PassKind::exchange, rank, first.chunk,
                                   first.micro_batch,  none, none};
        emitted.push_back(exchange);
        try_emit(rank, first), try_emit(rank, second);
        emitted.push_back(exchange);
        std::swap(emitted[start].inbox, emitted[start + 2].inbox);
        std::swap(emitted[start + 1].outbox, emitted[start + 3].outbox);
        program_.kinds_used |= 1u << Index(PassKind::exchange);
        return true;
    }

    Index take_mailbox() {
        if (free_mailboxes_.empty()) return messages_.emplace_back(), program_.mailboxes++;
        const Index mailbox = free_mailboxes_.back();
        free_mailboxes_.pop_back();
        return mailbox;
    }

    /// The pass whose result `op` lacks.
    Op awaited_by(const Op& op) const {
        const auto [work, paired, chunk, micro_batch] = op;
        if (work == Work::forward) return {work, chunk - 1, micro_batch};
        if (work == Work::weight_gradient) return {Work::input_gradient, chunk, micro_batch};
        if (chunk == schedule_.chunks() - 1) return {Work::forward, chunk, micro_batch};
        const auto& ops = schedule_.ops[schedule_.rank_of_chunk[chunk + 1]];
        return *std::ranges::find_if(ops, [&](const Op& other) {
            return other.chunk == op.chunk + 1 && other.micro_batch == op.micro_batch &&
                   (other.work == Work::backward || other.work == Work::input_gradient);
        });
    }

    /// Each stuck rank waits for a stuck rank, so following the waits must close a circle.
    [[noreturn]] void reject_deadlock() const {
        Index rank = 0;
        while (next_[rank] == std::ssize(schedule_.ops[rank])) ++rank;
        std::string waits;
        std::vector<std::size_t> told_at(schedule_.ranks(), std::string::npos);
        while (told_at[rank] == std::string::npos) {
            told_at[rank] = waits.size();
            const Op* stuck = &schedule_.ops[rank][next_[rank]];
            const bool for_partner = input_of(*stuck) != not_yet;
            const Op awaited = awaited_by(stuck[for_partner]);
            waits += "\n  " + name_of(*stuck);
            if (for_partner) waits += ", paired with " + name_of(stuck[1]) + ",";
            waits += " waits for " + name_of(awaited);
            rank = schedule_.rank_of_chunk[awaited.chunk];
            const std::string ahead = name_of(schedule_.ops[rank][next_[rank]]);
            if (ahead == name_of(awaited)) continue;
            waits += ", which rank " + std::to_string(rank) + " runs after " + ahead;
        }
        reject("the schedule deadlocks. Reorder one of these passes:", waits.substr(told_at[rank]));
    }

    const Schedule& schedule_;
    std::vector<Index> activations_;
    std::vector<Index> gradients_;
    std::vector<Done> done_;
    std::vector<Index> forwards_;
    std::vector<Index> weight_gradients_;
    std::vector<Index> free_mailboxes_;
    std::vector<const Index*> messages_;  ///< for each mailbox, the input that it holds, if any
    std::vector<Index> next_, goal_;      ///< for each rank, as numbers of passes
    Program program_;
};

}  // namespace

Program compile(const Schedule& schedule, bool with_loops) {
    return Compiler(schedule).run(with_loops);
}

}  // namespace shardwright::pipeline
