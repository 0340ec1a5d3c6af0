#include "burst/plan.hpp"

#include "burst/block_chain.hpp"
#include "burst/chain.hpp"
#include "burst/costs.hpp"
#include "burst/in_order.hpp"
#include "burst/sequential.hpp"

namespace shardwright::burst {
namespace {

Plan plan_chain(const Graph& graph, const Tables& tables, Interrupt interrupt) {
    std::vector<Index> choice(tables.tasks);
    solve_chain({std::size_t(tables.choices), tables.own, tables.transfer}, choice, interrupt);
    Plan plan = run_from_rank_zero(graph, choice);
    plan.lower_bound = plan.makespan;
    plan.proved = true;
    return plan;
}

}  // namespace

Plan plan_graph(const Tables& tables, std::int64_t work_cap, Interrupt interrupt) {
    if (work_cap < 0 || work_cap > std::int64_t{1} << 60) {
        reject("work_cap is ", work_cap, "; it must be from 0 to 2^60");
    }
    const Graph graph(tables);
    if (std::ssize(tables.src) + 1 == tables.tasks && tables.routes == 1) {
        return plan_chain(graph, tables, interrupt);
    }

    Work work(interrupt);
    const SequentialChoices sequential = choose_sequential(graph, work);
    Plan plan = run_from_rank_zero(graph, sequential.choice);
    if (plan.makespan == infinity) reject("the costs overflow when summed; scale them down");
    BlockChain chain(graph, plan.tasks, work);
    const auto [bound, proved] = chain.bound(work_cap);
    if (work_cap > 0) {
        Plan placed = run_in_order(graph, packed(graph, chain.place(work_cap)));
        if (improves(placed.makespan, plan.makespan)) plan = std::move(placed);
    }
    plan.lower_bound = meets(plan.makespan, bound) ? plan.makespan : bound;
    plan.proved = proved;
    plan.series_parallel = sequential.series_parallel;
    return plan;
}

}  // namespace shardwright::burst
