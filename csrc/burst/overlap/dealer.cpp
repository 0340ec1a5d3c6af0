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
/// A start on halves that takes this many times as long as the best deal so far is not followed.
constexpr double hopeless = 1.4;
/// Blocks are dealt from each start at the first blends, and from the best deal so far at the
/// others. Neither pace is ever ignored, so that it can break ties.
constexpr Blend first_blends[] = {{0.05, 0.3}, {0.95, 0.95}};
constexpr Blend other_blends[] = {{0.05, 0.05}, {0.5, 0.5}, {0.05, 0.95}, {0.05, 0.6}, {0.6, 0.95}};

using Strips = Branches::Strips;

/// A time at each `Pace`. Both replays take the same steps, so they run as one.
struct AtPaces {
    Seconds at[2] = {};

    static AtPaces of(const Seconds (&times)[2]) { return {{times[0], times[1]}}; }
    static AtPaces both(Seconds time) { return {{time, time}}; }

    friend AtPaces operator+(AtPaces a, AtPaces b) {
        return {{a.at[0] + b.at[0], a.at[1] + b.at[1]}};
    }
    friend AtPaces max(AtPaces a, AtPaces b) {
        return {{std::max(a.at[0], b.at[0]), std::max(a.at[1], b.at[1])}};
    }
};

/// When each strip is next free.
struct Streams {
    AtPaces free[most_lanes];

    AtPaces after(AtPaces ready, Strips a) const {
        for (Index at = a.first; at < a.end; ++at) ready = max(ready, free[at]);
        return ready;
    }

    AtPaces hold(AtPaces finish, Strips a) {
        for (Index at = a.first; at < a.end; ++at) free[at] = finish;
        return finish;
    }

