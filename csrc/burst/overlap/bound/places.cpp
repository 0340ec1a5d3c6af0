#include "burst/overlap/bound/places.hpp"

#include <array>

#include "burst/overlap/bound/labels.hpp"
#include "burst/overlap/bound/seats.hpp"

namespace shardwright::burst {
namespace {

/// Further paths count only in the longest way through the block.
constexpr std::size_t most_placed = 6;
/// Ways and results closer than this share of the horizon count as one.
constexpr float grain = 5e-3f;
/// Past this much work for one seat of the join, the first paths' ways stand for all.
constexpr std::int64_t most_combining = 4'000'000;

/// What a path takes of each resource.
enum Load {
    on_pool,  ///< compute of the pool's mean GPU
    on_fork,  ///< and of the fork's
    length,
    prefix,     ///< compute before its first move, which is on the fork's ranks
    suffix,     ///< and since its latest, which ends as that on the join's
    fork_link,  ///< sends of the fork's mean GPU, but for those of the fork's own output
    fork_send,  ///< that one, which several paths may share
    last_move,  ///< into the join
    wide,       ///< compute on more than half of the pool
    half_wide,  ///< and on at least half
    load_count,
};

/// How much a difference in each keeps two ways apart. The first three most often set the bound.
constexpr float weights[load_count] = {1, 1, 1, 0.4f, 0.15f, 0.15f, 0.15f, 0.15f, 0.15f, 0.15f};

/// One way to run a path, or its first tasks; or one way for each of several paths.
struct Way {
    std::array<Replays, load_count> load = {};
    float update = 0;
    bool has_moved = false;

    Replays& operator[](Load which) { return load[which]; }
    Replays operator[](Load which) const { return load[which]; }

    float key() const { return load[length].sum(); }

    bool beats(const Way& other, float but_for) const {
        Replays most;
        but_for -= std::max(update - other.update, 0.f);
        for (std::size_t at = 0; at < load_count; ++at) {
            most = max(most, (load[at] - other.load[at]) * weights[at]);
            if (at % 3 == 2 && most.sum() > but_for) return false;  // early, as few do
        }
        return most.sum() <= but_for;
    }

    void merge(const Way& other) {
        for (std::size_t at = 0; at < load_count; ++at) load[at] = min(load[at], other.load[at]);
        update = std::min(update, other.update);
        has_moved |= other.has_moved;
    }

    void run(const Seat& seat) {
        load[length] = load[length] + seat.time;
        load[on_fork] = load[on_fork] + seat.time * seat.of_fork;
        load[on_pool] = load[on_pool] + seat.time * seat.of_pool;
        load[prefix] = load[prefix] + seat.time * !has_moved;
        load[suffix] = load[suffix] + seat.time;
        load[wide] = load[wide] + seat.time * (seat.of_pool > 0.5f);
        load[half_wide] = load[half_wide] + seat.time * (seat.of_pool >= 0.5f);
        update += seat.update;
    }

    /// Both at once. Their loads add up, but they may share one send from the fork.
    Way beside(Way other) const {
        for (std::size_t at = 0; at < load_count; ++at) {
            Replays& both = other.load[at];
            both = at == length || at == fork_send ? max(both, load[at]) : both + load[at];
        }
        other.update += update;
        return other;
    }
};

using Ways = std::vector<Way>;

/// Lists the ways to run each path.
class Walker {
  public:
    Walker(const Graph& graph, Block block, const Seats& seats, std::size_t most_ways, Work& work)
        : graph_(graph), block_(block), seats_(seats), most_ways_(most_ways), work_(work) {}

    /// For each seat of the path's last task, the ways to finish that.
    std::vector<Ways> walk(const Path& path) {
        std::vector<Ways> reached{{Way{}}}, next;
        for (std::size_t at = 0; at < path.tasks.size(); ++at) {
            next.clear();
            for (const Seat& seat : seats_.of(path.tasks[at])) {
                if (path.edges[at] != none) {
                    next.push_back(arrive(reached, path.edges[at], seat));
                    continue;
                }
                // It branches off another path, which the seat accounts for.
                Way way{.has_moved = true};
                way[length] = seat.before;
                way.run(seat);
                next.push_back({way});
            }
            reached.swap(next);
        }
        return reached;
    }

    /// From those, the ways to the join.
    Ways finish(const Path& path, const std::vector<Ways>& reached, const Seat& join) {
        if (path.edges.back() != none) return arrive(reached, path.edges.back(), join);
        found_.clear();
        for (std::size_t at = 0; at < reached.size(); ++at) {
            for (Way way : reached[at]) {
                way[length] = way[length] + seats_.of(path.tasks.back())[at].after;
                way[suffix] = {};
                found_.push_back(way);
            }
        }
        return thinned(2 * most_ways_);
    }

  private:
    Ways arrive(const std::vector<Ways>& reached, Index edge, const Seat& to) {
        found_.clear();
        for (std::size_t at = 0; at < reached.size(); ++at) {
            const Seat& from = seats_.of(graph_.src(edge))[at];
            // An equal spot may be the same ranks, or others.
            const bool can_stay = Spot(from) == to;
            extend(reached[at], edge, from, to, seats_.route(from, to), can_stay);
            if (can_stay && !seats_.is_fixed(to))
                extend(reached[at], edge, from, to, nearby, false);
        }
        return thinned(graph_.dst(edge) == block_.join ? 2 * most_ways_ : most_ways_);
    }

