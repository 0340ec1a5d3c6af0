#include "burst/overlap/bound/relaxed.hpp"

#include <numeric>

namespace shardwright::burst {
namespace {

constexpr std::size_t most_paths = 16;
/// Past this many steps, a block's bound counts no moves.
constexpr double most_block_work = 3e7;

/// One way to run a path: some first tasks in the fork's group, some last ones in the join's,
/// and the others anywhere.
struct Run {
    Seconds length, on_fork, on_join, area;
    Index path;
    bool moves;
    /// Its last move, which takes the join's link.
    Seconds last_move = 0;
};

class BlockBounder {
  public:
    BlockBounder(const Relaxed& relaxed, Block block, const std::vector<bool>& kept)
        : relaxed_(relaxed),
          graph_(relaxed.graph),
          block_(block),
          kept_(kept),
          choices_(graph_.choices()) {
        for (Index task = block.fork + 1; task < block.join; ++task) {
            const auto time = [&](Index c) { return relaxed.time(task, c); };
            fastest_.push_back(relaxed.least(task, time));
            least_area_.push_back(relaxed.least(task, [&](Index c) { return area(task, c); }));
        }
    }

    BlockBound run(Work& work) {
        BlockBound bound{block_, std::vector<Seconds>(choices_), {}, {}};
        for (Index c = 0; c < choices_; ++c) {
            for (Index task = block_.fork + 1; task < block_.join; ++task) {
                bound.still[c] += relaxed_.time(task, c);
            }
        }
        std::vector<Seconds> forward;
        for (Index task = block_.fork + 1; task < block_.join; ++task) {
            forward.push_back(relaxed_.least(task, [&](Index c) {
                return relaxed_.blend.forward(relaxed_.step.passes(task, c).paced);
            }));
        }
        bound.forward = longest(finishes(forward));

        const Seconds floor = std::max(longest(finishes(fastest_)),
                                       std::reduce(least_area_.begin(), least_area_.end()));
        bound.detour.assign(choices_, floor);
        bound.leave.assign(choices_ * choices_, floor);
        find_paths();
        double steps = 0;
        for (const Path& path : paths_) steps += 1.0 * path.edges.size() * path.edges.size();
        steps *= 1.0 * choices_ * choices_ * choices_;
        if (block_.size() > 0 && steps > most_block_work) return bound;
        for (Index from = 0; from < choices_; ++from) {
            if (relaxed_.time(block_.fork, from) < infinity) bound_from(from, bound);
            work.spend(block_.size() > 0 ? steps / choices_ : choices_);
        }
        if (block_.size() > 0) bound.paths = paths_;
        return bound;
    }

  private:
    Index at(Index task) const { return task - block_.fork - 1; }

    /// As a share of all the GPUs.
    Seconds area(Index task, Index choice) const {
        return relaxed_.time(task, choice) * graph_.width(task, choice) / graph_.gpus();
    }

    static Seconds longest(const std::vector<Seconds>& times) {
        return times.empty() ? 0 : std::ranges::max(times);
    }

    /// The earliest of each task, if it takes `times`.
    std::vector<Seconds> finishes(std::vector<Seconds> times) const {
        std::vector<Seconds> start(times.size());
        for (Index task = block_.fork + 1; task < block_.join; ++task) {
            times[at(task)] += start[at(task)];
            for (Index edge : graph_.outputs(task)) {
                if (graph_.dst(edge) >= block_.join) continue;
                Seconds& next = start[at(graph_.dst(edge))];
                next = std::max(next, times[at(task)]);
            }
        }
        return times;
    }

    Index edge_between(Index src, Index dst) const {
        for (Index edge = graph_.first_input(dst); edge < graph_.first_input(dst + 1); ++edge) {
            if (kept_[edge] && graph_.src(edge) == src) return edge;
        }
        return none;
    }

    /// The longest first. An edge from the fork to the join is a path of no tasks.
    void find_paths() {
        for (Index edge : graph_.outputs(block_.fork)) {
            if (kept_[edge] && graph_.dst(edge) == block_.join) paths_.push_back({{}, {edge}});
        }
        const std::vector<Seconds> earliest = finishes(fastest_);
        std::vector<bool> taken(block_.size());
        for (Index left = block_.size(); left > 0 && paths_.size() < most_paths;) {
            Path path = longest_path(taken);
            const Index first = path.tasks.front(), last = path.tasks.back();
            path.edges.insert(path.edges.begin(), edge_between(block_.fork, first));
            path.edges.push_back(edge_between(last, block_.join));
            if (path.edges.front() == none) path.margin = earliest[at(first)] - fastest_[at(first)];
            for (Index task : path.tasks) taken[at(task)] = true;
            left -= path.tasks.size();
            paths_.push_back(std::move(path));
        }
        for (Index task = 0; task < block_.size(); ++task) {
            if (!taken[task]) other_area_ += least_area_[task];
        }
        covers_all_ = std::ranges::find(taken, false) == taken.end();
    }

