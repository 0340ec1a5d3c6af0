#include "common/distinct.hpp"

#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "common/sums.hpp"

namespace shardwright::bindings {
namespace {

py::tuple find_distinct(const std::vector<Array<std::int64_t>>& columns, py::ssize_t rows) {
    constexpr py::ssize_t most_rows = 1 << 30;
    if (rows < 0 || rows > most_rows) reject("rows is ", rows, "; it must be 0 to ", most_rows);
    std::vector<std::span<const std::int64_t>> views;
    for (const auto& column : columns) views.push_back(view("a column", column, {rows}));
    const DistinctRows found = distinct_rows(views, rows);
    return py::make_tuple(to_array(found.first), to_array(found.which));
}

Array<double> combine(const Array<double>& values, const Array<Index>& ends,
                      const Array<Index>& rows, const Array<double>& weights, bool largest) {
    const auto table = view("values", values, {any, any});
    const Terms terms{view("ends", ends), view("rows", rows),
                      view("weights", weights, {rows.size()})};
    Array<double> totals({ends.size(), values.shape(1)});
    combine_rows(terms, largest, table, values.shape(1), writable(totals));
    return totals;
}

}  // namespace

void bind_distinct(py::module_& module) {
    module.def("distinct_rows", &find_distinct, py::arg("columns"), py::arg("rows"));
    module.def("combine_rows", &combine, py::arg("values"), py::arg("ends"), py::arg("rows"),
               py::arg("weights"), py::arg("largest"));
}

}  // namespace shardwright::bindings