    void extend(const Ways& ways, Index edge, const Seat& from, const Seat& to, Route route,
                bool keeps_ranks) {
        if (ways.empty()) return;
        const Replays move = seats_.move(edge, from, to, route);
        const Replays rest = move + to.time + to.after;
        const bool stays = keeps_ranks && move.sum() == 0;
        const bool is_first = graph_.src(edge) == block_.fork;
        const Load link = is_first ? fork_send : fork_link;
        work_.spend(8 + 2 * ways.size());
        for (const Way& before : ways) {
            if (seats_.is_too_long(before[length] + rest)) continue;
            Way& way = found_.emplace_back(before);
            way[length] = way[length] + move;
            way[link] = way[link] + move * std::max(from.of_fork, to.of_fork);
            way[suffix] = way[suffix] * stays;
            way[last_move] = move * (!is_first && graph_.dst(edge) == block_.join);
            way.has_moved |= !stays;
            way.run(to);
        }
    }

    Ways thinned(std::size_t most) {
        work_.spend(4 * found_.size() * std::min(found_.size(), most));
        thin(found_, most, grain);
        return found_;
    }

    const Graph& graph_;
    Block block_;
    const Seats& seats_;
    std::size_t most_ways_;
    Work& work_;
    Ways found_;
};

/// Finds the least time of any one way for each path, by branch and bound.
class Combiner {
  public:
    Combiner(std::span<const Ways> paths, Replays shortest, Replays idle, Work& work)
        : paths_(paths), shortest_(shortest), idle_(idle), work_(work) {}

    /// At most `cutoff`.
    float run(float cutoff) {
        if (std::ranges::any_of(paths_, &Ways::empty)) return cutoff;
        for (std::size_t at = paths_.size(); at-- > 0;) {
            Way lightest = paths_[at].front();
            for (const Way& way : paths_[at]) lightest.merge(way);
            rest_[at] = lightest.beside(rest_[at + 1]);
        }
        least_ = cutoff;
        cap_ = work_.spent() + most_combining;
        try_ways(0, {}, shortest_);
        return least_;
    }

  private:
    void try_ways(std::size_t path, const Way& sum, Replays so_far) {
        work_.spend(16 * paths_[path].size());
        for (const Way& way : paths_[path]) {
            const Way more = sum.beside(way), all = more.beside(rest_[path + 1]);
            // No path, GPU or link is busy for longer than the block takes.
            Replays time = max(max(so_far, all[length]), max(all[on_fork], all[on_pool] + idle_));
            time = max(time, all[fork_link] + all[fork_send]);
            if (time.sum() + all.update >= least_) continue;
            taken_[path] = &way;
            for (Load queue : {prefix, suffix, last_move})
                time = max(time, queued(queue, path + 1));
            // Nothing that takes half the pool runs beside a task that takes more.
            for (const Way* own : std::span(taken_, path + 1)) {
                time = max(time, all[wide] - (*own)[wide] + (*own)[half_wide]);
            }
            const float total = time.sum() + all.update;
            if (total >= least_) continue;
            if (path + 1 == paths_.size()) least_whole_ = total;
            if (total >= least_whole_ - grain || work_.spent() > cap_) {
                least_ = total;
            } else {
                try_ways(path + 1, more, time);
            }
        }
    }

    /// The first `count` paths each begin with a turn on the fork's GPUs, or end with one on the
    /// join's or on their link. Of any set of them, one has the rest of its path on top of all
    /// their turns (Jackson's rule).
    Replays queued(Load queue, std::size_t count) {
        Replays latest, rest[most_placed];
        for (std::size_t at = 0; at < count; ++at) {
            rest[at] = (*taken_[at])[length] - (*taken_[at])[queue];
        }
        for (std::size_t own = 0; own < count; ++own) {
            Replays finish = rest[own];
            for (std::size_t at = 0; at < count; ++at) {
                const Replays is_in = rest[at].with(rest[own], std::greater_equal{});
                finish = finish + is_in.with((*taken_[at])[queue], std::multiplies{});
            }
            latest = max(latest, finish);
        }
        work_.spend(2 * count * count);
        return latest;
    }

    std::span<const Ways> paths_;
    Replays shortest_, idle_;
    Work& work_;
    std::int64_t cap_ = 0;
    /// For each path, the least that it and the later ones add.
    Way rest_[most_placed + 1] = {};
    const Way* taken_[most_placed] = {};
    /// The least of the ways so far, or of their first paths; and of whole ways alone.
    float least_ = 0, least_whole_ = 2;
};

}  // namespace

std::vector<Seconds> bound_by_places(const Relaxed& relaxed, const BlockBound& bound, Index from,
                                     std::span<const Seconds> cutoffs, std::size_t most_ways,
                                     Work& work) {
    const Seconds horizon = std::ranges::max(cutoffs);
    const Seats seats(relaxed, bound.block, from, horizon, work);
    std::vector<Seconds> least(cutoffs.begin(), cutoffs.end());
    if (seats.of(bound.block.join).empty()) return least;

    Walker walker(relaxed.graph, bound.block, seats, most_ways, work);
    const auto paths = std::span(bound.paths).first(std::min(bound.paths.size(), most_placed));
    std::vector<std::vector<Ways>> at_last;
    for (const Path& path : paths) at_last.push_back(walker.walk(path));

    std::vector<Ways> ways(paths.size());
    for (const Seat& join : seats.of(bound.block.join)) {
        Seconds& own = least[join.choice];
        if (join.before.sum() * horizon >= own) continue;
        for (std::size_t at = 0; at < paths.size(); ++at) {
            ways[at] = walker.finish(paths[at], at_last[at], join);
        }
        const float cutoff = own / horizon;
        const float found = Combiner(ways, join.before, seats.idle(join), work).run(cutoff);
        if (found < cutoff) own = found * horizon;
    }
    return least;
}

}  // namespace shardwright::burst
