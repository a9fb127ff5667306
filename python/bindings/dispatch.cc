// The way from `kernel(...)` to its program that runs no Python code. It knows only the calls that Python has shown it
// with `_remember`; all others go to the kernel's `_call`.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "core/fail.h"
#include "deferred.h"
#include "guards.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

constexpr size_t kMaxArguments = 32;
constexpr size_t kMaxTemplates = 8;

using Arguments = std::span<PyObject* const>;

// Of each template or array argument: its type, and its value if it is a number or else its address. Python drops a
// program before any of its objects is freed.
using Key = std::array<std::pair<const PyTypeObject*, uint64_t>, kMaxTemplates>;

// The programs of a kernel, called either as a function or as a method.
struct Routes {
  struct Route {
    std::weak_ptr<const BoundProgram> program;
    uint64_t epoch;
    bool lacks_gradients;
    nb::object guards_object;
    Guards* guards;
  };
  // Those for the same arguments and different captured values.
  struct Choices {
    std::vector<Route> routes;
    size_t latest = 0;
  };
  struct Less {
    bool operator()(const Key& a, const Key& b) const {
      size_t i = 0;
      while (i + 1 < a.size() && a[i].first != nullptr && a[i] == b[i]) ++i;
      return a[i] < b[i];
    }
  };

  std::vector<bool> is_template;
  std::map<Key, Choices, Less> by_key;
  uint64_t changes = 0;
  size_t next_sweep = 0;  // The size at which those of dropped programs are removed.

  // Puts the other arguments in `values`. Gives false for a call that only Python can judge.
  bool split(Arguments arguments, Key& key, std::span<PyObject*>& values) const {
    size_t templates = 0;
    size_t count = 0;
    for (size_t i = 0; i < arguments.size(); ++i) {
      PyObject* argument = arguments[i];
      if (!is_template[i]) {
        // Numbers, NumPy's too, have built-in types. Anything else may be a tensor whose gradient would be lost.
        if (PyType_HasFeature(Py_TYPE(argument), Py_TPFLAGS_HEAPTYPE) != 0) return false;
        values[count++] = argument;
        continue;
      }
      int overflow = 0;
      uint64_t bits = reinterpret_cast<uintptr_t>(argument);
      if (PyLong_CheckExact(argument) != 0) bits = PyLong_AsLongLongAndOverflow(argument, &overflow);
      if (PyFloat_CheckExact(argument) != 0) bits = std::bit_cast<uint64_t>(PyFloat_AsDouble(argument));
      if (overflow != 0) return false;
      key[templates++] = {Py_TYPE(argument), bits};
    }
    values = values.first(count);
    return true;
  }

  // The route whose guards hold. Buffers are mostly swapped in a circle, so the search starts at the last one taken.
  const Route* find(const Key& key) {
    const auto found = by_key.find(key);
    if (found == by_key.end()) return nullptr;
    Choices& choices = found->second;
    for (size_t tries = choices.routes.size(); tries > 0; --tries, ++choices.latest) {
      if (choices.latest >= choices.routes.size()) choices.latest = 0;
      if (choices.routes[choices.latest].guards->surely_hold()) return &choices.routes[choices.latest];
    }
    const uint64_t before = changes;
    for (const Route& route : choices.routes) {
      // A property may run any code, even this kernel.
      const nb::object alive = route.guards_object;
      const bool hold = route.guards->hold();
      if (changes != before) return nullptr;
      if (hold) return &route;
    }
    return nullptr;
  }
};

// Where the guards of each launch are noted, while Python asks for that.
PyObject* launch_log = nullptr;

void note_launch(nb::handle guards) {
  if (launch_log != nullptr && PySet_Add(launch_log, guards.ptr()) != 0) throw nb::python_error();
}

