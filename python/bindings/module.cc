#include "bindings.h"
#include "compiler/ir/faults.h"
#include "core/parallel.h"
#include "operators.h"
#include "pullback/error.h"
#include "pullback/threads.h"
#include "runtime/launch/faults.h"

namespace pullback::python {
namespace {

// Later ones are tried first, so bases come before what derives from them.
void bind_errors(nb::module_& module) {
  const auto also = [](nb::handle base, PyObject* builtin) { return nb::make_tuple(base, nb::handle(builtin)); };
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<runtime::FailedAssertion> assertion(module, "FailedAssertion", also(error, PyExc_AssertionError));
  const nb::object errors[] = {
      assertion,
      nb::exception<InvalidArgument>(module, "InvalidArgument", also(error, PyExc_ValueError)),
      nb::exception<Unsupported>(module, "Unsupported", also(error, PyExc_NotImplementedError)),
      nb::exception<OutOfMemory>(module, "OutOfMemory", also(error, PyExc_MemoryError)),
      nb::exception<InternalError>(module, "InternalError", error),
      nb::exception<GradientError>(module, "GradientError", error),
      nb::exception<DataRace>(module, "DataRace", also(error, PyExc_AssertionError)),
      nb::exception<compiler::DivisionByZero>(module, "DivisionByZero", also(error, PyExc_ZeroDivisionError)),
      // In Taichi, a bounds check is an assertion.
      nb::exception<OutOfRange>(module, "OutOfRange", also(assertion, PyExc_IndexError)),
  };
  error.attr("__module__") = "pullback";
  for (const nb::object& type : errors) type.attr("__module__") = "pullback";
}

}  // namespace

void warn(const std::string& message) {
  nb::module_::import_("pullback._warnings").attr("warn")(nb::str(message.data(), message.size()));
}

}  // namespace pullback::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace pullback;
  python::bind_errors(module);
  python::bind_builder(module);
  python::bind_drawing(module);
  python::bind_library(module);
  python::bind_runtime(module);
  python::bind_profile(module);
  python::bind_solvers(module);
  python::bind_operators();
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("thread_count", &threads_here, "The most threads that one operator or kernel uses.");
  module.def("set_thread_count", &set_thread_count, nanobind::arg("count"),
             "Sets that number, from 1 to 1024. Zero goes back to PULLBACK_THREADS or else to all CPUs.");
}