    Path longest_path(const std::vector<bool>& taken) const {
        std::vector<Seconds> length(block_.size(), -1);
        std::vector<Index> by(block_.size(), none);
        for (Index task = block_.fork + 1; task < block_.join; ++task) {
            if (taken[at(task)]) continue;
            Seconds before = 0;
            for (Index edge = graph_.first_input(task); edge < graph_.first_input(task + 1);
                 ++edge) {
                const Index src = at(graph_.src(edge));
                if (src < 0 || length[src] < before) continue;
                before = length[src];
                by[at(task)] = edge;
            }
            length[at(task)] = before + fastest_[at(task)];
        }
        Path path;
        const auto last = std::max_element(length.rbegin(), length.rend());
        path.tasks.push_back(block_.join - 1 - (last - length.rbegin()));
        for (Index edge; (edge = by[at(path.tasks.back())]) != none;) {
            path.edges.push_back(edge);
            path.tasks.push_back(graph_.src(edge));
        }
        std::ranges::reverse(path.tasks);
        std::ranges::reverse(path.edges);
        return path;
    }

    Seconds stay(Index edge, Index c) const { return edge == none ? 0 : relaxed_.stay(edge, c); }

    Seconds leave(Index edge, Index from, Index to) const {
        return edge == none ? 0 : relaxed_.leave(edge, from, to);
    }

    Seconds least_move(Index edge, Index to) const {
        if (edge == none) return 0;
        return relaxed_.least(graph_.src(edge), [&](Index c) { return leave(edge, c, to); });
    }

    /// Adds the path's runs for each choice of the join, and those without a move to `stays`.
    void list_runs(Index index, Index from, std::vector<std::vector<Run>>& runs,
                   std::vector<Run>& stays) const {
        const auto& [tasks, edges, margin] = paths_[index];
        const Index count = tasks.size();
        // [first task, choice]: the tasks from there on, in the join's group.
        std::vector<Run> ends((count + 1) * choices_, Run{});
        for (Index first = count - 1; first >= 0; --first) {
            for (Index c = 0; c < choices_; ++c) {
                Run& end = ends[first * choices_ + c] = ends[(first + 1) * choices_ + c];
                end.length += relaxed_.time(tasks[first], c) + stay(edges[first + 1], c);
                end.on_join += relaxed_.time(tasks[first], c);
                end.area += area(tasks[first], c);
            }
        }

        Run start{margin, 0, 0, 0, index, false};
        std::vector<Seconds> reach(choices_), next(choices_);
        for (Index stayed = 0; start.length < infinity; ++stayed) {
            // `reach` is when the next task could start with each choice, outside the group.
            for (Index c = 0; c < choices_; ++c) reach[c] = leave(edges[stayed], from, c);
            Seconds between_area = 0;
            for (Index first = stayed;; ++first) {
                for (Index to = 0; to < choices_; ++to) {
                    const Run& end = ends[first * choices_ + to];
                    const Seconds length = start.length + reach[to] + end.length;
                    if (length == infinity) continue;
                    // Branches may share one send from the fork, so that counts only for a skip.
                    const bool counts = first > 0 || (count == 0 && index == 0);
                    const Seconds move = first == stayed ? reach[to] : least_move(edges[first], to);
                    runs[to].push_back({length, start.on_fork, end.on_join,
                                        start.area + between_area + end.area, index, first > stayed,
                                        counts ? move : 0});
                }
                if (first == count) break;
                advance(tasks[first], edges[first + 1], first > stayed ? edges[first] : none, reach,
                        next);
                between_area += least_area_[at(tasks[first])];
            }
            start.length += stay(edges[stayed], from);
            if (stayed == count) {
                stays.push_back(start);
                break;
            }
            start.length += relaxed_.time(tasks[stayed], from);
            start.on_fork += relaxed_.time(tasks[stayed], from);
            start.area += area(tasks[stayed], from);
        }
    }

