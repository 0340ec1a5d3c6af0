#include "burst/overlap/dealer.hpp"

#include <numeric>
#include <utility>

#include "burst/costs.hpp"

namespace shardwright::burst {
namespace {

constexpr Index most_lanes = Branches::most_lanes;
constexpr Index most_rounds = 4;
/// A shorter path or a lighter lane counts a little by itself, as a second move may need it.
constexpr double relief = 0.02;
/// A start that takes this many times as long as the best deal so far is not followed.
constexpr double hopeless = 1.4;

using Halves = std::pair<Index, Index>;

/// When each half of a lane is next free.
struct Streams {
    Seconds free[2 * Branches::most_whole] = {};

    Seconds of(Halves a) const { return std::max(free[a.first], free[a.second]); }

    /// These give the finish.
    Seconds run(Seconds ready, Seconds duration, Halves a) {
        return free[a.first] = free[a.second] = std::max(ready, of(a)) + duration;
    }
    Seconds run(Seconds ready, Seconds duration, Halves a, Halves b) {
        return free[b.first] = free[b.second] = run(std::max(ready, of(b)), duration, a);
    }
};

/// Times a block on given lanes, as `Replay` would.
class Timer {
  public:
    Timer(const Branches& branches, Blend blend)
        : branches_(branches),
          blend_(blend),
          tasks_(branches.own.size()),
          moves_(branches.edges.size()),
          sends_(branches.edges.size()) {
        for (std::size_t at = 0; at < tasks_.size(); ++at) {
            for (Index lane = 0; lane < branches.lanes; ++lane) {
                tasks_[at].times[lane] = blend.both(branches.own[at][lane]);
            }
        }
        for (const Branches::Edge& edge : branches.edges) ++tasks_[edge.dst].end_input;
        for (std::size_t at = 1; at < tasks_.size(); ++at) {
            tasks_[at].first_input = tasks_[at - 1].end_input;
            tasks_[at].end_input += tasks_[at].first_input;
        }
    }

    /// Fills in the deal's order and time, and gives its score. Gives up if that is sure to reach
    /// `cutoff`.
    Seconds score(Deal& deal, Seconds cutoff) {
        Streams load;
        for (std::size_t at = 0; at < tasks_.size(); ++at) {
            Task& task = tasks_[at];
            task.time = task.times[deal.lane[at]];
            task.halves = branches_.halves(deal.lane[at]);
            const auto [first, last] = task.halves;
            load.free[first] += task.time;
            if (last != first) load.free[last] += task.time;
        }
        const Seconds fullest = std::ranges::max(load.free);
        if (fullest >= cutoff) return infinity;
        const Seconds longest = find_releases(deal.lane), strain = relief * (fullest + longest);
        if (std::max(fullest, longest) + strain >= cutoff) return infinity;
        sort_by_urgency(deal.order);
        share_sends(deal);
        for (Pace pace : {by_device, by_host}) {
            deal.time.forward[pace] = forward(deal, pace);
            deal.time.backward[pace] = backward(deal, pace);
        }
        return blend_.both(deal.time) + strain;
    }

  private:
    struct Task {
        /// On each lane, and on its own.
        Seconds times[most_lanes] = {}, time = 0;
        Halves halves;
        Index first_input = 0, end_input = 0;
        /// The longest paths, with moves: to its finish, and from its start.
        Seconds top = 0, bottom = 0;
        /// Those before the last move ahead of it, and from the first move after it.
        Seconds release = 0, delivery = 0;
        /// The edges that send its output, one for each lane that needs it.
        Index sends[most_lanes] = {}, send_count = 0;
        Seconds ready = 0, arrival[most_lanes] = {};
    };

    Seconds both_ways(Index edge) const {
        return moves_[edge] * (1 + branches_.edges[edge].returns);
    }

    /// Gives the longest path.
    Seconds find_releases(const std::vector<Index>& lane) {
        for (Task& task : tasks_) {
            Seconds start = 0, release = 0;
            for (Index at = task.first_input; at < task.end_input; ++at) {
                const Branches::Edge& edge = branches_.edges[at];
                moves_[at] = edge.move[lane[edge.src] * most_lanes + lane[edge.dst]];
                const Seconds arrival = tasks_[edge.src].top + both_ways(at);
                start = std::max(start, arrival);
                release = std::max(release, moves_[at] > 0 ? arrival : tasks_[edge.src].release);
            }
            task.top = start + task.time;
            task.release = release;
        }
        return tasks_.back().top;
    }

