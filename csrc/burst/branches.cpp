#include "burst/branches.hpp"

#include <vector>

#include "burst/block_search.hpp"
#include "burst/costs.hpp"

namespace shardwright::burst {
namespace {

void check_entries(const Branch& branch, std::size_t index) {
    const std::size_t layers = branch.choice.size(), choices = branch.choices;
    const std::string name = "branch " + std::to_string(index) + ": ";
    if (choices == 0) reject(name, "step_cost has no choices; it must have at least one");
    if (branch.step_cost.size() != layers * choices * choices ||
        branch.width.size() != layers * choices || branch.start.size() != layers ||
        !(branch.exit_cost.empty() || branch.exit_cost.size() == choices)) {
        reject(name,
               "step_cost must be [n, C, C], width [n, C] and exit_cost [C], with n = ", layers,
               " and C = ", choices);
    }
    check_costs(name + "step_cost", branch.step_cost, {choices, choices});
    check_costs(name + "exit_cost", branch.exit_cost, {});
    for (std::size_t cell = 0; cell < branch.width.size(); ++cell) {
        if (branch.width[cell] >= 1) continue;
        reject(name, "width[", cell / choices, ", ", cell % choices, "] is ", branch.width[cell],
               "; it must be at least 1");
    }
}

void check_feasible(const Branch& branch, std::size_t index, Index gpus) {
    const std::size_t choices = branch.choices;
    std::vector<char> reached(choices), next(choices);
    reached[0] = true;
    for (std::size_t layer = 0; layer < branch.choice.size(); ++layer) {
        std::ranges::fill(next, false);
        for (std::size_t from = 0; from < choices; ++from) {
            const Seconds* cost = &branch.step_cost[(layer * choices + from) * choices];
            for (std::size_t to = 0; reached[from] && to < choices; ++to) {
                next[to] |= cost[to] < infinity && branch.width[layer * choices + to] <= gpus;
            }
        }
        reached.swap(next);
        if (std::ranges::count(reached, true) == 0) {
            reject("branch ", index, ": nothing is feasible at layer ", layer,
                   "; it needs a choice with a finite step_cost and a width of at most ", gpus);
        }
    }
    for (std::size_t last = 0; last < choices; ++last) {
        if (reached[last] && (branch.exit_cost.empty() || branch.exit_cost[last] < infinity))
            return;
    }
    reject("branch ", index,
           ": nothing is feasible; exit_cost is inf for every choice that the branch can end on");
}

/// The branches as one block: the fork, each branch's layers in turn, and the join.
class BlockTables {
  public:
    BlockTables(std::span<const Branch> branches, std::size_t choices, Index gpus)
        : choices_(choices), gpus_(gpus) {
        own_[add_task()] = 0;
        std::vector<Index> last_tasks;
        for (const Branch& branch : branches) last_tasks.push_back(add_layers(branch));
        own_[add_task()] = 0;
        for (std::size_t index = 0; index < branches.size(); ++index) {
            const Branch& branch = branches[index];
            const std::size_t table = add_edge(last_tasks[index]);
            for (std::size_t from = 0; from < branch.choices; ++from) {
                transfer_[table + from * choices_] =
                    branch.exit_cost.empty() ? 0 : branch.exit_cost[from];
            }
        }
    }

    Tables view() const {
        return {tasks_, Index(choices_), gpus_, gpus_, 1, width_, own_, src_, dst_, transfer_};
    }

  private:
    Index add_layers(const Branch& branch) {
        const std::size_t count = branch.choices;
        Index previous = 0;
        for (std::size_t layer = 0; layer < branch.choice.size(); ++layer) {
            const std::size_t row = add_task(), table = add_edge(previous);
            for (std::size_t c = 0; c < count; ++c) {
                width_[row + c] = branch.width[layer * count + c];
                if (width_[row + c] <= gpus_) own_[row + c] = 0;
                std::copy_n(&branch.step_cost[(layer * count + c) * count], count,
                            &transfer_[table + c * choices_]);
            }
            previous = tasks_ - 1;
        }
        return previous;
    }

    /// These two add entries that are all forbidden, and return where they begin.
    std::size_t add_task() {
        width_.resize(++tasks_ * choices_, 1);
        own_.resize(width_.size(), infinity);
        return own_.size() - choices_;
    }

    std::size_t add_edge(Index src) {
        src_.push_back(src);
        dst_.push_back(tasks_ - 1);
        transfer_.resize(src_.size() * choices_ * choices_, infinity);
        return transfer_.size() - choices_ * choices_;
    }

    std::size_t choices_;
    Index gpus_;
    Index tasks_ = 0;
    std::vector<Index> width_, src_, dst_;
    std::vector<Seconds> own_, transfer_;
};

/// The most choices of any branch, if tables of that size are within the limit.
std::size_t padded_choices(std::span<const Branch> branches) {
    std::size_t choices = 0, edges = 0;
    for (const Branch& branch : branches) {
        choices = std::max(choices, branch.choices);
        edges += branch.choice.size() + 1;
    }
    if (double(edges) * choices * choices > max_table_entries) {
        reject("the branches have ", edges, " steps and up to ", choices,
               " choices; steps × choices² must be at most ", max_table_entries);
    }
    return choices;
}

}  // namespace

BranchesResult schedule_branches(std::span<const Branch> branches, Index gpus,
                                 std::int64_t work_cap, Interrupt interrupt) {
    if (gpus < 1) reject("gpus is ", gpus, "; it must be at least 1");
    if (work_cap < 0) reject("work_cap is ", work_cap, "; it must be at least 0");
    if (branches.empty()) reject("branches is empty; give at least one");
    const std::size_t choices = padded_choices(branches);
    for (std::size_t index = 0; index < branches.size(); ++index) {
        check_entries(branches[index], index);
        check_feasible(branches[index], index, gpus);
    }

    const BlockTables tables(branches, choices, gpus);
    const Graph graph(tables.view());
    Work work(interrupt);
    const BlockQuery query{
        .block = {0, graph.tasks() - 1}, .fork_choice = 0, .join_choice = 0, .stop_at = work_cap};
    BlockSchedule best = search_block(graph, query, work);
    if (best.makespan == infinity) reject("the costs overflow when summed; scale them down");

    std::ranges::sort(best.tasks, {}, &Placed::task);
    auto placed = best.tasks.begin();
    for (const Branch& branch : branches) {
        for (std::size_t layer = 0; layer < branch.choice.size(); ++layer, ++placed) {
            branch.choice[layer] = placed->choice;
            branch.start[layer] = placed->start;
        }
    }
    return {best.makespan, best.lower_bound, best.proved};
}

}  // namespace shardwright::burst
