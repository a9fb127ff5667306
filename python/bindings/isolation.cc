// What it takes to run a program as a function without side effects.
#include "runtime/session/isolation.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

#include "shared_runtime.h"

namespace pullback::python {

using namespace runtime;

void bind_isolation(nb::module_& module) {
  module.def(
      "isolate",
      [](SharedRuntime& shared, nb::object program, std::optional<uint64_t> draws, bool deterministic, bool muted,
         bool skips_kernels) {
        const std::function<void()> callback = shared.callback(std::move(program));
        shared.use([&](Session& core) {
          const Isolation isolation(core, {draws, deterministic, muted, skips_kernels});
          callback();
        });
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def("call_before_turns", [](nb::object function) { SharedRuntime::before_turn = function.release(); });
  nb::class_<Moment>(module, "Moment")
      .def(nb::new_([](SharedRuntime& shared, size_t budget) {
        std::shared_ptr<Moment> moment;
        shared.use([&](Session& core) { moment = Moment::make(core.live_fields(), budget); });
        return moment;
      }))
      .def_prop_ro("has_passed", &Moment::has_passed)
      .def_prop_ro("bytes", &Moment::bytes)
      .def("close", &Moment::close)
      .def("restore", [](const Moment& self, SharedRuntime& shared) { shared.use([&](Session&) { self.restore(); }); });
}

}  // namespace pullback::python
