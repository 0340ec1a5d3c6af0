#include "burst/tables.hpp"

#include <numeric>

#include "burst/costs.hpp"

namespace shardwright::burst {
namespace {

void check_sizes(const Tables& tables) {
    if (tables.tasks < 2 || std::min({tables.choices, tables.gpus, tables.domain_size}) < 1 ||
        tables.routes < 1) {
        reject("the tables need two tasks, a choice, a route, a GPU and a domain size");
    }
    const std::size_t choices = tables.choices, edges = tables.src.size();
    if (tables.own.size() != tables.tasks * choices || tables.width.size() != tables.own.size() ||
        tables.dst.size() != edges ||
        tables.transfer.size() != edges * tables.routes * choices * choices) {
        reject("the tables' shapes disagree");
    }
}

void check_entries(const Tables& tables) {
    const std::size_t choices = tables.choices;
    check_costs("own", tables.own, {choices});
    check_costs("transfer", tables.transfer, {std::size_t(tables.routes), choices, choices});
    for (std::size_t cell = 0; cell < tables.own.size(); ++cell) {
        const Index width = tables.width[cell];
        if (width < 1 || (width > tables.gpus && tables.own[cell] < infinity)) {
            reject("width[", cell / choices, ", ", cell % choices, "] is ", width,
                   "; it must be from 1 to ", tables.gpus);
        }
    }
    for (std::size_t edge = 0; edge < tables.src.size(); ++edge) {
        const Index src = tables.src[edge], dst = tables.dst[edge];
        if (src < 0 || src >= dst || dst >= tables.tasks ||
            (edge > 0 && dst < tables.dst[edge - 1])) {
            reject("edge ", edge, " runs from ", src, " to ", dst,
                   "; edges must lead to later tasks, and be sorted by where they lead");
        }
    }
}

/// Where each task's edges begin, when they are sorted by `end`.
std::vector<Index> starts_by(std::span<const Index> end, Index tasks) {
    std::vector<Index> first(tasks + 1);
    for (Index task : end) ++first[task + 1];
    std::partial_sum(first.begin(), first.end(), first.begin());
    return first;
}

/// The i-th of a task's n ranks holds samples i, i + n, ..., so two ranks share samples exactly
/// when their positions agree modulo the greatest common divisor of the two counts.
bool keeps_data(Ranks a, Ranks b) {
    if (a.count > b.count) std::swap(a, b);
    return a.first >= b.first && a.end() <= b.end() &&
           (a.first - b.first) % std::gcd(a.count, b.count) == 0;
}

}  // namespace

Graph::Graph(const Tables& tables) : tables_(tables) {
    check_sizes(tables);
    check_entries(tables);
    first_input_ = starts_by(tables.dst, tables.tasks);
    first_output_ = starts_by(tables.src, tables.tasks);
    outputs_.resize(tables.src.size());
    std::vector<Index> next = first_output_;
    for (Index edge = 0; edge < std::ssize(outputs_); ++edge) outputs_[next[src(edge)]++] = edge;
    for (Index task = 0; task < tasks(); ++task) {
        if ((task > 0 && inputs(task) == 0) || (task + 1 < tasks() && outputs(task).empty())) {
            reject("task ", task, " must lie on a path from the first task to the last");
        }
    }
}

Route Graph::route(Ranks a, Ranks b) const {
    if (keeps_data(a, b)) return in_place;
    if (gpus() <= domain_size()) return nearby;
    const Index lowest = std::min(a.first, b.first), highest = std::max(a.end(), b.end()) - 1;
    return lowest / domain_size() == highest / domain_size() ? nearby : remote;
}

bool Graph::allows(Ranks ranks) const {
    const Index domain = tables_.domain_size;
    return ranks.first <= gpus() - ranks.count &&
           (gpus() <= domain || (ranks.count - 1) % domain < domain - ranks.first % domain);
}

}  // namespace shardwright::burst
