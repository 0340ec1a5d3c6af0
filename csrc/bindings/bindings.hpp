#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <span>
#include <vector>

#include "common/errors.hpp"
#include "common/interrupt.hpp"

namespace shardwright::bindings {

namespace py = pybind11;

/// A contiguous array. Other strides and losslessly convertible types are copied on the way in.
template <class Value>
using Array = py::array_t<Value, py::array::c_style>;

/// Stands for any length in the `shape` of `view`.
inline constexpr py::ssize_t any = -1;

/// The array's values, after a check of its shape.
template <class Value>
std::span<const Value> view(const char* name, const Array<Value>& array,
                            std::initializer_list<py::ssize_t> shape = {any}) {
    if (array.ndim() != std::ssize(shape)) {
        reject(name, " has ", array.ndim(), " axes; it must have ", shape.size());
    }
    py::ssize_t axis = 0;
    for (py::ssize_t length : shape) {
        if (length != any && array.shape(axis) != length) {
            reject("axis ", axis, " of ", name, " has length ", array.shape(axis), "; it must be ",
                   length);
        }
        ++axis;
    }
    if (reinterpret_cast<std::uintptr_t>(array.data()) % alignof(Value) != 0) {
        reject(name, " is not aligned in memory; pass a copy");
    }
    return {array.data(), static_cast<std::size_t>(array.size())};
}

template <class Value>
std::span<Value> writable(Array<Value>& array) {
    return {array.mutable_data(), static_cast<std::size_t>(array.size())};
}

template <class Value>
Array<Value> to_array(const std::vector<Value>& values) {
    return Array<Value>(std::ssize(values), values.data());
}

/// How many values of type Field make up a Row.
template <class Row, class Field>
constexpr py::ssize_t row_width = sizeof(Row) / sizeof(Field);

/// The array's last axis as rows, after a check of its shape.
template <class Row, class Field>
std::span<const Row> view_rows(const char* name, const Array<Field>& array, auto... shape) {
    const auto fields = view(name, array, {shape..., row_width<Row, Field>});
    return {reinterpret_cast<const Row*>(fields.data()), fields.size() / row_width<Row, Field>};
}

template <class Field, class Row>
Array<Field> to_table(const std::vector<Row>& rows) {
    return Array<Field>({std::ssize(rows), row_width<Row, Field>},
                        reinterpret_cast<const Field*>(rows.data()));
}

/// Runs `work(Interrupt)` with the GIL released. Polling raises KeyboardInterrupt after Ctrl-C.
template <class Work>
auto without_gil(Work work) {
    py::gil_scoped_release released;
    return work(Interrupt([] {
        py::gil_scoped_acquire held;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }));
}

void bind_c_api(py::module_& module);
void bind_distinct(py::module_& module);
void bind_engine(py::module_& module);
void bind_tape(py::module_& module);

}  // namespace shardwright::bindings

// These files are compiled as one, so each that uses a planner's names lives in its namespace.
namespace shardwright::burst {
void bind(pybind11::module_& module);
}
namespace shardwright::pipeline {
void bind(pybind11::module_& module);
}
namespace shardwright::sharding {
void bind(pybind11::module_& module);
}
