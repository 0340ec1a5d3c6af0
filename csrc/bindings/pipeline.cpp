#include "bindings/bindings.hpp"
#include "pipeline/automatic/automatic.hpp"
#include "pipeline/search/search.hpp"
#include "pipeline/step/lowering.hpp"
#include "pipeline/step/memory.hpp"

namespace shardwright::pipeline {
namespace {

using namespace bindings;

void check_order(const Array<Index>& order, Index ranks, Index virtual_stages,
                 Index micro_batches) {
    const auto list = view_rows<ListedOp>("order", order, any);
    without_gil(
        [&](Interrupt) { compile(from_list(list, {ranks, virtual_stages, micro_batches})); });
}

using Report = decltype(Query::report);

/// Calls it with the GIL, at most ten times a second.
Report now_and_then(py::handle callback) {
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::milliseconds period{100};
    return [callback, due = Clock::now() + period](double share) mutable {
        if (Clock::now() < due) return;
        py::gil_scoped_acquire held;
        callback(share);
        due = Clock::now() + period;
    };
}

/// Keeps a job's arrays alive while the core reads them.
class BoundJob {
  public:
    BoundJob(Array<double> compute, Array<double> compute_steps, Array<double> state,
             Array<double> state_steps, Array<Index> rows, Array<Index> layer_unit,
             Array<Index> pipelines, Array<Index> splits, bool forward_only, Array<Index> order,
             Array<Index> rank_kinds, Index leading_layers, Array<Index> plain_rows,
             Array<Index> recomputed)
        : owners_{compute,   compute_steps, state, state_steps, rows,       layer_unit,
                  pipelines, splits,        order, rank_kinds,  plain_rows, recomputed} {
        Tables& tables = job_.tables;
        tables.compute_steps = view_rows<ComputeStep>("compute_steps", compute_steps, any);
        tables.state_steps = view_rows<StateStep>("state_steps", state_steps, any);
        tables.compute = view_rows<ComputeCost>("compute", compute, compute_steps.shape(0), any);
        tables.units = compute.shape(1);
        tables.state = view_rows<StateCost>("state", state, state_steps.shape(0), tables.units);
        tables.rows = view_rows<std::array<Index, 2>>("rows", rows, any, any);
        tables.gpu_kinds = rows.shape(1);
        if (tables.gpu_kinds == 0) reject("axis 1 of rows is empty; it must have a kind of GPU");
        tables.set_layers(view("layer_unit", layer_unit));
        tables.leading_layers = leading_layers;
        if (plain_rows.size() + recomputed.size() > 0) {
            tables.plain_rows = view("plain_rows", plain_rows, {compute_steps.shape(0)});
            tables.recomputed = view("recomputed", recomputed, {rows.shape(0)});
        }
        job_.pipelines = view_rows<Pipeline>("pipelines", pipelines, any);
        job_.splits = view("splits", splits);
        job_.forward_only = forward_only;
        job_.order = view_rows<ListedOp>("order", order, any);
        job_.rank_kinds = view("rank_kinds", rank_kinds);
    }

    py::tuple evaluate_all(int threads, Bytes headroom) const {
        return to_columns(
            without_gil([&](Interrupt stop) { return evaluate(job_, headroom, threads, stop); }));
    }

    py::tuple run_search(const Array<double>& weight, const Array<Index>& identity,
                         const Array<Index>& family, Index top, Index needed, Index families,
                         bool least_memory, bool exhaustive, double cutoff, std::int64_t budget,
                         double reach, std::int64_t work_cap, int threads,
                         const py::object& report) const {
        const auto settings = job_.tables.settings();
        const Query query{view("weight", weight, {settings}),
                          view("identity", identity, {settings}),
                          view("family", family, {settings}),
                          top,
                          needed,
                          families,
                          least_memory,
                          exhaustive,
                          cutoff,
                          budget,
                          reach,
                          work_cap,
                          threads,
                          report.is_none() ? Report{} : now_and_then(report)};
        const Ranking ranking =
            without_gil([&](Interrupt stop) { return search(job_, query, stop); });
        return py::make_tuple(to_columns(ranking.best), ranking.simulated, ranking.untried_bound);
    }

    Array<Index> find_promising(const Array<Seconds>& cutoff, double reach, int threads) const {
        const auto cutoffs = view("cutoff", cutoff, {job_.tables.settings()});
        return to_array(without_gil(
            [&](Interrupt stop) { return promising(job_, cutoffs, reach, threads, stop); }));
    }

