#include "burst/block_search.hpp"

#include <algorithm>
#include <tuple>

#include "burst/bounds.hpp"
#include "burst/costs.hpp"
#include "burst/frontier.hpp"

namespace shardwright::burst {
namespace {

constexpr std::size_t first_beam = 2, beam_growth = 8;
/// Real ranks are not searched to a proof.
constexpr std::size_t widest_placement_beam = 128;
/// Many placements share a bound. Of those, the ones that waste less GPU-time tend to end sooner.
constexpr double weight_of_area = 0.5;
/// These two bound the memory of a pass: partial schedules kept in all, and moves after one task.
constexpr std::size_t most_states = 1 << 22, most_moves = 1 << 21;

/// One way to extend a partial schedule by a task. Most never become states.
struct Move {
    Seconds bound;
    /// When the GPUs would finish if the work that is left packed perfectly.
    Seconds packed_end;
    Seconds start, finish;
    Index parent, task, choice, first_rank;
};

/// Best first. No two moves tie, so every library's sort gives the same order.
struct Ranking {
    double area_weight;

    bool operator()(const Move& a, const Move& b) const {
        const Seconds x = a.bound + area_weight * a.packed_end;
        const Seconds y = b.bound + area_weight * b.packed_end;
        if (x != y) return x < y;
        return std::tie(a.packed_end, a.start, a.parent, a.task, a.choice, a.first_rank) <
               std::tie(b.packed_end, b.start, b.parent, b.task, b.choice, b.first_rank);
    }
};

struct Step {
    Placed placed;
    Index previous;
};

class Search {
  public:
    Search(const Graph& graph, const BlockQuery& query, Work& work)
        : graph_(graph),
          query_(query),
          work_(work),
          bounds_(graph, query.block, query.join_choice, work),
          ranking_{query.real_ranks ? weight_of_area : 0},
          cutoff_(query.cutoff) {}

    BlockSchedule run() {
        const std::size_t widest =
            query_.real_ranks ? widest_placement_beam : most_states / (query_.block.size() + 1);
        best_.lower_bound = query_.floor;
        for (std::size_t beam = first_beam; !best_.proved; beam *= beam_growth) {
            best_.lower_bound = std::max(best_.lower_bound, pass(std::min(beam, widest)));
            best_.proved = !improves(best_.lower_bound, cutoff_);
            if (beam >= widest || work_.spent() >= query_.stop_at) break;
        }
        if (best_.proved) best_.lower_bound = cutoff_;
        return std::move(best_);
    }

  private:
    /// Returns the least bound of the partial schedules that it dropped.
    Seconds pass(std::size_t beam) {
        const bool may_stop = cutoff_ < infinity;
        dropped_ = infinity;
        begin();
        for (Index placed = 0; placed < query_.block.size() && states_.size() > 0; ++placed) {
            moves_.clear();
            for (Index parent = 0; parent < Index(states_.size()); ++parent) {
                if (may_stop && work_.spent() >= query_.stop_at) {
                    return std::min(dropped_, states_[0].bound);
                }
                list_moves(parent);
                if (moves_.size() > most_moves) halve_moves();
            }
            keep_best_moves(beam, may_stop);
        }
        for (std::size_t index = 0; index < states_.size(); ++index) record(states_[index]);
        return dropped_;
    }

    void begin() {
        steps_.clear();
        flows_.clear();
        const Run idle{graph_.gpus(), 0};
        State state{{}, {&idle, 1}, 0, 0, none};
        send_outputs({query_.block.fork, query_.fork_choice, query_.fork_first_rank, 0}, 0, state);
        states_.reset(1);
        states_.add(state, work_);
    }

    /// What the moves from one state have in common.
    struct Origin {
        Index index;
        const State& state;
        /// Some task that is still to start has this long a path ahead of it.
        Seconds longest_path = 0;
        Seconds area_left = 0;
    };

