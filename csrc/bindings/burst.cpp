#include <pybind11/stl.h>

#include <optional>

#include "bindings/bindings.hpp"
#include "burst/branches.hpp"
#include "burst/chain.hpp"
#include "burst/curves.hpp"
#include "burst/geometry.hpp"
#include "burst/limited.hpp"
#include "burst/overlap/bound/bound.hpp"
#include "burst/overlap/proposals.hpp"
#include "burst/overlap/replay.hpp"
#include "burst/plan.hpp"

namespace shardwright::burst {
namespace {

using namespace bindings;

/// The length of an axis that a later `view` checks.
py::ssize_t length(const py::array& array, py::ssize_t axis) {
    const py::ssize_t found = axis < array.ndim() ? array.shape(axis) : 0;
    if (found > py::ssize_t(max_table_entries)) {
        reject("an axis has length ", found, "; it must be at most ", max_table_entries);
    }
    return found;
}

py::tuple run_solve_chain(const Array<Seconds>& node_cost, const Array<Seconds>& edge_cost) {
    const auto node = view("node_cost", node_cost, {any, any});
    const py::ssize_t layers = length(node_cost, 0), choices = length(node_cost, 1);
    if (layers == 0) reject("node_cost has no layers; it must have at least one");
    const ChainCosts costs{std::size_t(choices), node,
                           view("edge_cost", edge_cost, {layers - 1, choices, choices})};
    Array<Index> choice(layers);
    const auto chosen = writable(choice);
    const Seconds cost =
        without_gil([&](Interrupt interrupt) { return solve_chain(costs, chosen, interrupt); });
    return py::make_tuple(cost, choice);
}

py::tuple run_schedule_branches(const std::vector<Array<Seconds>>& step_cost,
                                const std::vector<Array<Index>>& width,
                                const std::optional<std::vector<Array<Seconds>>>& exit_cost,
                                Index gpus, std::int64_t work_cap) {
    const std::size_t count = step_cost.size();
    if (width.size() != count) reject("there must be one width for each step_cost");
    if (exit_cost && exit_cost->size() != count) {
        reject("exit_cost has ", exit_cost->size(), " rows; it must have one for each of the ",
               count, " branches");
    }
    std::vector<Branch> branches(count);
    std::vector<Array<Index>> choice;
    std::vector<Array<Seconds>> start;
    for (std::size_t index = 0; index < count; ++index) {
        const py::ssize_t layers = length(step_cost[index], 0);
        const py::ssize_t choices = length(step_cost[index], 1);
        Branch& branch = branches[index];
        try {
            branch.step_cost = view("step_cost", step_cost[index], {layers, choices, choices});
            branch.width = view("width", width[index], {layers, choices});
            if (exit_cost) branch.exit_cost = view("exit_cost", (*exit_cost)[index], {choices});
        } catch (const InvalidArray& error) {
            reject("branch ", index, ": ", error.what());
        }
        branch.choices = choices;
        branch.choice = writable(choice.emplace_back(layers));
        branch.start = writable(start.emplace_back(layers));
    }
    const BranchesResult result = without_gil([&](Interrupt interrupt) {
        return schedule_branches(branches, gpus, work_cap, interrupt);
    });
    return py::make_tuple(result.makespan, choice, start, result.optimal, result.lower_bound);
}

Tables tables_of(const Array<Index>& width, const Array<Index>& src, const Array<Index>& dst,
                 const Array<Seconds>& transfer, Index gpus, Index domain_size) {
    const Index tasks = length(width, 0), choices = length(width, 1), routes = length(transfer, 1);
    const py::ssize_t edges = length(src, 0);
    return {.tasks = tasks,
            .choices = choices,
            .gpus = gpus,
            .domain_size = domain_size,
            .routes = routes,
            .width = view("width", width, {tasks, choices}),
            .own = {},
            .src = view("src", src),
            .dst = view("dst", dst, {edges}),
            .transfer = view("transfer", transfer, {edges, routes, choices, choices})};
}

py::tuple run_tables_within_budgets(Index tasks, const Array<Index>& task,
                                    const Array<Seconds>& seconds, const Array<std::int64_t>& gpus,
                                    const Array<Seconds>& budget, const Array<Index>& dst,
                                    const Array<std::int64_t>& move, const Array<Index>& crossings,
                                    const Array<Seconds>& send) {
    const py::ssize_t layers = length(task, 0), edges = length(dst, 0);
    const py::ssize_t choices = length(seconds, 1), routes = length(send, 1);
    const Prices prices{std::size_t(choices),
                        std::size_t(routes),
                        view("task", task),
                        view("seconds", seconds, {layers, choices}),
                        view("gpus", gpus, {layers, choices}),
                        view("budget", budget, {layers}),
                        view("dst", dst),
                        view("move", move, {edges}),
                        view("crossings", crossings, {edges}),
                        view("send", send, {any, routes, choices, choices})};
    if (tasks < 2 || tasks > layers + 2) reject("tasks is ", tasks, ", for ", layers, " layers");
    if (1.0 * edges * routes * choices * choices > max_table_entries) {
        reject("the transfers have more than ", max_table_entries, " entries");
    }
    Array<Index> width({py::ssize_t(tasks), choices});
    Array<Seconds> own({py::ssize_t(tasks), choices}), transfer({edges, routes, choices, choices});
    fill_within_budgets(prices, writable(width), writable(own), writable(transfer));
    return py::make_tuple(width, own, transfer);
}

py::tuple run_plan_graph(const Array<Index>& width, const Array<Seconds>& own,
                         const Array<Index>& src, const Array<Index>& dst,
                         const Array<Seconds>& transfer, Index gpus, Index domain_size,
                         std::int64_t work_cap) {
    Tables tables = tables_of(width, src, dst, transfer, gpus, domain_size);
    tables.own = view("own", own, {tables.tasks, tables.choices});
    const Plan plan =
        without_gil([&](Interrupt interrupt) { return plan_graph(tables, work_cap, interrupt); });
    Array<Index> placed({py::ssize_t(tables.tasks), py::ssize_t{3}});
    Index* out = placed.mutable_data();
    for (const Placed& one : plan.tasks) {
        for (Index value : {one.task, one.choice, one.first_rank}) *out++ = value;
    }
    return py::make_tuple(placed, plan.makespan, plan.area, plan.lower_bound, plan.proved,
                          plan.series_parallel);
}

/// `timings` holds the bits of its two times in whole numbers, so that no column is copied.
py::tuple run_read_curves(const Array<std::int64_t>& timings, const Array<std::int64_t>& queries) {
    const auto measured = view_rows<Timing>("timings", timings, any);
    const auto asked = view_rows<CurveQuery>("queries", queries, any);
    Array<Seconds> found({std::ssize(asked), py::ssize_t{2}});
    Array<Index> origin(std::ssize(asked));
    read_curves(measured, asked, {reinterpret_cast<PassTimes*>(found.mutable_data()), asked.size()},
                writable(origin));
    return py::make_tuple(found, origin);
}

Array<double> run_moved_values(const Array<std::int64_t>& moves,
                               const Array<std::int64_t>& splits) {
    const auto rows = view_rows<Move>("moves", moves, any);
    const auto lists = view_rows<Split>("splits", splits, any, any);
    const py::ssize_t choices = length(splits, 1);
    if (1.0 * rows.size() * choices * choices > max_table_entries) {
        reject("the moves have more than ", max_table_entries, " pairs of splits");
    }
    Array<double> values({std::ssize(rows), py::ssize_t{2}, choices, choices});
    moved_values(rows, lists, choices, writable(values));
    return values;
}

/// The arrays of `StepTables` in kernels/overlap.py, checked.
class StepArrays {
  public:
    StepArrays(const Array<Index>& width, const Array<Seconds>& costs, const Array<Index>& bucket,
               const Array<Index>& src, const Array<Index>& dst, const Array<Index>& tensor,
               const Array<Index>& returns, const Array<Seconds>& transfer, Index gpus,
               Index domain_size)
        : tables(tables_of(width, src, dst, transfer, gpus, domain_size)),
          passes(view_rows<Passes>("passes", costs, tables.tasks, tables.choices)),
          gradients{view("bucket", bucket, {tables.tasks}),
                    view("tensor", tensor, {std::ssize(tables.src)}),
                    view("returns", returns, {std::ssize(tables.src)})},
          own_(passes.size()) {
        tables.own = own_;
        check_step(tables, passes, gradients);
    }

