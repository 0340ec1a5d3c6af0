#include "pipeline/step/lowering.hpp"

#include <utility>

#include "common/errors.hpp"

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
        ByCategory held = {};
    };

    Index add(TaskLabel label, Index rank, Stream stream, Seconds duration,
              std::initializer_list<Index> after) {
        if (step_.duration.size() == max_lowered_tasks) {
            reject("this step's timeline has over ", max_lowered_tasks,
                   " tasks, which is the limit; use fewer micro-batches");
        }
        const auto task = static_cast<Index>(step_.duration.size());
        step_.duration.push_back(duration);
        const Index first_host_link = Index(ranks_.size()) * streams_per_rank;
        step_.resource.push_back(stream == host_stream ? first_host_link + rank
                                                       : rank * streams_per_rank + stream);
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

    /// Moves the rank's memory to `level`. The engine takes at a task's start, and frees at its
    /// end.
    void change_memory(Index rank, const ByCategory& level, auto taker, auto freer) {
        ByCategory& held = ranks_[rank].held;
        for (const bool takes : {false, true}) {
            Index task = none;
            for (Index category = 0; category < std::ssize(level); ++category) {
                const Bytes change = level[category] - held[category];
                if (change == 0 || (change > 0) != takes) continue;
                if (task == none) task = takes ? taker() : freer();
                step_.memory_task.push_back(task);
                step_.memory_rank.push_back(rank);
                step_.memory_category.push_back(category);
                step_.memory_bytes.push_back(change);
            }
        }
        held = level;
    }

    /// A task of no duration, for a change of memory that no other task's start or end can carry.
    Index mark(TaskLabel label, Index rank, Index input = none) {
        Index& compute = ranks_[rank].compute;
        return compute = add(label, rank, compute_stream, 0, {compute, input});
    }

    /// Task `r` opens the step on rank `r`.
    void open_step() {
        const Seconds overhead = stages_.overhead();
        for (Index rank = 0; rank < std::ssize(ranks_); ++rank) {
            ranks_[rank].compute = add({TaskKind::overhead}, rank, compute_stream, overhead, {});
            const auto opening = [&] { return rank; };
            change_memory(rank, resident_memory(totals_[rank], stages_.accumulates()), opening,
                          opening);
        }
    }

    void add_pass(const Instruction& pass) {
        Latest& latest = ranks_[pass.rank];
        const Work work = work_of(pass.kind);
        const Index input = pass.inbox == none ? none : mailboxes_[pass.inbox];
        const Index partner_input = std::exchange(partner_input_, none);
        const auto marker = [&](Index part, Index after) {
            return mark({TaskKind::overhead, Index(work), pass.chunk, pass.micro_batch, part},
                        pass.rank, after);
        };

        const Chunk& chunk = stages_.chunk(pass.chunk);
        auto [fullest, left] = walk_pass<ByCategory>(chunk, work, stages_.accumulates());
        ByCategory freed = latest.held;
        for (std::size_t i = 0; i < freed.size(); ++i) {
            fullest[i] += latest.held[i], left[i] += latest.held[i];
            freed[i] = std::min(freed[i], fullest[i]);
        }
        const auto opening = [&] { return marker(0, input); };
        change_memory(pass.rank, freed, opening, opening);
        const Index before = latest.compute;
        Index first_compute = none;

        // Whatever waits for the stream's previous task waits for the input too.
        const auto add_part = [&](Activity activity, Index part, Seconds duration, Index a,
                                  Index b) {
            const TaskKind kinds[] = {TaskKind::gather, TaskKind::unpack, TaskKind(work),
                                      TaskKind::pack,   TaskKind::reduce, TaskKind::fetch,
                                      TaskKind::flush};
            const Stream streams[] = {link_stream, compute_stream, compute_stream, compute_stream,
                                      link_stream, host_stream,    host_stream};
            const Stream stream = streams[Index(activity)];
            const TaskKind kind = kinds[Index(activity)];
            const bool opens = a == before || b == before;
            if (a == none) a = pass.rank;  // an idle link waits for the rank's first task
            const Index task =
                add({kind, Index(work), pass.chunk, pass.micro_batch, part}, pass.rank, stream,
                    duration, {a, b, opens ? input : none, opens ? partner_input : none});
            if (stream == compute_stream && first_compute == none) first_compute = task;
            return task;
        };
        time_pass(chunk, pass.kind, units_);
        const auto after =
            lay_out_pass(units_, work, Streams<Index>{before, latest.link}, add_part);
        latest.compute = after.compute;
        latest.link = after.link;

        const auto first = [&] { return first_compute; };
        change_memory(pass.rank, fullest, first, first);
        change_memory(
            pass.rank, left, [&] { return marker(1, none); }, [&] { return after.compute; });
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
            const Totals& totals = totals_[rank];
            Index last = norm;
            if (totals.late_copy > 0) {
                last = add({TaskKind::offload}, rank, host_stream, totals.late_copy, {norm});
            }
            if (const Seconds update = totals.optimizer - totals.late_copy;
                update > 0 || totals.update > 0) {
                last = add({TaskKind::optimizer}, rank, compute_stream, update, {last});
                change_memory(
                    rank, update_memory(totals), [&] { return last; }, [&] { return norm; });
            }
            if (totals.late_gather > 0) {
                add({TaskKind::gather}, rank, link_stream, totals.late_gather, {last});
            }
        }
    }

    const Stages& stages_;
    const std::vector<Totals> totals_ = stages_.totals();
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
