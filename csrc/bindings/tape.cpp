#include "bindings/bindings.hpp"
#include "tape/steps.hpp"

namespace shardwright::bindings {
namespace {

/// This takes microseconds, which is less than handing the GIL to another thread would.
void run_steps(const Array<Index>& steps, Array<double> registers) {
    const auto rows = view_rows<tape::Step>("steps", steps, any);
    view("registers", registers, {any, any});
    if (!registers.writeable()) reject("registers is read-only; pass a copy");
    tape::run(rows, writable(registers), registers.shape(1));
}

}  // namespace

void bind_tape(py::module_& module) {
    module.def("run_steps", &run_steps, py::arg("steps"), py::arg("registers").noconvert());
}

}  // namespace shardwright::bindings
