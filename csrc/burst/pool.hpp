#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "burst/tables.hpp"

namespace shardwright::burst {

/// The GPUs from the previous run's `end` up to this one come free at the same time.
struct Run {
    Index end;
    Seconds free;
};

/// When each GPU comes free. Its size follows the tasks that are running, not the GPU count.
using Pool = std::span<const Run>;

/// When all of `ranks` are free.
inline Seconds free_at(Pool pool, Ranks ranks) {
    Seconds time = 0;
    for (const Run& run : pool) {
        if (run.end > ranks.first) time = std::max(time, run.free);
        if (run.end >= ranks.end()) break;
    }
    return time;
}

/// The GPU-time that is used or lost if nothing more starts before `now`.
inline Seconds area_until(Pool pool, Seconds now) {
    Seconds area = 0;
    Index first = 0;
    for (const Run& run : pool) {
        area += (run.end - first) * std::max(run.free, now);
        first = run.end;
    }
    return area;
}

/// Whether every GPU comes free in `a` no later than in `b`.
inline bool no_later(Pool a, Pool b) {
    for (auto x = a.begin(), y = b.begin(); x != a.end();) {
        if (x->free > y->free) return false;
        const Index end = std::min(x->end, y->end);
        x += x->end == end;
        y += y->end == end;
    }
    return true;
}

/// Appends runs to a vector, joining neighbours that come free together.
class PoolWriter {
  public:
    explicit PoolWriter(std::vector<Run>& runs) : runs_(runs), begin_(runs.size()) {}

    /// The pool after a task takes `ranks` until `finish`. Nothing else is free before `now`.
    void take_ranks(Pool pool, Ranks ranks, Seconds now, Seconds finish) {
        for (const Run& run : pool) {
            extend(std::min(run.end, ranks.first), std::max(run.free, now));
            if (run.end < ranks.end()) continue;
            extend(ranks.end(), finish);
            extend(run.end, std::max(run.free, now));
        }
    }

    /// The same for interchangeable GPUs, which are kept sorted by when they come free.
    void take_earliest(Pool pool, Index count, Seconds now, Seconds finish) {
        auto run = pool.begin();
        for (; run != pool.end() && run->free <= finish; ++run) {
            extend(run->end - count, std::max(run->free, now));
        }
        extend(written_ + count, finish);
        for (; run != pool.end(); ++run) extend(run->end, run->free);
    }

  private:
    void extend(Index end, Seconds free) {
        if (end <= written_) return;
        if (runs_.size() > begin_ && runs_.back().free == free) {
            runs_.back().end = end;
        } else {
            runs_.push_back({end, free});
        }
        written_ = end;
    }

    std::vector<Run>& runs_;
    std::size_t begin_;
    Index written_ = 0;
};

}  // namespace shardwright::burst
