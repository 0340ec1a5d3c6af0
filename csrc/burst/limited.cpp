#include "burst/limited.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "burst/costs.hpp"

namespace shardwright::burst {
namespace {

template <class Value>
void check_rows(const char* name, std::span<const Value> rows, Value first, std::size_t end) {
    for (Value row : rows) {
        if (row < first || std::size_t(row) >= end) {
            reject(name, " has ", row, "; it must be from ", first, " and below ", end);
        }
    }
}

/// Returns, for each task and choice, the longest transfer that its first layer's budget leaves.
std::vector<Seconds> fill_tasks(const Prices& prices, std::span<Index> width,
                                std::span<Seconds> own) {
    const std::size_t choices = prices.choices;
    std::vector<Seconds> spare(own.size(), infinity);
    std::vector<bool> begun(own.size() / choices);
    std::ranges::fill(width, 1);
    std::ranges::fill(own, 0);
    for (std::span end : {own.first(choices), own.last(choices)}) {
        std::ranges::fill(end.subspan(1), infinity);
    }
    for (std::size_t layer = 0; layer < prices.task.size(); ++layer) {
        const std::size_t task = prices.task[layer];
        const Seconds budget = prices.budget[layer];
        for (std::size_t choice = 0; choice < choices; ++choice) {
            const std::size_t from = layer * choices + choice, to = task * choices + choice;
            const Seconds seconds = prices.seconds[from];
            const bool allowed = std::isfinite(seconds) && prices.gpus[from] * seconds <= budget;
            own[to] += allowed ? seconds : infinity;
            if (begun[task]) continue;
            width[to] = Index(prices.gpus[from]);
            spare[to] = std::max(0.0, budget / prices.gpus[from] - (allowed ? seconds : 0));
        }
        begun[task] = true;
    }
    return spare;
}

}  // namespace

void fill_within_budgets(const Prices& prices, std::span<Index> width, std::span<Seconds> own,
                         std::span<Seconds> transfer) {
    const std::size_t choices = prices.choices, table = prices.routes * choices * choices;
    if (table == 0 || own.size() < 2 * choices) {
        reject("the tables need two tasks, a choice and a route");
    }
    const auto dst = prices.dst;
    check_rows("task", prices.task, 1, own.size() / choices - 1);
    check_rows("dst", dst, 0, own.size() / choices);
    check_rows("move", prices.move, std::int64_t{0}, prices.send.size() / table);
    check_costs("send", prices.send, {prices.routes, choices, choices});
    check_rows("crossings", prices.crossings, 0, 3);

    const std::vector<Seconds> spare = fill_tasks(prices, width, own);
    for (std::size_t edge = 0; edge < dst.size(); ++edge) {
        // Several inputs arrive while the GPUs do other work, so they add no GPU-time.
        const bool joins = (edge > 0 && dst[edge - 1] == dst[edge]) ||
                           (edge + 1 < dst.size() && dst[edge + 1] == dst[edge]);
        const Seconds* const longest = &spare[dst[edge] * choices];
        const Seconds* const send = &prices.send[prices.move[edge] * table];
        const Index crossings = prices.crossings[edge];
        for (std::size_t row = 0; row < table; row += choices) {
            for (std::size_t to = 0; to < choices; ++to) {
                const Seconds seconds = crossings ? crossings * send[row + to] : 0;
                transfer[edge * table + row + to] =
                    !joins && seconds > longest[to] ? infinity : seconds;
            }
        }
    }
}

}  // namespace shardwright::burst