// The base of a kernel.
class Dispatcher {
 public:
  void remember(const std::shared_ptr<const BoundProgram>& program, bool is_method, const nb::tuple& arguments,
                std::vector<bool> is_template, bool lacks_gradients, const nb::object& guards) {
    if (arguments.size() > kMaxArguments || std::cmp_greater(std::ranges::count(is_template, true), kMaxTemplates))
      return;
    Routes& routes = routes_[is_method ? 1 : 0];
    routes.is_template = std::move(is_template);
    ++routes.changes;
    const uint64_t epoch = program->runtime->epoch;
    const auto is_stale = [&](const Routes::Route& route) { return route.program.expired() || route.epoch != epoch; };
    if (routes.by_key.size() >= routes.next_sweep) {
      std::erase_if(routes.by_key,
                    [&](const auto& entry) { return std::ranges::all_of(entry.second.routes, is_stale); });
      routes.next_sweep = 2 * routes.by_key.size();
    }
    Key key{};
    std::array<PyObject*, kMaxArguments> room{};
    std::span<PyObject*> values(room);
    if (!routes.split({PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()}, key, values)) return;
    std::vector<Routes::Route>& choices = routes.by_key[key].routes;
    std::erase_if(choices,
                  [&](const Routes::Route& route) { return is_stale(route) || route.guards_object.is(guards); });
    choices.push_back({program, epoch, lacks_gradients, guards, nb::cast<Guards*>(guards)});
  }

  // Gives nothing if the call is Python's to make.
  nb::object try_launch(Arguments arguments, bool is_method, bool reverse) {
    Routes& routes = routes_[is_method ? 1 : 0];
    if (arguments.size() != routes.is_template.size() || is_building()) return {};
    Key key{};
    std::array<PyObject*, kMaxArguments> room;  // NOLINT(*-member-init)
    std::span<PyObject*> values(room);
    if (!routes.split(arguments, key, values)) return {};
    const Routes::Route* route = routes.find(key);
    if (route == nullptr) return {};
    const std::shared_ptr<const BoundProgram> program = route->program.lock();
    if (!program || program->runtime->epoch != route->epoch ||
        (route->lacks_gradients && program->runtime->wants_gradients)) {
      return {};
    }
    const nb::object guards = route->guards_object;
    const nb::object results = program->launch(values, reverse);
    note_launch(guards);
    return results.is_none() ? results : nb::object(results[0]);
  }

 private:
  Routes routes_[2];
};

// A kernel as a method, or its reverse, or both.
struct Variant {
  nb::object kernel;
  nb::object owner;  // Null for a function.
  bool reverse;
};

// nanobind turns exceptions into Python's only around the functions that it binds.
template <class Action>
PyObject* as_slot(const Action& action) noexcept {
  try {
    try {
      return action().release().ptr();
    } catch (const nb::python_error&) {
      throw;
    } catch (...) {
      nb::cpp_function([error = std::current_exception()] { std::rethrow_exception(error); })();
    }
  } catch (nb::python_error& error) {
    error.restore();
  } catch (...) {
    PyErr_NoMemory();
  }
  return nullptr;
}

PyObject* call(nb::handle kernel, nb::handle owner, bool reverse, PyObject* args, PyObject* kwargs) {
  return as_slot([&] {
    const Arguments given(PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args));
    if ((kwargs == nullptr || PyDict_Size(kwargs) == 0) && given.size() < kMaxArguments && nb::inst_ready(kernel) &&
        grad_mode_is_expected()) {
      std::array<PyObject*, kMaxArguments> all;  // NOLINT(*-member-init)
      all[0] = owner.ptr();
      std::ranges::copy(given, all.begin() + 1);
      const Arguments arguments = owner.is_valid() ? Arguments(all.data(), given.size() + 1) : given;
      nb::object result = nb::inst_ptr<Dispatcher>(kernel)->try_launch(arguments, owner.is_valid(), reverse);
      if (result.is_valid()) return result;
    }
    const nb::object method = kernel.attr("_call");
    const nb::tuple parts = nb::make_tuple(owner.is_valid() ? nb::make_tuple(owner) : nb::tuple(), nb::handle(args),
                                           kwargs != nullptr ? nb::borrow(kwargs) : nb::dict(), reverse);
    try {
      return nb::steal(PyObject_Call(method.ptr(), parts.ptr(), nullptr));
    } catch (...) {
      sleep_for_good();
    }
  });
}

