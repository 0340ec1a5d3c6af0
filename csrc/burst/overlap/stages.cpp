#include "burst/overlap/stages.hpp"

#include <cmath>
#include <deque>
#include <numeric>

namespace shardwright::burst {
namespace {

/// Whether a later task reads the same tensor. A stage receives that only once.
bool is_read_again(const Step& step, Index edge) {
    const auto tensor = step.gradients.tensor;
    return std::ranges::any_of(step.graph.outputs(step.graph.src(edge)), [&](Index other) {
        return other > edge && tensor[other] == tensor[edge];
    });
}

/// What it adds to start a stage at each task.
std::vector<Seconds> cut_costs(const Step& step, const Placement& placement) {
    const Graph& graph = step.graph;
    const Index tasks = graph.tasks();
    std::vector<Seconds> cut(tasks + 1);
    for (Index edge = 0; edge < graph.first_input(tasks); ++edge) {
        if (step.is_tie(edge) || is_read_again(step, edge)) continue;
        const Index src = graph.src(edge), dst = graph.dst(edge);
        const Seconds more =
            graph.transfers(edge, placement.choice[src], nearby)[placement.choice[dst]] -
            transfer(graph, placement, edge);
        cut[src + 1] += more;
        cut[dst + 1] -= more;
    }
    std::partial_sum(cut.begin(), cut.end(), cut.begin());
    return cut;
}

/// For each task, the task whose stage it runs in. One that shares a weight goes back to the
/// weight's owner, and so do those right after it that have no weights, as a loss follows its head.
std::vector<Index> leaders(const Step& step, const Placement& placement) {
    const Graph& graph = step.graph;
    std::vector<Index> leader(graph.tasks());
    for (Index task = 1; task < graph.tasks(); ++task) {
        const bool has_weights = step.passes(task, placement.choice[task]).update > 0;
        leader[task] = has_weights || leader[task - 1] == task - 1 ? task : leader[task - 1];
        for (Index edge = graph.first_input(task); edge < graph.first_input(task + 1); ++edge) {
            if (step.is_tie(edge)) leader[task] = leader[graph.src(edge)];
        }
    }
    return leader;
}

struct Cuts {
    /// The first task of each stage, and then the end.
    std::vector<Index> at;
    Seconds cost;
};

/// A stage's load is at most `most`.
Cuts cheapest_cuts(std::span<const Seconds> cut, std::span<const double> load, double most) {
    const Index tasks = load.size();
    std::vector<Seconds> best(tasks + 1);
    std::vector<double> before(tasks + 1);
    std::partial_sum(load.begin(), load.end(), before.begin() + 1);
    std::vector<Index> start(tasks + 1);
    std::deque<Index> open{0};  // where a stage may start, cheapest first
    for (Index end = 1; end <= tasks; ++end) {
        while (open.size() > 1 && before[end] - before[open.front()] > most) open.pop_front();
        start[end] = open.front();
        best[end] = best[start[end]] + cut[end];
        while (!open.empty() && best[open.back()] > best[end]) open.pop_back();
        open.push_back(end);
    }
    std::vector<Index> cuts{tasks};
    while (cuts.back() > 0) cuts.push_back(start[cuts.back()]);
    std::ranges::reverse(cuts);
    return {std::move(cuts), best.back()};
}

/// Some slack lets a cut fall on a small tensor. Of equally cheap cuts, these are the most even.
std::vector<Index> even_cuts(std::span<const Seconds> cut, std::span<const double> load,
                             Index stages) {
    const double even = std::reduce(load.begin(), load.end()) / stages;
    Cuts found{{}, infinity};
    for (double slack : {1.03, 1.06, 1.12}) {
        Cuts own = cheapest_cuts(cut, load, std::max(even * slack, std::ranges::max(load) * 1.001));
        if (found.at.empty() || own.cost < found.cost - 1e-9 * std::abs(found.cost))
            found = std::move(own);
    }
    return found.at;
}

}  // namespace

Index extent(const Graph& graph, const Placement& placement) {
    Index end = 1;
    for (Index task = 1; task + 1 < graph.tasks(); ++task) {
        end = std::max(end, placement.first[task] + graph.width(task, placement.choice[task]));
    }
    return end;
}

Index aligned(const Graph& graph, Index lowest, Index count) {
    const Index domain = graph.domain_size(), left = domain - lowest % domain;
    return (count - 1) % domain < left ? lowest : lowest + left;
}

Index room_for(const Graph& graph, Index count, Index copies) {
    Index end = 0;
    while (copies-- > 0) end = aligned(graph, end, count) + count;
    return end;
}

Seconds transfer(const Graph& graph, const Placement& placement, Index edge) {
    const Index src = graph.src(edge), dst = graph.dst(edge);
    return graph.transfer(edge, placement.choice[src], placement.first[src], placement.choice[dst],
                          placement.first[dst]);
}

Placement in_stages(const Step& step, Placement placement, std::span<const double> load,
                    Index stages, Index room) {
    const Graph& graph = step.graph;
    const std::vector<Index> leader = leaders(step, placement);
    std::vector<double> led(load.size());
    for (Index task = 0; task < graph.tasks(); ++task) led[leader[task]] += load[task];
    const std::vector<Index> cuts = even_cuts(cut_costs(step, placement), led, stages);

    struct Stage {
        std::vector<Index> tasks;
        Ranks ranks = {0, 1};
        double load = 0;
    };
    std::vector<Stage> all(cuts.size() - 1);
    for (Index task = 0; task < graph.tasks(); ++task) {
        Stage& stage = all[std::ranges::upper_bound(cuts, leader[task]) - cuts.begin() - 1];
        const Index end = placement.first[task] + graph.width(task, placement.choice[task]);
        stage.tasks.push_back(task);
        stage.ranks.count = std::max(stage.ranks.count, end);
        stage.load += load[task];
    }
    // Wide stages go first, and narrow ones fill the gaps.
    std::ranges::stable_sort(all, std::greater{}, [](const Stage& s) { return s.ranks.count; });
    for (auto stage = all.begin(); stage != all.end(); ++stage) {
        const std::span placed(all.begin(), stage);
        std::pair<double, Index> least{infinity, 0};
        const auto can_shift = [&](Index by) {
            return std::ranges::all_of(stage->tasks, [&](Index task) {
                const Index first = placement.first[task] + by;
                return aligned(graph, first, graph.width(task, placement.choice[task])) == first;
            });
        };
        const auto consider = [&](Index lowest) {
            const Index count = stage->ranks.count;
            Index first = aligned(graph, lowest, count);
            if (!can_shift(first)) first = aligned(graph, lowest, graph.domain_size());
            double borne = 0;
            for (const Stage& other : placed) {
                if (other.ranks.first < first + count && first < other.ranks.end()) {
                    borne += other.load;
                }
            }
            if (first + count <= room) least = std::min(least, {borne, first});
        };
        consider(0);
        for (const Stage& other : placed) consider(other.ranks.end());
        stage->ranks.first = least.second;
        for (Index task : stage->tasks) placement.first[task] += least.second;
    }
    return placement;
}

}  // namespace shardwright::burst