    void list_moves(Index parent) {
        const State state = states_[parent];
        Origin origin{parent, state};
        for (const Flow& flow : state.flows) {
            const Index task = graph_.dst(flow.edge);
            const Remaining& left = bounds_.along_edge(flow.edge, flow.choice);
            const Seconds path = graph_.inputs(task) == 1 ? left.time : bounds_.from_start(task);
            origin.longest_path = std::max(origin.longest_path, path);
            origin.area_left += left.area;
        }

        // Each ready task must run some time, so the best that it can do bounds every move.
        const std::size_t first_move = moves_.size();
        Seconds bound = state.bound;
        for (std::size_t at = 0; at < state.flows.size() && improves(bound, cutoff_); ++at) {
            const Index edge = state.flows[at].edge, task = graph_.dst(edge);
            const std::size_t inputs = graph_.inputs(task), last = at + inputs - 1;
            if (edge == graph_.first_input(task) && last < state.flows.size() &&
                graph_.dst(state.flows[last].edge) == task) {
                bound = std::max(bound, list_task(origin, task, state.flows.subspan(at, inputs)));
            }
        }
        if (!improves(bound, cutoff_)) moves_.resize(first_move);
        for (Move& move : std::span(moves_).subspan(first_move)) {
            move.bound = std::max(move.bound, bound);
        }
        work_.spend(state.flows.size());
    }

    /// Lists the moves of one ready task, and returns the earliest that it can reach the join.
    Seconds list_task(const Origin& origin, Index task, std::span<const Flow> inputs) {
        const State& state = origin.state;
        const Seconds area_beside =
            origin.area_left - bounds_.along_edge(inputs[0].edge, inputs[0].choice).area;
        Seconds earliest = infinity;
        for (Index choice = 0; choice < graph_.choices(); ++choice) {
            const Remaining& after = bounds_.after_task(task, choice);
            if (after.time == infinity) continue;
            const Index width = graph_.width(task, choice);
            list_first_ranks(state.pool, width, inputs);
            for (Index first_rank : first_ranks_) {
                const auto [start, finish] = times(state.pool, task, choice, first_rank, inputs);
                const Seconds arrival = finish + (first_rank == 0 ? after.time : after.time_away);
                earliest = std::min(earliest, arrival);
                if (!improves(arrival, cutoff_)) continue;
                const Seconds area = width * (finish - start) + after.area + area_beside;
                const Seconds packed_end = (area_until(state.pool, start) + area) / graph_.gpus();
                const Seconds bound = std::max({arrival, start + origin.longest_path, packed_end});
                if (!improves(bound, cutoff_)) continue;
                moves_.push_back(
                    {bound, packed_end, start, finish, origin.index, task, choice, first_rank});
            }
            work_.spend(first_ranks_.size() * inputs.size());
        }
        return earliest;
    }

    /// Where a task may go: on its inputs, or on the first aligned ranks of each run of GPUs.
    void list_first_ranks(Pool pool, Index width, std::span<const Flow> inputs) {
        first_ranks_.assign(1, 0);
        if (!query_.real_ranks) return;
        const auto offer = [&](std::int64_t rank) {
            const Index first = std::min<std::int64_t>(rank, graph_.gpus() - width);
            if (std::ranges::count(first_ranks_, first) == 0 && graph_.allows({first, width})) {
                first_ranks_.push_back(first);
            }
        };
        for (const Flow& input : inputs) offer(input.first_rank / width * width);
        for (const Run& run : pool.first(pool.size() - 1)) {
            offer(((run.end - 1) / width + std::int64_t{1}) * width);
        }
    }

    std::pair<Seconds, Seconds> times(Pool pool, Index task, Index choice, Index first_rank,
                                      std::span<const Flow> inputs) const {
        Seconds start = free_at(pool, {first_rank, graph_.width(task, choice)}), waiting = 0;
        for (const Flow& input : inputs) {
            const Seconds transfer =
                graph_.transfer(input.edge, input.choice, input.first_rank, choice, first_rank);
            if (inputs.size() == 1) waiting = transfer;
            start = std::max(start, input.ready + (inputs.size() == 1 ? 0 : transfer));
        }
        return {start, start + waiting + graph_.own(task, choice)};
    }

    /// Gives up on the moves from `first` on.
    void drop(std::vector<Move>::iterator first) {
        for (; first != moves_.end(); ++first) dropped_ = std::min(dropped_, first->bound);
    }