PyObject* call_kernel(PyObject* self, PyObject* args, PyObject* kwargs) { return call(self, {}, false, args, kwargs); }

PyObject* call_variant(PyObject* self, PyObject* args, PyObject* kwargs) {
  const Variant& variant = *nb::inst_ptr<Variant>(self);
  return call(variant.kernel, variant.owner, variant.reverse, args, kwargs);
}

PyObject* bind_to_owner(PyObject* self, PyObject* owner, PyObject* /*type*/) {
  return as_slot([&] {
    if (owner == nullptr || owner == Py_None) return nb::borrow(self);
    return nb::cast(Variant{nb::borrow(self), nb::borrow(owner), false});
  });
}

int traverse_variant(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Py_VISIT(nb::inst_ptr<Variant>(self)->kernel.ptr());
  Py_VISIT(nb::inst_ptr<Variant>(self)->owner.ptr());
  return 0;
}

}  // namespace

void bind_dispatch(nb::module_& module) {
  // A daemon thread that is in a launch at exit keeps its objects, through no fault of its user's.
  nb::set_leak_warnings(false);
  bind_guards(module);
  module.def("note_launch", &note_launch);
  module.def(
      "exchange_launch_log",
      [](const std::optional<nb::set>& log) {
        PyObject* const old = std::exchange(launch_log, log ? Py_NewRef(log->ptr()) : nullptr);
        return old == nullptr ? nb::none() : nb::steal(old);
      },
      nb::arg().none());
  module.def("set_building", [](bool building) { is_building() = building; });
  // Python ignores what an exit handler raises. This runs last of all, so the other handlers still have their turn.
  module.def("fail_at_exit", [] {
    Py_AtExit([] {
      std::fflush(nullptr);
      std::_Exit(EXIT_FAILURE);
    });
  });

  static const PyType_Slot kKernelSlots[] = {{Py_tp_call, reinterpret_cast<void*>(call_kernel)},
                                             {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_owner)},
                                             {0, nullptr}};
  nb::class_<Dispatcher>(module, "Dispatcher", nb::type_slots(kKernelSlots))
      .def(nb::init<>())
      .def("_remember",
           [](Dispatcher& self, const BoundProgram& program, bool is_method, const nb::tuple& arguments,
              std::vector<bool> is_template, bool lacks_gradients, const nb::object& guards) {
             self.remember(program.shared_from_this(), is_method, arguments, std::move(is_template), lacks_gradients,
                           guards);
           })
      .def_prop_ro("grad", [](nb::handle self) { return Variant{nb::borrow(self), {}, true}; });

  static const PyType_Slot kVariantSlots[] = {{Py_tp_call, reinterpret_cast<void*>(call_variant)},
                                              {Py_tp_traverse, reinterpret_cast<void*>(traverse_variant)},
                                              {0, nullptr}};
  nb::class_<Variant>(module, "BoundKernel", nb::type_slots(kVariantSlots))
      .def_prop_ro("grad",
                   [](const Variant& self) {
                     if (self.reverse) fail<Unsupported>("the reverse of a kernel cannot be differentiated again");
                     return Variant{self.kernel, self.owner, true};
                   })
      .def_prop_ro("_parts",
                   [](const Variant& self) {
                     return nb::make_tuple(self.kernel, self.owner.is_valid() ? self.owner : nb::none(), self.reverse);
                   })
      .def("__getattr__", [](const Variant& self, const nb::str& name) { return nb::getattr(self.kernel, name); });
}

}  // namespace pullback::python
