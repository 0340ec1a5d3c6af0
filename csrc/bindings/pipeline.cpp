#include "bindings/bindings.hpp"
#include "pipeline/automatic.hpp"
#include "pipeline/lowering.hpp"
#include "pipeline/memory.hpp"
#include "pipeline/search.hpp"

namespace shardwright::bindings {
namespace {

using namespace pipeline;

/// How many values of type Field make up a Row.
template <class Row, class Field>
constexpr py::ssize_t width = sizeof(Row) / sizeof(Field);

template <class Row, class Field>
std::span<const Row> as_rows(std::span<const Field> fields) {
    return {reinterpret_cast<const Row*>(fields.data()), fields.size() / width<Row, Field>};
}

template <class Field, class Row>
Array<Field> to_table(const std::vector<Row>& rows) {
    return Array<Field>({std::ssize(rows), width<Row, Field>},
                        reinterpret_cast<const Field*>(rows.data()));
}

std::span<const ListedOp> view_order(const Array<Index>& order) {
    return as_rows<ListedOp>(view("order", order, {any, width<ListedOp, Index>}));
}

void check_order(const Array<Index>& order, Index ranks, Index virtual_stages,
                 Index micro_batches) {
    const auto list = view_order(order);
    without_gil(
        [&](Interrupt) { compile(from_list(list, {ranks, virtual_stages, micro_batches})); });
}

/// Keeps a job's arrays alive while the core reads them.
class BoundJob {
  public:
    BoundJob(Array<double> units, Array<double> steps, Array<Index> rows, Array<Index> layer_unit,
             Array<Index> pipelines, Array<Index> splits, bool forward_only, Array<Index> order)
        : owners_{units, steps, rows, layer_unit, pipelines, splits, order} {
        const auto step_fields = view("steps", steps, {any, width<StepCost, double>});
        const auto unit_fields =
            view("units", units, {steps.shape(0), any, width<UnitCost, double>});
        job_ = {{as_rows<UnitCost>(unit_fields), as_rows<StepCost>(step_fields),
                 as_rows<std::array<Index, 2>>(view("rows", rows, {any, 2})),
                 view("layer_unit", layer_unit), std::size_t(units.shape(1))},
                as_rows<Pipeline>(view("pipelines", pipelines, {any, width<Pipeline, Index>})),
                view("splits", splits),
                forward_only,
                view_order(order)};
    }

    py::tuple evaluate_all(int threads) const {
        return to_columns(
            without_gil([&](Interrupt stop) { return evaluate(job_, threads, stop); }));
    }

    py::tuple run_search(const Array<double>& weight, const Array<Index>& identity,
                         const Array<Index>& family, Index top, Index families, bool least_memory,
                         bool exhaustive, std::int64_t work_cap, int threads) const {
        const auto settings = job_.tables.settings();
        const Query query{view("weight", weight, {settings}),
                          view("identity", identity, {settings}),
                          view("family", family, {settings}),
                          top,
                          families,
                          least_memory,
                          exhaustive,
                          work_cap,
                          threads};
        const Ranking ranking =
            without_gil([&](Interrupt stop) { return search(job_, query, stop); });
        return py::make_tuple(to_columns(ranking.best), ranking.simulated, ranking.untried_bound);
    }

    Array<Bytes> memory_by_category() const {
        return to_table<Bytes>(
            with_first_layout([](const Stages& stages, const Schedule& schedule, bool) {
                return peak_memory(stages, schedule);
            }));
    }

    Array<Index> first_order() const {
        return to_table<Index>(with_first_layout(
            [](const Stages&, const Schedule& schedule, bool) { return to_list(schedule); }));
    }

    py::tuple lower_step() const {
        const LoweredStep step = with_first_layout(lower);
        return py::make_tuple(to_array(step.duration), to_array(step.resource),
                              to_table<Index>(step.label), to_array(step.edge_src),
                              to_array(step.edge_dst), to_array(step.memory_task),
                              to_array(step.memory_rank), to_array(step.memory_category),
                              to_array(step.memory_bytes));
    }

  private:
    template <class Use>
    std::invoke_result_t<Use, Stages, Schedule, bool> with_first_layout(Use use) const {
        return without_gil([&](Interrupt stop) {
            check(job_);
            if (job_.pipelines.empty()) reject("the job has no pipeline");
            const Pipeline& first = job_.pipelines.front();
            if (first.split == best_split || first.first_setting == first.end_setting) {
                reject("the first pipeline must have a setting and a fixed split");
            }
            const Schedule schedule = first.kind == ScheduleKind::automatic
                                          ? automatic_schedule(job_, first, [&] { stop.poll(); })
                                          : job_.schedule_of(first);
            const Stages stages(job_.tables[first.first_setting], schedule,
                                job_.fixed_split(first));
            return use(stages, schedule, first.blocking_sends != 0);
        });
    }

    static py::tuple to_columns(const std::vector<Outcome>& outcomes) {
        std::vector<std::array<Index, 4>> places;
        std::vector<Measures> measures;
        std::vector<Index> splits;
        for (const Outcome& outcome : outcomes) {
            places.push_back(
                {outcome.pipeline, outcome.setting, outcome.fits, Index(splits.size())});
            measures.push_back(outcome.measures);
            splits.insert(splits.end(), outcome.split.begin(), outcome.split.end());
        }
        return py::make_tuple(to_table<Index>(places), to_table<double>(measures),
                              to_array(splits));
    }

    std::array<py::object, 7> owners_;
    Job job_;
};

}  // namespace

void bind_pipeline(py::module_& module) {
    module.attr("MAX_CHUNKS") = max_chunks;
    module.attr("MAX_PASSES") = max_passes;
    module.def("check_order", &check_order, py::arg("order"), py::arg("ranks"),
               py::arg("virtual_stages"), py::arg("micro_batches"));
    py::class_<BoundJob>(module, "PipelineJob")
        .def(py::init<Array<double>, Array<double>, Array<Index>, Array<Index>, Array<Index>,
                      Array<Index>, bool, Array<Index>>(),
             py::arg("units"), py::arg("steps"), py::arg("rows"), py::arg("layer_unit"),
             py::arg("pipelines"), py::arg("splits"), py::arg("forward_only"), py::arg("order"))
        .def("evaluate", &BoundJob::evaluate_all, py::arg("threads"))
        .def("search", &BoundJob::run_search, py::arg("weight"), py::arg("identity"),
             py::arg("family"), py::arg("top"), py::arg("families"), py::arg("least_memory"),
             py::arg("exhaustive"), py::arg("work_cap"), py::arg("threads"))
        .def("memory_by_category", &BoundJob::memory_by_category)
        .def("order", &BoundJob::first_order)
        .def("lower", &BoundJob::lower_step);
}

}  // namespace shardwright::bindings