    Array<Bytes> memory_by_category() const {
        return to_table<Bytes>(
            with_first_layout([](const Stages& stages, const Outline& outline, bool) {
                return peak_memory(stages, outline);
            }));
    }

    Array<Index> first_order() const {
        return to_table<Index>(with_first_layout(
            [](const Stages&, const Outline& outline, bool) { return to_list(outline.whole()); }));
    }

    py::tuple lower_step() const {
        const LoweredStep step = with_first_layout(
            [](const Stages& stages, const Outline& outline, bool blocking_sends) {
                return lower(stages, outline.whole(), blocking_sends);
            });
        return py::make_tuple(to_array(step.duration), to_array(step.resource),
                              to_table<Index>(step.label), to_array(step.edge_src),
                              to_array(step.edge_dst), to_array(step.memory_task),
                              to_array(step.memory_rank), to_array(step.memory_category),
                              to_array(step.memory_bytes));
    }

  private:
    template <class Use>
    std::invoke_result_t<Use, Stages, Outline, bool> with_first_layout(Use use) const {
        return without_gil([&](Interrupt stop) {
            check(job_);
            if (job_.pipelines.empty()) reject("the job has no pipeline");
            const Pipeline& first = job_.pipelines.front();
            if (first.split == best_split || first.first_setting == first.end_setting) {
                reject("the first pipeline must have a setting and a fixed split");
            }
            const Outline outline = first.kind == ScheduleKind::automatic
                                        ? automatic_schedule(job_, first, [&] { stop.poll(); })
                                        : job_.outline_of(first);
            PriceBook book;
            const Stages stages(book, job_.setting_of(first, first.first_setting), outline,
                                job_.fixed_split(first));
            return use(stages, outline, first.blocking_sends != 0);
        });
    }

    static py::tuple to_columns(const std::vector<Outcome>& outcomes) {
        std::vector<std::array<Index, 5>> places;
        std::vector<Measures> measures;
        std::vector<Index> splits;
        for (const Outcome& outcome : outcomes) {
            places.push_back({outcome.pipeline, outcome.setting, outcome.fits(),
                              Index(splits.size()), outcome.recomputed});
            measures.push_back(outcome.measures);
            splits.insert(splits.end(), outcome.split.begin(), outcome.split.end());
        }
        return py::make_tuple(to_table<Index>(places), to_table<double>(measures),
                              to_array(splits));
    }

    std::array<py::object, 12> owners_;
    Job job_;
};

}  // namespace

void bind(py::module_& module) {
    module.attr("MAX_CHUNKS") = max_chunks;
    module.attr("MAX_PASSES") = max_passes;
    module.def("check_order", &check_order, py::arg("order"), py::arg("ranks"),
               py::arg("virtual_stages"), py::arg("micro_batches"));
    py::class_<BoundJob>(module, "PipelineJob")
        .def(py::init<Array<double>, Array<double>, Array<double>, Array<double>, Array<Index>,
                      Array<Index>, Array<Index>, Array<Index>, bool, Array<Index>, Array<Index>,
                      Index, Array<Index>, Array<Index>>(),
             py::arg("compute"), py::arg("compute_steps"), py::arg("state"), py::arg("state_steps"),
             py::arg("rows"), py::arg("layer_unit"), py::arg("pipelines"), py::arg("splits"),
             py::arg("forward_only"), py::arg("order"), py::arg("rank_kinds"),
             py::arg("leading_layers"), py::arg("plain_rows"), py::arg("recomputed"))
        .def("evaluate", &BoundJob::evaluate_all, py::arg("threads"), py::arg("headroom"))
        .def("search", &BoundJob::run_search, py::arg("weight"), py::arg("identity"),
             py::arg("family"), py::arg("top"), py::arg("needed"), py::arg("families"),
             py::arg("least_memory"), py::arg("exhaustive"), py::arg("cutoff"), py::arg("budget"),
             py::arg("reach"), py::arg("work_cap"), py::arg("threads"), py::arg("report"))
        .def("promising", &BoundJob::find_promising, py::arg("cutoff"), py::arg("reach"),
             py::arg("threads"))
        .def("memory_by_category", &BoundJob::memory_by_category)
        .def("order", &BoundJob::first_order)
        .def("lower", &BoundJob::lower_step);
}

}  // namespace shardwright::pipeline