    void halve_moves() {
        const auto middle = moves_.begin() + moves_.size() / 2;
        std::nth_element(moves_.begin(), middle, moves_.end(), ranking_);
        drop(middle);
        moves_.erase(middle, moves_.end());
    }

    /// Turns the best moves into the next states. Sorts only as many as it needs.
    void keep_best_moves(std::size_t beam, bool may_stop) {
        next_.reset(std::min(beam, moves_.size()));
        const std::size_t batch = std::min<std::size_t>(2 * beam, 1 << 16);
        auto sorted = moves_.begin();
        for (auto move = moves_.begin(); move != moves_.end(); ++move) {
            if (move == sorted) {
                sorted += std::min<std::size_t>(batch, moves_.end() - sorted);
                std::nth_element(move, sorted, moves_.end(), ranking_);
                std::sort(move, sorted, ranking_);
            }
            if (next_.size() == beam || (may_stop && work_.spent() >= query_.stop_at)) {
                drop(move);
                break;
            }
            apply(*move);
        }
        std::swap(states_, next_);
    }

    void apply(const Move& move) {
        const State parent = states_[move.parent];
        const Placed placed{move.task, move.choice, move.first_rank, move.start};
        const Index width = graph_.width(move.task, move.choice);
        runs_.clear();
        PoolWriter pool(runs_);
        if (query_.real_ranks) {
            pool.take_ranks(parent.pool, {move.first_rank, width}, move.start, move.finish);
        } else {
            pool.take_earliest(parent.pool, width, move.start, move.finish);
        }

        // Readiness before any GPU is free gains nothing. Forgetting it lets more states compare.
        const Seconds now = std::ranges::min(runs_, {}, &Run::free).free;
        flows_.clear();
        for (Flow flow : parent.flows) {
            const Index reader = graph_.dst(flow.edge);
            if (graph_.inputs(reader) == 1) flow.ready = std::max(flow.ready, now);
            if (reader != move.task) flows_.push_back(flow);
        }
        State state{{}, runs_, parent.arrival, move.bound, Index(steps_.size())};
        send_outputs(placed, move.finish, state);
        work_.spend(flows_.size() + runs_.size());
        if (improves(state.bound, cutoff_) && next_.add(state, work_)) {
            steps_.push_back({placed, parent.step});
        }
    }

    /// Adds the task's outputs to `flows_`, which become the state's.
    void send_outputs(const Placed& placed, Seconds finish, State& state) {
        for (Index edge : graph_.outputs(placed.task)) {
            if (graph_.dst(edge) == query_.block.join) {
                const Seconds transfer =
                    graph_.transfer(edge, placed.choice, placed.first_rank, query_.join_choice, 0);
                state.arrival = std::max(state.arrival, finish + transfer);
            } else {
                flows_.insert(std::ranges::upper_bound(flows_, edge, {}, &Flow::edge),
                              {edge, placed.choice, placed.first_rank, finish});
            }
        }
        state.flows = flows_;
        state.bound = std::max(state.bound, state.arrival);
    }

    void record(const State& complete) {
        if (!improves(complete.arrival, cutoff_)) return;
        cutoff_ = best_.makespan = complete.arrival;
        best_.tasks.clear();
        for (Index step = complete.step; step != none; step = steps_[step].previous) {
            best_.tasks.push_back(steps_[step].placed);
        }
        std::ranges::reverse(best_.tasks);
    }

    const Graph& graph_;
    const BlockQuery& query_;
    Work& work_;
    const Bounds bounds_;
    const Ranking ranking_;

    Seconds cutoff_;
    BlockSchedule best_;

    Seconds dropped_ = infinity;
    Frontier states_, next_;
    std::vector<Move> moves_;
    std::vector<Step> steps_;
    // Scratch space.
    std::vector<Flow> flows_;
    std::vector<Run> runs_;
    std::vector<Index> first_ranks_;
};

}  // namespace

BlockSchedule search_block(const Graph& graph, const BlockQuery& query, Work& work) {
    return Search(graph, query, work).run();
}

}  // namespace shardwright::burst
