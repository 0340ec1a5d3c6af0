#include "burst/chain.hpp"

#include <vector>

#include "burst/costs.hpp"
#include "burst/work.hpp"

namespace shardwright::burst {
namespace {

void check(const ChainCosts& costs, std::size_t layers) {
    const std::size_t choices = costs.choices;
    if (layers == 0 || choices == 0) {
        reject("node_cost has ", layers, " layers and ", choices,
               " choices; it must have at least one of each");
    }
    if (costs.node.size() != layers * choices ||
        costs.edge.size() != (layers - 1) * choices * choices) {
        reject("node_cost must be [L, C] and edge_cost [L - 1, C, C], with L = ", layers,
               " and C = ", choices);
    }
    check_costs("node_cost", costs.node, {choices});
    check_costs("edge_cost", costs.edge, {choices, choices});
}

/// best[layer, choice] is the cheapest path that ends there.
std::vector<Seconds> fill_table(const ChainCosts& costs, std::size_t layers, Work& work) {
    const std::size_t choices = costs.choices;
    std::vector<Seconds> best(layers * choices, infinity);
    std::fill_n(best.begin(), choices, 0.0);
    for (std::size_t layer = 0; layer < layers; ++layer) {
        Seconds* here = &best[layer * choices];
        for (std::size_t c = 0; c < choices; ++c) here[c] += costs.node[layer * choices + c];
        if (*std::min_element(here, here + choices) == infinity) {
            reject("nothing is feasible: every path to layer ", layer,
                   " costs inf; allow an entry of node_cost[", layer, "] and an edge into it");
        }
        if (layer + 1 == layers) break;
        Seconds* next = here + choices;
        for (std::size_t from = 0; from < choices; ++from) {
            const Seconds so_far = here[from];
            if (so_far == infinity) continue;
            const Seconds* edge = &costs.edge[(layer * choices + from) * choices];
            for (std::size_t to = 0; to < choices; ++to) {
                next[to] = std::min(next[to], so_far + edge[to]);
            }
        }
        work.spend(choices * choices);
    }
    return best;
}

}  // namespace

Seconds solve_chain(const ChainCosts& costs, std::span<Index> choice, Interrupt interrupt) {
    const std::size_t layers = choice.size(), choices = costs.choices;
    check(costs, layers);
    Work work(interrupt);
    std::vector<Seconds> best = fill_table(costs, layers, work);

    // Finding each predecessor again keeps the fill free of branches, so that it vectorises.
    for (std::size_t layer = layers; layer-- > 0;) {
        Seconds* here = &best[layer * choices];
        for (std::size_t from = 0; layer + 1 < layers && from < choices; ++from) {
            here[from] += costs.edge[(layer * choices + from) * choices + choice[layer + 1]];
        }
        choice[layer] = std::min_element(here, here + choices) - here;
    }
    return best[(layers - 1) * choices + choice.back()];
}

}  // namespace shardwright::burst
