#include <cmath>
#include <cstring>

#include "bindings/bindings.hpp"
#include "sharding/bounds.hpp"
#include "sharding/search.hpp"

namespace shardwright::sharding {
namespace {

using namespace bindings;

/// Far above any time or size, and low enough that sums of them stay finite.
constexpr double largest_amount = 1e30;
constexpr std::int64_t most_work = std::int64_t(1) << 50;

template <class Record, class Value>
std::vector<Record> records(std::span<const Value> values) {
    std::vector<Record> all(values.size_bytes() / sizeof(Record));
    if (!all.empty())
        std::memcpy(static_cast<void*>(all.data()), values.data(), values.size_bytes());
    return all;
}

std::span<const double> amounts(const char* name, std::span<const double> values) {
    for (std::size_t at = 0; at < values.size(); ++at) {
        if (!(values[at] >= 0 && values[at] <= largest_amount)) {
            reject("entry ", at, " of ", name, " is ", values[at], "; it must be from 0 to ",
                   largest_amount);
        }
    }
    return values;
}

template <class Record>
Record read_record(const char* name, const Array<Index>& values) {
    const Record record = records<Record>(view(name, values, {row_width<Record, Index>}))[0];
    check(record);
    return record;
}

Problem read_problem(const Array<double>& passes, const Array<double>& weights,
                     const Array<double>& transfers, const Array<Index>& freedom, Bytes resident,
                     const Array<Index>& regime) {
    const auto pass_values = view("passes", passes, {any, modes, 2, row_width<Passes, double>});
    const py::ssize_t units = passes.shape(0);
    if (units < 1 || units > max_units) {
        reject("there are ", units, " units; there must be from 1 to ", max_units);
    }
    const auto weight_values = view("weights", weights, {units, modes, row_width<Weights, double>});
    const auto transfer_values =
        view("transfers", transfers, {units, any, modes, row_width<Transfer, double>});
    const py::ssize_t longest = transfers.shape(1);
    if (longest < 1 || longest > max_depth) {
        reject("transfers has ", longest, " lengths of message; it must have 1 to ", max_depth);
    }
    return {records<ByMode<std::array<Passes, 2>>>(amounts("passes", pass_values)),
            records<ByMode<Weights>>(amounts("weights", weight_values)),
            records<ByMode<Transfer>>(amounts("transfers", transfer_values)),
            records<Freedom>(view("freedom", freedom, {units, row_width<Freedom, Index>})),
            Index(longest),
            amounts("resident", {&resident, 1})[0],
            read_record<Regime>("regime", regime)};
}

void check_cap(Bytes cap) {
    if (!(cap >= 0)) reject("the cap is ", cap, "; it must be at least 0");
}

/// Each row of `settings` is a plan's `reduce_buffers` and `stays_gathered`.
std::vector<Plan> read_plans(const Problem& problem, const Array<Index>& choices,
                             const Array<Index>& settings) {
    const auto pairs = view("settings", settings, {any, 2});
    const std::size_t count = pairs.size() / 2, each = problem.units() * row_width<Choice, Index>;
    const auto values =
        view("choices", choices, {py::ssize_t(count), problem.units(), row_width<Choice, Index>});
    std::vector<Plan> plans;
    for (std::size_t at = 0; at < count; ++at) {
        plans.push_back(
            {records<Choice>(values.subspan(at * each, each)), pairs[2 * at], pairs[2 * at + 1]});
        check(problem, plans.back());
    }
    return plans;
}

py::tuple run_price(const Problem& problem, const Array<Index>& choices,
                    const Array<Index>& settings) {
    const std::vector<Plan> plans = read_plans(problem, choices, settings);
    std::vector<double> steps, peaks;
    without_gil([&](Interrupt interrupt) {
        Pricer pricer(problem);
        for (const Plan& plan : plans) {
            const Price price = pricer(plan);
            steps.push_back(price.step);
            peaks.push_back(price.peak);
            interrupt.poll();
        }
    });
    return py::make_tuple(to_array(steps), to_array(peaks));
}

double run_least_seconds(const Problem& problem, Bytes cap, const Array<Index>& limits) {
    const auto most = read_record<Limits>("limits", limits);
    check_cap(cap);
    return without_gil([&](Interrupt) { return best_of(time_bounds(problem, most, cap)); });
}

py::tuple run_search(const Problem& problem, const Array<Index>& choices,
                     const Array<Index>& settings, Bytes cap, const Array<Index>& limits,
                     std::int64_t work_cap, bool scouting) {
    const std::vector<Plan> seeds = read_plans(problem, choices, settings);
    const auto most = read_record<Limits>("limits", limits);
    if (seeds.empty()) reject("there must be at least one plan to start from");
    check_cap(cap);
    if (work_cap < 0 || work_cap > most_work) {
        reject("work_cap is ", work_cap, "; it must be from 0 to ", most_work);
    }
    const Found found = without_gil([&](Interrupt interrupt) {
        return (scouting ? scout : search)(problem, seeds, cap, most, work_cap, interrupt);
    });

    const py::ssize_t count = std::ssize(found.frontier.by_peak());
    Array<Index> plans({count, py::ssize_t(problem.units()), row_width<Choice, Index>});
    Array<Index> pairs({count, py::ssize_t(2)});
    py::ssize_t at = 0;
    for (const auto& [peak, priced] : found.frontier.by_peak()) {
        std::memcpy(plans.mutable_data(at), priced.plan.choices.data(),
                    problem.units() * sizeof(Choice));
        pairs.mutable_at(at, 0) = priced.plan.reduce_buffers;
        pairs.mutable_at(at++, 1) = priced.plan.stays_gathered;
    }
    return py::make_tuple(plans, pairs, found.lower_bound, found.optimal, found.work);
}

}  // namespace

void bind(py::module_& module) {
    module.attr("MAX_SHARDING_UNITS") = max_units;
    module.attr("MAX_SHARDING_DEPTH") = max_depth;
    module.attr("MOST_SHARDING_CYCLES") = most_cycles_walked;
    module.attr("CUT_PARTS") = cut_parts;
    py::class_<Problem>(module, "ShardingProblem")
        .def(py::init(&read_problem), py::arg("passes"), py::arg("weights"), py::arg("transfers"),
             py::arg("freedom"), py::arg("resident"), py::arg("regime"))
        .def("price", &run_price, py::arg("choices"), py::arg("settings"))
        .def("least_bytes", [](const Problem& problem) { return best_of(memory_bounds(problem)); })
        .def("least_seconds", &run_least_seconds, py::arg("cap"), py::arg("limits"))
        .def("search", &run_search, py::arg("choices"), py::arg("settings"), py::arg("cap"),
             py::arg("limits"), py::arg("work_cap"), py::arg("scouting"));
}

}  // namespace shardwright::sharding
