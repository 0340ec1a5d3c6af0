#include "burst/sequential.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "common/errors.hpp"

namespace shardwright::burst {
namespace {

/// [choice of one task, choice of another]
using Matrix = std::vector<Seconds>;

/// Removes tasks one at a time, folding their costs into what is left. The source and the sink
/// stay.
class Reduction {
  public:
    Reduction(const Graph& graph, std::span<const Exposure> exposures, Work& work)
        : graph_(&graph), work_(&work), choices_(graph.choices()), neighbours_(graph.tasks()) {
        for (Index task = 0; task < graph.tasks(); ++task) {
            for (Index c = 0; c < graph.choices(); ++c) own_.push_back(graph.own(task, c));
            for (Index edge : graph.outputs(task)) {
                const Seconds* table = graph.transfers(edge, 0);
                Matrix costs(table, table + choices_ * choices_);
                if (!exposures.empty()) {
                    for (Seconds& cost : costs) cost = exposures[edge].of(cost);
                }
                link(task, graph.dst(edge), std::move(costs));
            }
        }
        for (Index task = 1; task + 1 < graph.tasks(); ++task) left_.insert(task);
        unchecked_ = left_;
    }

    /// Removes, exactly, every task that has or comes to have at most two neighbours. Early tasks
    /// go first: next to the source, which has few choices, a removal is cheap.
    void reduce() {
        while (!unchecked_.empty()) {
            const Index task = unchecked_.extract(unchecked_.begin()).value();
            if (left_.contains(task) && neighbours_[task].size() <= 2) bypass(task);
        }
    }

    bool done() const { return left_.empty(); }

    Index busiest() const {
        work_->spend(left_.size());
        return std::ranges::max(left_, {}, [&](Index task) { return neighbours_[task].size(); });
    }

    /// Removes a task by giving it `choice`, or the nearest allowed one below.
    void pin(Index task, Index choice) {
        while (choice > 0 && own(task, choice) == infinity) --choice;
        pinned_cost_ += own(task, choice);
        while (!neighbours_[task].empty()) {
            const Index other = *neighbours_[task].begin();
            const Matrix costs = unlink(task, other);
            for (std::size_t c = 0; c < choices_; ++c)
                own(other, c) += costs[choice * choices_ + c];
        }
        left_.erase(task);
        removals_.push_back({task, none, none, {choice}});
    }

    /// Once done: the least total, and every task's choice in it.
    std::pair<Seconds, std::vector<Index>> solve() {
        const Index sink = graph_->tasks() - 1;
        const Matrix costs = unlink(0, sink);
        std::vector<Index> choice(sink + 1);
        Seconds least = infinity;
        for (std::size_t cell = 0; cell < costs.size(); ++cell) {
            const Index first = cell / choices_, last = cell % choices_;
            const Seconds total = own(0, first) + costs[cell] + own(sink, last);
            if (total < least)
                std::tie(least, choice[0], choice[sink]) = std::tuple(total, first, last);
        }
        for (auto removal = removals_.rbegin(); removal != removals_.rend(); ++removal) {
            const auto& [task, a, b, best] = *removal;
            choice[task] = a == none ? best[0] : best[choice[a] * choices_ + choice[b]];
        }
        return {least + pinned_cost_, std::move(choice)};
    }

  private:
    /// A removed task's best choice for each pair of choices of `a` and `b`.
    struct Removal {
        Index task, a, b;
        std::vector<Index> best;
    };

    Seconds& own(Index task, std::size_t choice) { return own_[task * choices_ + choice]; }

    /// `a` comes before `b`.
    void link(Index a, Index b, Matrix costs) {
        neighbours_[a].insert(b);
        neighbours_[b].insert(a);
        const auto [entry, fresh] = links_.try_emplace({a, b}, std::move(costs));
        if (!fresh)
            std::ranges::transform(entry->second, costs, entry->second.begin(), std::plus{});
    }

    /// Takes out the costs between two tasks, with a row for each choice of `a`.
    Matrix unlink(Index a, Index b) {
        neighbours_[a].erase(b);
        neighbours_[b].erase(a);
        unchecked_.insert({a, b});
        auto entry = links_.extract(std::minmax(a, b));
        Matrix costs = entry ? std::move(entry.mapped()) : Matrix(choices_ * choices_);
        for (std::size_t row = 0; a > b && row < choices_; ++row) {
            for (std::size_t column = 0; column < row; ++column) {
                std::swap(costs[row * choices_ + column], costs[column * choices_ + row]);
            }
        }
        return costs;
    }

    void bypass(Index task) {
        // The source and the sink stand in, at no cost, for neighbours that pins took away.
        std::set<Index> ends = neighbours_[task];
        for (Index terminal : {0, graph_->tasks() - 1}) {
            if (ends.size() < 2) ends.insert(terminal);
        }
        const Index a = *ends.begin(), b = *ends.rbegin();
        const Matrix before = unlink(a, task), after = unlink(task, b);
        Matrix through(choices_ * choices_, infinity);
        std::vector<Index> best(through.size());
        for (std::size_t from = 0; from < choices_; ++from) {
            for (std::size_t via = 0; own(a, from) < infinity && via < choices_; ++via) {
                const Seconds so_far = before[from * choices_ + via] + own(task, via);
                for (std::size_t to = 0; so_far < infinity && to < choices_; ++to) {
                    const Seconds total = so_far + after[via * choices_ + to];
                    if (total >= through[from * choices_ + to]) continue;
                    through[from * choices_ + to] = total;
                    best[from * choices_ + to] = via;
                }
            }
            work_->spend(choices_ * choices_);
        }
        link(a, b, std::move(through));
        left_.erase(task);
        removals_.push_back({task, a, b, std::move(best)});
    }

    const Graph* graph_;
    Work* work_;
    std::size_t choices_;
    std::vector<Seconds> own_;
    std::vector<std::set<Index>> neighbours_;
    std::map<std::pair<Index, Index>, Matrix> links_;
    std::set<Index> left_, unchecked_;
    std::vector<Removal> removals_;
    Seconds pinned_cost_ = 0;
};

/// Tries choices of doubling widths for the tasks that cannot be removed exactly.
std::pair<Seconds, std::vector<Index>> best_with_pins(const Graph& graph, const Reduction& stuck) {
    std::pair<Seconds, std::vector<Index>> best{infinity, {}};
    const Index guide = stuck.busiest();
    Index tried_width = 0;
    for (Index choice = 0; choice < graph.choices(); ++choice) {
        if (graph.width(guide, choice) / 2 < tried_width) continue;
        tried_width = graph.width(guide, choice);
        Reduction trial = stuck;
        for (; !trial.done(); trial.reduce()) trial.pin(trial.busiest(), choice);
        if (auto found = trial.solve(); found.first < best.first) best = std::move(found);
    }
    return best;
}

}  // namespace

SequentialChoices choose_sequential(const Graph& graph, Work& work,
                                    std::span<const Exposure> exposures) {
    Reduction reduction(graph, exposures, work);
    reduction.reduce();
    const bool series_parallel = reduction.done();
    auto [total, choice] = series_parallel ? reduction.solve() : best_with_pins(graph, reduction);
    if (total == infinity) reject("nothing is feasible: every set of choices tried costs inf");
    return {std::move(choice), series_parallel};
}

}  // namespace shardwright::burst