    /// Tasks that another lane waits for go first, and those that wait for one go last. Backward
    /// runs the order in reverse, where the two change places.
    void sort_by_urgency(std::vector<Index>& order) {
        for (Task& task : tasks_) task.bottom = task.delivery = 0;
        for (Index at = std::ssize(moves_) - 1; at >= 0; --at) {
            Task& source = tasks_[branches_.edges[at].src];
            const Task& reader = tasks_[branches_.edges[at].dst];
            const Seconds rest = both_ways(at) + reader.bottom;
            source.bottom = std::max(source.bottom, source.time + rest);
            source.delivery = std::max(source.delivery, moves_[at] > 0 ? rest : reader.delivery);
        }
        const auto key = [&](Index at) {
            return std::pair(branches_.bucket[at], tasks_[at].release - tasks_[at].delivery);
        };
        order.resize(tasks_.size());
        order[0] = 0;
        for (Index at = 1; at < std::ssize(order); ++at) {
            Index turn = at;
            for (; turn > 1 && key(at) < key(order[turn - 1]); --turn)
                order[turn] = order[turn - 1];
            order[turn] = at;
        }
    }

    void share_sends(const Deal& deal) {
        for (Task& task : tasks_) task.send_count = 0;
        for (Index reader : deal.order) {
            for (Index at = tasks_[reader].first_input; at < tasks_[reader].end_input; ++at) {
                Task& source = tasks_[branches_.edges[at].src];
                sends_[at] = moves_[at] > 0;
                for (Index other : std::span(source.sends, source.send_count)) {
                    if (deal.lane[branches_.edges[other].dst] == deal.lane[reader]) sends_[at] = 0;
                }
                if (sends_[at]) source.sends[source.send_count++] = at;
            }
        }
    }

    Seconds forward(const Deal& deal, Pace pace) {
        Streams compute, link;
        Seconds done = 0;
        for (Index at : deal.order) {
            Task& task = tasks_[at];
            const Index lane = deal.lane[at];
            Seconds ready = 0;
            for (Index edge = task.first_input; edge < task.end_input; ++edge) {
                ready = std::max(ready, tasks_[branches_.edges[edge].src].arrival[lane]);
            }
            done = compute.run(ready, branches_.own[at][lane].forward[pace], task.halves);
            std::ranges::fill(task.arrival, done);
            for (Index edge : std::span(task.sends, task.send_count)) {
                const Index reader = branches_.edges[edge].dst;
                task.arrival[deal.lane[reader]] =
                    link.run(done, moves_[edge], task.halves, tasks_[reader].halves);
            }
        }
        return done;
    }

    Seconds backward(const Deal& deal, Pace pace) {
        Streams compute, link;
        Seconds done = 0;
        for (Task& task : tasks_) task.ready = 0;
        for (auto at = deal.order.rbegin(); at != deal.order.rend(); ++at) {
            const Task& task = tasks_[*at];
            const Seconds duration = branches_.own[*at][deal.lane[*at]].backward[pace];
            done = compute.run(task.ready, duration, task.halves);
            for (Index edge = task.first_input; edge < task.end_input; ++edge) {
                Task& source = tasks_[branches_.edges[edge].src];
                Seconds arrival = done;
                if (sends_[edge] && branches_.edges[edge].returns) {
                    arrival = link.run(done, moves_[edge], task.halves, source.halves);
                }
                source.ready = std::max(source.ready, arrival);
            }
        }
        return done;
    }

    const Branches& branches_;
    Blend blend_;
    std::vector<Task> tasks_;
    /// For each edge: its time one way, and whether no earlier send brings its tensor.
    std::vector<Seconds> moves_;
    std::vector<Index> sends_;
};

std::vector<Index> range(Index first, Index end) {
    std::vector<Index> all(end - first);
    std::iota(all.begin(), all.end(), first);
    return all;
}

/// A local search that gives one path at a time its best lanes.
class Descent {
  public:
    Descent(const Branches& branches, Blend blend, Index join_lane, Work& work)
        : branches_(branches),
          blend_(blend),
          join_lane_(join_lane),
          work_(work),
          timer_(branches, blend) {
        find_paths();
    }

    /// Single moves can lead away from a deal that needs several, so there are a few starts.
    Deal run() {
        const Index whole = branches_.whole, lanes = branches_.lanes;
        Scored best = descend(scored(balanced({0})), whole);
        const auto start_on = [&](std::vector<Index> among, Index movable) {
            Scored found = scored(balanced(among));
            if (found.score > hopeless * best.score) return;
            found = descend(std::move(found), movable);
            if (improves(found.score, best.score)) best = std::move(found);
        };
        if (whole > 1) start_on(range(0, whole), whole);
        if (lanes > whole) start_on(range(whole, lanes), lanes);
        if (lanes > whole && whole > 1) start_on({0, lanes - 2, lanes - 1}, lanes);
        return best.deal;
    }