    /// These give the finish.
    AtPaces run(AtPaces ready, AtPaces duration, Strips a) {
        return hold(after(ready, a) + duration, a);
    }
    AtPaces send(AtPaces ready, Seconds duration, Strips a, Strips b) {
        return hold(run(after(ready, b), AtPaces::both(duration), a), b);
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
            for (Index lane = 0; lane < std::ssize(branches.lanes); ++lane) {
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
        Seconds load[most_lanes] = {};
        for (std::size_t at = 0; at < tasks_.size(); ++at) {
            Task& task = tasks_[at];
            task.time = task.times[deal.lane[at]];
            task.strips = branches_.lanes[deal.lane[at]];
            for (Index strip = task.strips.first; strip < task.strips.end; ++strip) {
                load[strip] += task.time;
            }
        }
        const Seconds fullest = std::ranges::max(load);
        if (fullest >= cutoff) return infinity;
        const Seconds longest = find_releases(deal.lane), strain = relief * (fullest + longest);
        if (std::max(fullest, longest) + strain >= cutoff) return infinity;
        sort_by_urgency(deal.order);
        share_sends(deal);
        std::ranges::copy(forward(deal).at, deal.time.forward);
        std::ranges::copy(backward(deal).at, deal.time.backward);
        return blend_.both(deal.time) + strain;
    }

  private:
    struct Task {
        /// On each lane, and on its own.
        Seconds times[most_lanes] = {}, time = 0;
        Strips strips;
        Index first_input = 0, end_input = 0;
        /// The longest paths, with moves: to its finish, and from its start.
        Seconds top = 0, bottom = 0;
        /// Those before the last move ahead of it, and from the first move after it.
        Seconds release = 0, delivery = 0;
        /// The edges that send its output, one for each lane that needs it.
        Index sends[most_lanes] = {}, send_count = 0;
        /// In forward, when its output is ready, and has reached each lane; in backward, its
        /// gradient.
        AtPaces ready, arrival[most_lanes];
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

    AtPaces forward(const Deal& deal) {
        Streams compute, link;
        AtPaces done;
        for (Index at : deal.order) {
            Task& task = tasks_[at];
            const Index lane = deal.lane[at];
            AtPaces ready;
            for (Index edge = task.first_input; edge < task.end_input; ++edge) {
                const Task& source = tasks_[branches_.edges[edge].src];
                ready = max(ready, moves_[edge] > 0 ? source.arrival[lane] : source.ready);
            }
            done = compute.run(ready, AtPaces::of(branches_.own[at][lane].forward), task.strips);
            task.ready = done;
            for (Index edge : std::span(task.sends, task.send_count)) {
                const Index reader = branches_.edges[edge].dst;
                task.arrival[deal.lane[reader]] =
                    link.send(done, moves_[edge], task.strips, tasks_[reader].strips);
            }
        }
        return done;
    }

    AtPaces backward(const Deal& deal) {
        Streams compute, link;
        AtPaces done;
        for (Task& task : tasks_) task.ready = {};
        for (auto at = deal.order.rbegin(); at != deal.order.rend(); ++at) {
            const Task& task = tasks_[*at];
            const AtPaces duration = AtPaces::of(branches_.own[*at][deal.lane[*at]].backward);
            done = compute.run(task.ready, duration, task.strips);
            for (Index edge = task.first_input; edge < task.end_input; ++edge) {
                Task& source = tasks_[branches_.edges[edge].src];
                AtPaces arrival = done;
                if (sends_[edge] && branches_.edges[edge].returns) {
                    arrival = link.send(done, moves_[edge], task.strips, source.strips);
                }
                source.ready = max(source.ready, arrival);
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
    std::vector<Deal> from_each_start() {
        const Index whole = branches_.whole, narrow = whole + branches_.halves;
        std::vector<Deal> found;
        Seconds least = infinity;
        const auto start_on = [&](std::vector<Index> among, Index movable) {
            Scored own = scored(balanced(among));
            if (movable > whole && own.score > hopeless * least) return;
            own = descend(std::move(own), movable);
            least = std::min(least, own.score);
            if (own.score < infinity) found.push_back(std::move(own.deal));
        };
        start_on({0}, whole);
        if (whole > 1) start_on(range(0, whole), whole);
        if (narrow < std::ssize(branches_.lanes)) start_on({narrow}, whole);
        if (narrow > whole) start_on(range(whole, narrow), narrow);
        if (narrow > whole && whole > 1) start_on({0, narrow - 2, narrow - 1}, narrow);
        return found;
    }

    /// Descends from the best of those, or from no branches side by side.
    Deal from_best_of(std::span<const Deal> starts) {
        Scored best = scored(balanced({0}));
        for (const Deal& start : starts) {
            Scored own = scored(start.lane);
            if (improves(own.score, best.score)) best = std::move(own);
        }
        return descend(std::move(best), branches_.whole + branches_.halves).deal;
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
        std::vector<Seconds> load(branches_.lanes.size());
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
        lane.front() = branches_.fork_lane;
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
        const Index count = path.size(), fork_lane = branches_.fork_lane;
        if (lanes == branches_.whole) lanes = std::min(lanes, last_whole(best) + 2);
        tried_.lane = best.lane;
        const std::vector<Index> cuts = likely_cuts(path, best);
        for (auto cut = cuts.begin(); cut != cuts.end(); ++cut) {
            const Index first = *cut;
            for (Index end : std::span(cut, cuts.end())) {
                for (Index lane = 0; lane < lanes; ++lane) {
                    const bool is_new = end > first
                                            ? lane != fork_lane && lane != join_lane_
                                            : lane == 0 && (join_lane_ != fork_lane || first == 0);
                    if (!is_new) continue;
                    for (Index at = 0; at < count; ++at) {
                        tried_.lane[path[at]] = at < first ? fork_lane
                                                : at < end ? lane
                                                           : join_lane_;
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

    /// Where a path may change lanes: at every other task and its end, and beside a change that it
    /// has. Later rounds reach the rest.
    std::vector<Index> likely_cuts(const std::vector<Index>& path, const Deal& deal) const {
        const Index count = path.size();
        const auto lane = [&](Index at) {
            return at < 0 ? branches_.fork_lane : at < count ? deal.lane[path[at]] : join_lane_;
        };
        std::vector<Index> cuts;
        for (Index at = 0; at <= count; ++at) {
            const bool is_near = lane(at - 2) != lane(at - 1) || lane(at - 1) != lane(at) ||
                                 lane(at) != lane(at + 1);
            if (at % 2 == 0 || at == count || is_near) cuts.push_back(at);
        }
        return cuts;
    }

    /// The last whole lane in use. Of those after it, the first stands for all.
    Index last_whole(const Deal& deal) const {
        Index last = 0;
        for (Index lane : deal.lane) {
            if (lane < branches_.whole) last = std::max(last, lane);
        }
        return last;
    }

    const Branches& branches_;
    Blend blend_;
    Index join_lane_;
    Work& work_;
    Timer timer_;
    std::multimap<Seconds, std::vector<Index>, std::greater<>> paths_;
    Deal tried_;
};

std::vector<Deal> unbeaten(std::vector<Deal> deals) {
    std::ranges::stable_sort(deals, {}, &Deal::time);
    std::vector<Deal> kept;
    for (Deal& deal : deals) {
        const auto beats = [&](const Deal& own) { return max(own.time, deal.time) == deal.time; };
        if (std::ranges::none_of(kept, beats)) kept.push_back(std::move(deal));
    }
    return kept;
}

}  // namespace

const std::vector<Deal>& Dealer::deals(const Branches& branches, Index join_lane, Work& work) {
    if (const auto known = deals_.find(join_lane); known != deals_.end()) return known->second;
    std::vector<Deal> found;
    for (Blend blend : first_blends) {
        std::ranges::move(Descent(branches, blend, join_lane, work).from_each_start(),
                          std::back_inserter(found));
    }
    for (Blend blend : other_blends) {
        found.push_back(Descent(branches, blend, join_lane, work).from_best_of(found));
    }
    return deals_[join_lane] = unbeaten(std::move(found));
}

}  // namespace shardwright::burst