    /// Runs `task`, and moves its output to another group. `finish` holds when the task before it
    /// finished, which counts if an edge `in` lets this one share its group.
    void advance(Index task, Index out, Index in, std::vector<Seconds>& reach,
                 std::vector<Seconds>& finish) const {
        for (Index c = 0; c < choices_; ++c) {
            const Seconds along = in == none ? infinity : finish[c] + stay(in, c);
            finish[c] = std::min(reach[c], along) + relaxed_.time(task, c);
        }
        std::ranges::fill(reach, infinity);
        for (Index c = 0; c < choices_; ++c) {
            for (Index to = 0; finish[c] < infinity && to < choices_; ++to) {
                reach[to] = std::min(reach[to], finish[c] + leave(out, c, to));
            }
        }
    }

    /// The least time within which each path has a run, and the groups and GPUs bear those runs.
    Seconds least_time(std::vector<Run>& runs) const {
        std::ranges::sort(runs, {}, &Run::length);
        std::vector<Run> lightest(paths_.size(),
                                  {0, infinity, infinity, infinity, 0, false, infinity});
        Seconds best = infinity;
        for (const Run& run : runs) {
            if (run.length >= best) break;
            Run& own = lightest[run.path];
            own.on_fork = std::min(own.on_fork, run.on_fork);
            own.on_join = std::min(own.on_join, run.on_join);
            own.area = std::min(own.area, run.area);
            own.last_move = std::min(own.last_move, run.last_move);
            Seconds on_fork = 0, on_join = 0, moves = 0, total_area = other_area_;
            for (const Run& each : lightest) {
                on_fork += each.on_fork;
                on_join += each.on_join;
                total_area += each.area;
                moves += each.last_move;
            }
            best = std::min(best, std::max({run.length, on_fork, on_join, total_area, moves}));
        }
        return best;
    }

    void bound_from(Index from, BlockBound& bound) const {
        std::vector<std::vector<Run>> runs(choices_);
        std::vector<Run> returning;
        for (Index path = 0; path < std::ssize(paths_); ++path) {
            list_runs(path, from, runs, returning);
        }
        for (const Run& run : returning)
            bound.still[from] = std::max(bound.still[from], run.length);

        Seconds shortest_move = covers_all_ ? infinity : 0;
        for (Run run : runs[from]) {
            if (!run.moves) continue;
            shortest_move = std::min(shortest_move, run.length);
            run.on_fork += run.on_join;
            returning.push_back(run);
        }
        Seconds& detour = bound.detour[from];
        detour = std::max({detour, shortest_move, least_time(returning)});
        for (Index to = 0; to < choices_; ++to) {
            Seconds& time = bound.leave[from * choices_ + to];
            time = std::max(time, least_time(runs[to]));
        }
    }

    const Relaxed& relaxed_;
    const Graph& graph_;
    Block block_;
    const std::vector<bool>& kept_;
    Index choices_;
    /// For each task of the block.
    std::vector<Seconds> fastest_, least_area_;
    std::vector<Path> paths_;
    bool covers_all_ = true;
    /// Of the tasks on no path.
    Seconds other_area_ = 0;
};

}  // namespace

Relaxed::Relaxed(const Step& of, Ceilings ceilings, Blend mix, Update counted)
    : step(of), graph(of.graph), blend(mix), update(counted) {
    for (Index task = 0; task < graph.tasks(); ++task) {
        for (Index choice = 0; choice < graph.choices(); ++choice) {
            const Passes& passes = step.passes(task, choice);
            Seconds time = blend.both(passes.paced);
            if (update != Update::of_group) time += mean_update(task, choice);
            time_.push_back(ceilings.allow(passes) ? time : infinity);
        }
    }
}

double Relaxed::share(Index task, Index choice) const {
    const Index width = graph.width(task, choice), domain = graph.domain_size();
    if (update != Update::of_full_domains) return 1.0 * width / graph.gpus();
    // It spans as few domains as it can, so the last must hold what the full ones do not.
    const Index last = graph.gpus() % domain;
    const bool can_use_last = (width - 1) % domain < last;
    return 1.0 * std::max(width - last * can_use_last, 0) / (graph.gpus() - last);
}

BlockBound bound_block(const Relaxed& relaxed, Block block, const std::vector<bool>& kept,
                       Work& work) {
    return BlockBounder(relaxed, block, kept).run(work);
}

}  // namespace shardwright::burst