    Tables tables;
    std::span<const Passes> passes;
    Gradients gradients;

  private:
    std::vector<Seconds> own_;
};

py::tuple run_propose(const StepArrays& step, Index room, const Array<double>& limits,
                      Bytes most_held, Seconds cutoff, std::int64_t work_cap, Dealers& dealers) {
    const auto falling = view("limits", limits);
    const Proposals proposals = without_gil([&](Interrupt interrupt) {
        return propose(step.tables, step.gradients, step.passes, room, falling, most_held, cutoff,
                       work_cap, dealers, interrupt);
    });
    const py::ssize_t count = proposals.found.size();
    Array<Seconds> times(count);
    Array<Index> placed({count, py::ssize_t{3}, py::ssize_t(step.tables.tasks)});
    Seconds* time = times.mutable_data();
    Index* out = placed.mutable_data();
    for (const auto& [seconds, placement] : proposals.found) {
        *time++ = seconds;
        for (const auto* row : {&placement.choice, &placement.first, &placement.order}) {
            out = std::ranges::copy(*row, out).out;
        }
    }
    return py::make_tuple(times, placed, proposals.work);
}

Seconds run_bound(const StepArrays& step, double limit, Bytes most_held, Seconds known) {
    if (!(known >= 0 && known < infinity)) reject("known is ", known, "; it must be a time");
    return without_gil([&](Interrupt interrupt) {
        const Graph graph(step.tables);
        return bound_step({graph, step.gradients, step.passes}, {limit, most_held}, known,
                          interrupt);
    });
}

/// Defines `function`, with the arrays of a step in place of its first argument.
template <class Result, class... Rest>
void def_on_step(py::module_& module, const char* name,
                 Result (*function)(const StepArrays&, Rest...), auto... names) {
    using Indices = const Array<Index>&;
    using Floats = const Array<Seconds>&;
    const auto call = [function](Indices width, Floats passes, Indices bucket, Indices src,
                                 Indices dst, Indices tensor, Indices returns, Floats transfer,
                                 Index gpus, Index domain_size, Rest... rest) {
        return function(
            {width, passes, bucket, src, dst, tensor, returns, transfer, gpus, domain_size},
            rest...);
    };
    module.def(name, call, py::arg("width"), py::arg("passes"), py::arg("bucket"), py::arg("src"),
               py::arg("dst"), py::arg("tensor"), py::arg("returns"), py::arg("transfer"),
               py::arg("gpus"), py::arg("domain_size"), py::arg(names)...);
}

Array<Seconds> run_replay_uniform(const Array<Seconds>& passes, const Array<Index>& bucket) {
    const auto table = view_rows<Passes>("passes", passes, any, any);
    return to_array(replay_uniform(table, view("bucket", bucket, {length(passes, 0)})));
}

}  // namespace

void bind(py::module_& module) {
    module.attr("DEFAULT_WORK_CAP") = default_work_cap;
    module.attr("MAX_TABLE_ENTRIES") = max_table_entries;
    module.def("solve_chain", &run_solve_chain, py::arg("node_cost"), py::arg("edge_cost"));
    module.def("schedule_branches", &run_schedule_branches, py::arg("step_cost"), py::arg("width"),
               py::arg("exit_cost"), py::arg("gpus"), py::arg("work_cap"));
    module.def("read_curves", &run_read_curves, py::arg("timings"), py::arg("queries"));
    module.def("moved_values", &run_moved_values, py::arg("moves"), py::arg("splits"));
    py::class_<Dealers>(module, "Dealers").def(py::init<>());
    def_on_step(module, "propose_placements", &run_propose, "room", "limits", "most_held", "cutoff",
                "work_cap", "dealers");
    def_on_step(module, "bound_placements", &run_bound, "limit", "most_held", "known");
    module.def("replay_uniform", &run_replay_uniform, py::arg("passes"), py::arg("bucket"));
    module.def("tables_within_budgets", &run_tables_within_budgets, py::arg("tasks"),
               py::arg("task"), py::arg("seconds"), py::arg("gpus"), py::arg("budget"),
               py::arg("dst"), py::arg("move"), py::arg("crossings"), py::arg("send"));
    module.def("plan_graph", &run_plan_graph, py::arg("width"), py::arg("own"), py::arg("src"),
               py::arg("dst"), py::arg("transfer"), py::arg("gpus"), py::arg("domain_size"),
               py::arg("work_cap"));
}

}  // namespace shardwright::burst