  private:
    struct Scored {
        Deal deal;
        Seconds score;
    };

    /// Each task is on one. The longest come first.
    void find_paths() {
        const Index join = std::ssize(branches_.own) - 1;
        std::vector<Index> path_of(join, none);
        std::vector<std::vector<Index>> paths;
        for (auto edge = branches_.edges.begin(); edge->dst < join; ++edge) {
            const Index before = path_of[edge->src];
            if (path_of[edge->dst] != none) continue;
            if (before != none && paths[before].back() == edge->src) {
                path_of[edge->dst] = before;
            } else if (std::next(edge)->dst != edge->dst) {
                path_of[edge->dst] = paths.size();
                paths.emplace_back();
            }
            if (path_of[edge->dst] != none) paths[path_of[edge->dst]].push_back(edge->dst);
        }
        for (std::vector<Index>& path : paths) {
            Seconds length = 0;
            for (Index task : path) length += blend_.both(branches_.own[task][0]);
            paths_.emplace(length, std::move(path));
        }
    }

    /// Whole paths, each on that of the lanes `among` which would finish it first.
    std::vector<Index> balanced(const std::vector<Index>& among) const {
        std::vector<Seconds> load(branches_.lanes);
        std::vector<Index> lane(branches_.own.size());
        for (const auto& [_, path] : paths_) {
            const auto finish = [&](Index own) {
                Seconds time = load[own];
                for (Index task : path) time += blend_.both(branches_.own[task][own]);
                return time;
            };
            Index first = std::ranges::min(among, {}, finish);
            if (finish(first) == infinity) first = 0;
            load[first] = finish(first);
            for (Index task : path) lane[task] = first;
        }
        return lane;
    }

    Scored scored(std::vector<Index> lane) {
        lane.back() = join_lane_;
        Deal deal{std::move(lane), {}, {}};
        const Seconds score = timer_.score(deal, infinity);
        return {std::move(deal), score};
    }

    /// Moves paths among the first so many `lanes`.
    Scored descend(Scored best, Index lanes) {
        std::size_t unchanged = 0;
        for (Index round = 0; round < most_rounds; ++round) {
            for (const auto& [_, path] : paths_) {
                if (unchanged++ == paths_.size()) break;
                if (move(path, lanes, best.deal, best.score)) unchanged = 1;
            }
            if (unchanged > paths_.size()) break;
        }
        return best;
    }

    /// Tries the path with some first tasks on the fork's lane, some last ones on the join's, and
    /// the others together on any lane. Gives whether that helped.
    bool move(const std::vector<Index>& path, Index lanes, Deal& best, Seconds& least) {
        const Seconds before = least;
        // Of whole lanes that are still empty, the first stands for all.
        if (lanes == branches_.whole) lanes = std::min(lanes, std::ranges::max(best.lane) + 2);
        const Index count = path.size();
        tried_.lane = best.lane;
        for (Index first = 0; first <= count; ++first) {
            for (Index end = first; end <= count; ++end) {
                for (Index lane = 0; lane < lanes; ++lane) {
                    const bool is_new = end > first ? lane != 0 && lane != join_lane_
                                                    : lane == 0 && (join_lane_ != 0 || first == 0);
                    if (!is_new) continue;
                    for (Index at = 0; at < count; ++at) {
                        tried_.lane[path[at]] = at < first ? 0 : at < end ? lane : join_lane_;
                    }
                    if (const Seconds score = timer_.score(tried_, least); improves(score, least)) {
                        least = score;
                        best = tried_;
                    }
                    work_.spend(8 * branches_.own.size());
                }
            }
        }
        return least < before;
    }

    const Branches& branches_;
    Blend blend_;
    Index join_lane_;
    Work& work_;
    Timer timer_;
    std::multimap<Seconds, std::vector<Index>, std::greater<>> paths_;
    Deal tried_;
};

}  // namespace

const Deal& Dealer::deal(const Branches& branches, Blend blend, Index join_lane, Work& work) {
    const std::pair key(blend, join_lane);
    if (const auto known = deals_.find(key); known != deals_.end()) return known->second;
    return deals_[key] = Descent(branches, blend, join_lane, work).run();
}

}  // namespace shardwright::burst
