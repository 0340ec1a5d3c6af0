#include "bindings/bindings.hpp"

PYBIND11_MODULE(_core, module) {
    namespace py = pybind11;
    using namespace shardwright;

    module.doc() = "Shardwright's C++ core. Private: use shardwright.kernels.";

    py::register_local_exception_translator([](std::exception_ptr thrown) {
        try {
            std::rethrow_exception(thrown);
        } catch (const InvalidArray& error) {
            py::set_error(py::module_::import("shardwright.errors").attr("ArrayError"),
                          error.what());
        }
    });

    burst::bind(module);
    bindings::bind_c_api(module);
    bindings::bind_distinct(module);
    bindings::bind_engine(module);
    pipeline::bind(module);
    sharding::bind(module);
    bindings::bind_tape(module);
}
