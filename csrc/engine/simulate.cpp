#include "engine/simulate.hpp"

#include <algorithm>
#include <numeric>

#include "common/errors.hpp"
#include "engine/event_queue.hpp"

namespace shardwright {
namespace {

/// The edges grouped by source. Edges that come grouped are used where they lie.
class Successors {
  public:
    explicit Successors(const TaskGraph& graph) : first_(graph.duration.size() + 1) {
        const auto src = graph.edge_src, dst = graph.edge_dst;
        for (Index task : src) ++first_[task + 1];
        std::partial_sum(first_.begin(), first_.end(), first_.begin());

        Index descents = 0;
        for (std::size_t edge = 1; edge < src.size(); ++edge) descents += src[edge] < src[edge - 1];
        if (descents == 0) {
            targets_ = dst.data();
            return;
        }
        grouped_.resize(src.size());
        std::vector<Index> next(first_);
        for (std::size_t edge = 0; edge < src.size(); ++edge) {
            grouped_[next[src[edge]]++] = dst[edge];
        }
        targets_ = grouped_.data();
    }

    std::span<const Index> of(Index task) const {
        return {targets_ + first_[task], targets_ + first_[task + 1]};
    }

  private:
    std::vector<Index> first_;
    std::vector<Index> grouped_;
    const Index* targets_;
};

/// A resource and the tasks that wait for it, as a linked list.
struct Line {
    bool busy = false;
    Index first = none;
    Index last = none;
};

class Replay {
  public:
    Replay(const TaskGraph& graph, TaskTimes times, Index resources)
        : graph_(graph),
          times_(times),
          successors_(graph),
          blocked_(graph.duration.size()),
          lines_(resources) {
        for (Index task : graph.edge_dst) ++blocked_[task];
    }

    [[gnu::flatten]] Seconds run(Interrupt& interrupt) {
        const auto tasks = static_cast<Index>(blocked_.size());
        for (Index task = 0; task < tasks; ++task) {
            if (blocked_[task] == 0) admit(task, 0, none);
        }
        for (unsigned handled = 1; !events_.empty(); ++handled) {
            const auto event = events_.pop();
            release_resource(event.task, event.time);
            admit_successors(event.task, event.time);
            if (handled % (1 << 16) == 0) interrupt.poll();
        }
        if (started_ < tasks) reject_cycle(graph_, blocked_);
        if (makespan_ == infinity) reject("the durations add up to more than a float can hold");
        return makespan_;
    }

  private:
    /// A ready task's count of unfinished predecessors is spent, so it holds the list's link.
    /// Links are stored below zero, which keeps "blocked" meaning "positive".
    static Index as_link(Index task) { return ~task; }

    void start(Index task, Seconds now, Index cause, bool needs_event) {
        const Seconds finish = now + graph_.duration[task];
        times_.start[task] = now;
        times_.finish[task] = finish;
        if (!times_.cause.empty()) times_.cause[task] = cause;
        makespan_ = std::max(makespan_, finish);
        ++started_;
        if (needs_event) events_.push(finish, task);
    }

    void admit(Index task, Seconds now, Index cause) {
        const Index resource = graph_.resource[task];
        if (resource == unlimited) return start(task, now, cause, !successors_.of(task).empty());
        Line& line = lines_[resource];
        if (!line.busy) {
            line.busy = true;
            return start(task, now, cause, true);
        }
        if (line.first == none) {
            line.first = task;
        } else {
            blocked_[line.last] = as_link(task);
        }
        line.last = task;
    }

    void release_resource(Index finished, Seconds now) {
        const Index resource = graph_.resource[finished];
        if (resource == unlimited) return;
        Line& line = lines_[resource];
        const Index waiting = line.first;
        line.busy = waiting != none;
        if (!line.busy) return;
        line.first = as_link(blocked_[waiting]);
        start(waiting, now, finished, true);
    }

    void admit_successors(Index finished, Seconds now) {
        auto successors = successors_.of(finished);
        if (successors.size() > 1 && !std::ranges::is_sorted(successors)) [[unlikely]] {
            successors = in_order(successors);
        }
        for (Index task : successors) {
            if (--blocked_[task] == 0) admit(task, now, finished);
        }
    }

    [[gnu::noinline]] std::span<const Index> in_order(std::span<const Index> tasks) {
        scratch_.assign(tasks.begin(), tasks.end());
        std::ranges::sort(scratch_);
        return scratch_;
    }

    const TaskGraph graph_;
    const TaskTimes times_;
    const Successors successors_;
    std::vector<Index> blocked_;
    std::vector<Line> lines_;
    std::vector<Index> scratch_;
    EventQueue events_;
    Index started_ = 0;
    Seconds makespan_ = 0;
};

}  // namespace

Seconds simulate(const TaskGraph& graph, TaskTimes times, Interrupt interrupt) {
    return Replay(graph, times, check(graph)).run(interrupt);
}

std::vector<Index> critical_path(const TaskTimes& times) {
    std::vector<Index> path;
    if (times.finish.empty()) return path;
    auto task = static_cast<Index>(std::ranges::max_element(times.finish) - times.finish.begin());
    for (; task != none; task = times.cause[task]) path.push_back(task);
    std::ranges::reverse(path);
    return path;
}

}  // namespace shardwright
