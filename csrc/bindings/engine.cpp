#include "bindings/bindings.hpp"
#include "engine/simulate.hpp"
#include "engine/watermark.hpp"

namespace shardwright::bindings {
namespace {

py::tuple run_simulate(const Array<Seconds>& duration, const Array<Index>& resource,
                       const Array<Index>& edge_src, const Array<Index>& edge_dst, bool trace) {
    const TaskGraph graph{view("duration", duration), view("resource", resource),
                          view("edge_src", edge_src), view("edge_dst", edge_dst)};
    const auto tasks = std::min(graph.duration.size(), max_tasks);  // more are rejected below
    Array<Seconds> start(tasks), finish(tasks);
    std::vector<Index> cause(trace ? tasks : 0), path;
    const TaskTimes times{writable(start), writable(finish), cause};
    const Seconds makespan = without_gil([&](Interrupt interrupt) {
        const Seconds end = simulate(graph, times, interrupt);
        if (trace) path = critical_path(times);
        return end;
    });
    return py::make_tuple(start, finish, makespan, to_array(path));
}

py::tuple run_watermark(const Array<Index>& task, const Array<Index>& device,
                        const Array<Bytes>& bytes, const Array<Seconds>& start,
                        const Array<Seconds>& finish, Index devices) {
    const MemoryChanges changes{view("task", task), view("device", device), view("bytes", bytes)};
    const auto starts = view("start", start), finishes = view("finish", finish);
    const Watermark mark =
        without_gil([&](Interrupt) { return watermark(changes, starts, finishes, devices); });
    return py::make_tuple(to_array(mark.order), to_array(mark.time), to_array(mark.level),
                          to_array(mark.peak));
}

}  // namespace

void bind_engine(py::module_& module) {
    module.attr("MAX_TASKS") = max_tasks;
    module.def("simulate", &run_simulate, py::arg("duration"), py::arg("resource"),
               py::arg("edge_src"), py::arg("edge_dst"), py::arg("trace"));
    module.def("watermark", &run_watermark, py::arg("task"), py::arg("device"), py::arg("bytes"),
               py::arg("start"), py::arg("finish"), py::arg("devices"));
}

}  // namespace shardwright::bindings
