// The extension module moiety._core, and its exceptions. The Python package is built on this module.

#include <nanobind/nanobind.h>

#include <string>

#include "common.h"
#include "moiety/error.h"

namespace moiety {
namespace {

namespace nb = nanobind;

// Makes the Python class for a C++ exception. stub_patterns.txt declares the class to type checkers.
template <class Exception>
nb::object BindError(nb::module_& module, const char* name, nb::handle bases) {
  const std::string full_name = std::string("moiety.") + name;
  nb::object type = nb::steal(PyErr_NewException(full_name.c_str(), bases.ptr(), nullptr));
  module.attr(name) = type;
  const auto translate = [](const std::exception_ptr& thrown, void* python_type) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Exception& error) {
      PyErr_SetObject(static_cast<PyObject*>(python_type), TextOf(error.what()).ptr());
    }
  };
  nb::register_exception_translator(translate, type.ptr());
  return type;
}

void BindErrors(nb::module_& module) {
  const nb::object base = BindError<Error>(module, "Error", PyExc_Exception);
  BindError<InvalidArgumentError>(module, "InvalidArgumentError",
                                  nb::make_tuple(base, nb::handle(PyExc_ValueError)));
  BindError<CheckpointError>(module, "CheckpointError", base);
  BindError<OutOfMemoryError>(module, "OutOfMemoryError", base);
  BindError<RankError>(module, "RankError", base);
}

}  // namespace
}  // namespace moiety

NB_MODULE(_core, module) {  // NOLINT: nanobind's macro
  // An engine that is still open at exit is no leak.
  nanobind::set_leak_warnings(false);
  moiety::BindErrors(module);
  moiety::BindEngine(module);
  moiety::BindGguf(module);
  moiety::ep::Bind(module);
  moiety::moe::Bind(module);
}
