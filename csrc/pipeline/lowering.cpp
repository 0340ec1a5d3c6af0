#include "pipeline/lowering.hpp"

#include <utility>

#include "common/errors.hpp"
#include "pipeline/memory.hpp"

namespace shardwright::pipeline {
namespace {

class Lowering {
  public:
    Lowering(const Stages& stages, const Schedule& schedule, bool blocking_sends)
        : stages_(stages), blocking_sends_(blocking_sends), ranks_(schedule.ranks()) {}

    LoweredStep run(const Program& program) {
        open_step();
        mailboxes_.resize(program.mailboxes);
        for (const Instruction& instruction : program.instructions) {
            if (instruction.kind != PassKind::exchange) {
                add_pass(instruction);
            } else if (instruction.inbox != none) {
                partner_input_ = mailboxes_[instruction.inbox];
            }
            if (instruction.outbox != none) add_send(instruction);
        }
        close_step();
        return std::move(step_);
    }

  private:
    /// The latest task on each of a rank's streams.
    struct Latest {
        Index compute = none, link = none, send = none;
    };

    Index add(TaskLabel label, Index rank, Stream stream, Seconds duration,
              std::initializer_list<Index> after) {
        if (step_.duration.size() == max_lowered_tasks) {
            reject("this step's timeline has over ", max_lowered_tasks,
                   " tasks, which is the limit; use fewer micro-batches");
        }
        const auto task = static_cast<Index>(step_.duration.size());
        step_.duration.push_back(duration);
        step_.resource.push_back(rank * streams_per_rank + stream);
        step_.label.push_back(label);
        for (auto earlier = after.begin(); earlier != after.end(); ++earlier) {
            if (std::find(after.begin(), earlier, *earlier) == earlier) link(*earlier, task);
        }
        return task;
    }

    void link(Index earlier, Index task) {
        if (earlier == none) return;
        step_.edge_src.push_back(earlier);
        step_.edge_dst.push_back(task);
    }

    void change_memory(Index task, Index rank, const ByCategory& sizes, double sign) {
        for (Index category = 0; category < std::ssize(sizes); ++category) {
            if (sizes[category] == 0) continue;
            step_.memory_task.push_back(task);
            step_.memory_rank.push_back(rank);
            step_.memory_category.push_back(category);
            step_.memory_bytes.push_back(sign * sizes[category]);
        }
    }

    /// Task `r` opens the step on rank `r`.
    void open_step() {
        const Seconds overhead = in_ticks(stages_.setting().step.overhead);
        for (Index rank = 0; rank < std::ssize(ranks_); ++rank) {
            ranks_[rank].compute = add({TaskKind::overhead}, rank, compute_stream, overhead, {});
            change_memory(ranks_[rank].compute, rank, resident_memory(stages_.rank(rank)), 1);
        }
    }

    void add_pass(const Instruction& pass) {
        Latest& latest = ranks_[pass.rank];
        const Work work = work_of(pass.kind);
        const Index before = latest.compute;
        const Index input = pass.inbox == none ? none : mailboxes_[pass.inbox];
        const Index partner_input = std::exchange(partner_input_, none);
        Index first_compute = none;

        // Whatever waits for the stream's previous task waits for the input too.
        const auto add_part = [&](Activity activity, Index part, Seconds duration, Index a,
                                  Index b) {
            const bool computes = activity == Activity::compute;
            const TaskKind kind = computes                       ? TaskKind(work)
                                  : activity == Activity::gather ? TaskKind::gather
                                                                 : TaskKind::reduce;
            const bool opens = a == before || b == before;
            if (a == none) a = pass.rank;  // an idle link waits for the rank's first task
            const Index task = add({kind, Index(work), pass.chunk, pass.micro_batch, part},
                                   pass.rank, computes ? compute_stream : link_stream, duration,
                                   {a, b, opens ? input : none, opens ? partner_input : none});
            if (computes && first_compute == none) first_compute = task;
            return task;
        };
        time_pass(stages_.setting(), stages_.chunk(pass.chunk), pass.kind, units_);
        const auto after = lay_out_pass(units_, Streams<Index>{before, latest.link}, add_part);
        latest.compute = after.compute;
        latest.link = after.link;

        const PassMemory memory = pass_memory(stages_.totals(pass.chunk), work);
        change_memory(first_compute, pass.rank, memory.takes, 1);
        change_memory(latest.compute, pass.rank, memory.returns, -1);
    }

    void add_send(const Instruction& pass) {
        Latest& latest = ranks_[pass.rank];
        const Work work = work_of(pass.kind);
        latest.send =
            add({TaskKind::send, Index(work), pass.chunk, pass.micro_batch}, pass.rank, send_stream,
                stages_.send(pass.chunk, work), {latest.compute, latest.send});
        mailboxes_[pass.outbox] = latest.send;
        if (blocking_sends_) latest.compute = latest.send;
    }

    /// The gradient norm is global, so no optimizer starts until every rank has reduced.
    void close_step() {
        for (Index rank = 0; rank < std::ssize(ranks_); ++rank) {
            Latest& latest = ranks_[rank];
            if (const Seconds reduce = stages_.rank(rank).late_reduce; reduce > 0) {
                latest.link = add({TaskKind::reduce}, rank, link_stream, reduce,
                                  {latest.compute, latest.link});
            }
        }
        const Index norm =
            add({TaskKind::optimizer, none, none, none, 0}, 0, compute_stream, 0, {});
        for (const Latest& latest : ranks_) link(latest.compute, norm), link(latest.link, norm);

        for (Index rank = 0; rank < std::ssize(ranks_); ++rank) {
            const RankTotals& totals = stages_.rank(rank);
            Index last = norm;
            if (totals.optimizer > 0) {
                last = add({TaskKind::optimizer}, rank, compute_stream, totals.optimizer, {norm});
            }
            if (totals.late_gather > 0) {
                add({TaskKind::gather}, rank, link_stream, totals.late_gather, {last});
            }
        }
    }

    const Stages& stages_;
    const bool blocking_sends_;
    std::vector<Latest> ranks_;
    std::vector<Index> mailboxes_;
    Index partner_input_ = none;  ///< what the next pass waits for on behalf of its pair
    std::vector<UnitTimes> units_;
    LoweredStep step_;
};

}  // namespace

LoweredStep lower(const Stages& stages, const Schedule& schedule, bool blocking_sends) {
    return Lowering(stages, schedule, blocking_sends).run(compile(schedule));
}

}  // namespace shardwright::pipeline
