// What it takes to make launches a part of PyTorch's graph.
#include "deferred.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "runtime/diagnostics/leftovers.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

using namespace runtime;

// A function of PyTorch's, which outlives this.
nb::handle grad_mode;
bool expected_grad_mode = false;

// Python makes, uses and drops it within a turn.
struct HeldLeftovers {
  // Unless they `spread`, any write ends them.
  HeldLeftovers(std::shared_ptr<SharedRuntime> shared, bool spread) : runtime(std::move(shared)) {
    runtime->look([&](Session& core) {
      leftovers = std::make_unique<Leftovers>(core, [this, spread] { return !spread || runtime->wants_gradients; });
    });
  }

  std::shared_ptr<SharedRuntime> runtime;
  std::unique_ptr<Leftovers> leftovers;
};

void bind_leftovers(nb::module_& module) {
  using Origin = std::shared_ptr<Leftovers::Origin>;
  nb::class_<Leftovers::Origin>(module, "Origin")
      .def(nb::new_([](std::string text) { return std::make_shared<Leftovers::Origin>(std::move(text)); }))
      .def_rw("is_settled", &Leftovers::Origin::is_settled);
  nb::class_<Leftovers::Inheritance>(module, "Inheritance")
      .def("has", &Leftovers::Inheritance::has)
      .def("is_patched", &Leftovers::Inheritance::is_patched)
      .def("find_dependence", [](const Leftovers::Inheritance& self, const HeldAdjoints& adjoints) {
        return self.find_dependence(adjoints.planes);
      });
  nb::class_<HeldLeftovers>(module, "Leftovers")
      .def(nb::init<std::shared_ptr<SharedRuntime>, bool>(), nb::arg(), nb::arg("spread") = true)
      .def("add_field", [](HeldLeftovers& self, const Field& field,
                           const Origin& origin) { self.leftovers->add(field, Box::whole(field.layout()), origin); })
      .def("add_tape", [](HeldLeftovers& self, const DeferredTape& tape,
                          const Origin& origin) { self.leftovers->add(tape, origin); })
      .def("has", [](const HeldLeftovers& self, const Field& field) { return self.leftovers->has(field); })
      .def("inherit", [](HeldLeftovers& self) { return self.leftovers->inherit(); })
      .def_prop_ro("lack_gradients", [](const HeldLeftovers& self) { return self.leftovers->lack_gradients(); })
      .def_prop_ro("were_read", [](const HeldLeftovers& self) { return self.leftovers->were_read(); });
}

}  // namespace

bool grad_mode_is_expected() { return !grad_mode.is_valid() || (grad_mode().ptr() == Py_True) == expected_grad_mode; }

void bind_deferred(nb::module_& module) {
  module.def(
      "expect_grad_mode",
      [](nb::handle query, bool answer) {
        grad_mode = query.is_none() ? nb::handle() : query;
        expected_grad_mode = answer;
      },
      nb::arg().none(), nb::arg());
  nb::class_<HeldAdjoints>(module, "Adjoints").def(nb::init<>());
  nb::class_<DeferredTape>(module, "DeferredTape")
      .def("reverse",
           [](DeferredTape& self, SharedRuntime& shared, HeldAdjoints& adjoints) {
             shared.use([&](Session& core) {
               // It may come in the middle of a function, whose script must not have what partners do.
               bool& are_muted = core.observers().are_muted;
               const ScopeExit put_back([&, were_muted = std::exchange(are_muted, true)] { are_muted = were_muted; });
               core.reverse(self, adjoints.planes, &adjoints.numbers);
             });
           })
      .def_prop_ro("has_partners", &DeferredTape::has_partners)
      .def_prop_ro("peak_bytes", [](const DeferredTape& self) { return self.tape()->peak_bytes(); })
      .def_prop_ro("shares_gradients", [](const DeferredTape& self) {
        return self.tape()->has_numbers() || std::ranges::any_of(self.tape()->fields(), [](const auto& field) {
                 return field->has_gradient() && !field->is_external();
               });
      });
  module.def("count_draws", [](SharedRuntime& shared) {
    uint64_t draws = 0;
    shared.look([&](Session& core) { draws = core.repetition().draws; });
    return draws;
  });
  module.def("set_draws", [](SharedRuntime& shared, uint64_t draws) {
    shared.use([&](Session& core) {
      Session::Repetition repetition = core.repetition();
      repetition.draws = draws;
      core.set_repetition(repetition);
    });
  });
  bind_leftovers(module);
}

}  // namespace pullback::python
