#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>

#include "compiler/ir/builder.h"
#include "compiler/ir/printer.h"
#include "deferred.h"
#include "runtime/diagnostics/explain.h"
#include "runtime/diagnostics/gradcheck.h"
#include "runtime/sparse/sparse_kernel.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

using namespace runtime;
using FieldPointer = std::shared_ptr<Field>;
using Fields = std::vector<FieldPointer>;

// Gives what `action` gives.
template <class Action>
auto ask(SharedRuntime& shared, const Action& action) {
  std::invoke_result_t<Action, Session&> answer{};
  shared.use([&](Session& runtime) { answer = action(runtime); });
  return answer;
}

// A compiled kernel that is bound to no fields.
struct Code {
  std::shared_ptr<SharedRuntime> runtime;
  std::shared_ptr<KernelCode> code;
  std::shared_ptr<const std::vector<std::string>> labels;
  std::map<int, FieldPointer> scratch;  // By position among the fields.

  // These are no part of the program's state, so the session does not list them.
  void make_scratch(const Session& session) {
    int position = 0;
    for (const compiler::Buffer& buffer : code->signature().buffers) {
      if (buffer.is_scratch) {
        scratch[position] = std::make_shared<Field>(buffer.name, buffer.type, buffer.layout, session.device().space());
        scratch[position]->make_internal(buffer.has_gradient);
      }
      if (!buffer.is_local) ++position;
    }
  }

  std::shared_ptr<BoundProgram> bind(Fields fields, const nb::list& numbers) const {
    const compiler::Signature& signature = code->signature();
    std::vector<Scalar> settings;
    for (const nb::handle number : numbers) {
      settings.push_back(to_scalar(signature.parameters[signature.settings.at(settings.size())], number));
    }
    for (const auto& [position, field] : scratch) fields.insert(fields.begin() + position, field);
    auto bound = std::make_shared<BoundProgram>();
    bound->runtime = runtime;
    bound->program = std::make_shared<Program>(code, std::move(fields), settings);
    bound->labels = labels;
    return bound;
  }

  // For each buffer that the front end declared, whether it is one of `chosen`.
  std::vector<bool> flags(const std::vector<int>& chosen) const {
    const std::vector<compiler::Buffer>& buffers = code->signature().buffers;
    std::vector<bool> written;
    for (int buffer = 0; buffer < std::ssize(buffers); ++buffer) {
      if (buffers[buffer].is_local || buffers[buffer].is_scratch) continue;
      written.push_back(std::ranges::count(chosen, buffer) != 0);
    }
    return written;
  }
};

void bind_options(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_prop_rw(
          "uses_cuda", [](const Options& self) { return self.device == DeviceKind::Cuda; },
          [](Options& self, bool uses) { self.device = uses ? DeviceKind::Cuda : DeviceKind::Cpu; })
      .def_rw("interpret", &Options::interpret)
      .def_rw("lanes", &Options::lanes)
      .def_rw("piece_size", &Options::piece_size)
      .def_rw("max_branch_depth", &Options::max_branch_depth)
      .def_rw("threads", &Options::threads)
      .def_rw("debug", &Options::debug)
      .def_rw("check_indices", &Options::check_indices)
      .def_rw("deterministic", &Options::deterministic)
      .def_rw("random_seed", &Options::random_seed)
      .def_rw("work_per_thread", &Options::work_per_thread)
      .def("use_cache", [](Options& self, const nb::bytes& folder, std::optional<uint64_t> max_bytes) {
        self.cache = {.folder = {folder.c_str(), folder.size()}};
        self.cache->max_bytes = max_bytes.value_or(self.cache->max_bytes);
      });
}

void bind_program(nb::module_& module) {
  nb::class_<Code>(module, "Code")
      .def("bind", &Code::bind)
      .def_prop_ro("writes", [](const Code& self) { return self.flags(self.code->written_buffers()); })
      .def_prop_ro("varies", [](const Code& self) { return self.flags(self.code->varied_buffers()); })
      .def_prop_ro("writes_gradients", [](const Code& self) { return !self.code->seeding_tasks().empty(); });
  nb::class_<BoundProgram>(module, "Program")
      .def("launch",
           [](const BoundProgram& self, const nb::tuple& arguments, bool reverse) {
             return self.launch({PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()}, reverse);
           })
      .def_prop_ro("written_floats",
                   [](const BoundProgram& self) {
                     Fields fields;
                     for (const int buffer : self.program->code().written_buffers()) {
                       if (is_float(self.program->field(buffer)->type())) fields.push_back(self.program->field(buffer));
                     }
                     return fields;
                   })
      .def("share",
           [](BoundProgram& self, nb::object find_stream, bool waits) {
             self.find_stream = std::move(find_stream);
             self.waits = waits;
           })
      .def("__str__", [](const BoundProgram& self) { return print(self.program->code().kernel()); });
}

void bind_tapes(nb::module_& module, nb::class_<SharedRuntime>& runtime) {
  nb::class_<Tape>(module, "Tape")
      .def_prop_ro("peak_bytes", &Tape::peak_bytes)
      .def("let_go_of_fields", &Tape::let_go_of_fields);
  runtime.def("clear_gradients", [](SharedRuntime& self) { self.use([](Session& core) { core.clear_gradients(); }); })
      .def("begin_tape",
           [](SharedRuntime& self, const FieldPointer& loss, bool clear_gradients, bool retain_grad,
              std::optional<size_t> memory_limit, bool validate) {
             return ask(self, [&](Session& core) {
               return core.begin_tape(loss, {.clear_gradients = clear_gradients,
                                             .retain_grad = retain_grad,
                                             .memory_limit = memory_limit,
                                             .validate = validate});
             });
           })
      .def("check_at_end",
           [](SharedRuntime& self, const Fields& inputs, double tolerance) {
             self.check_at_end({.inputs = inputs, .tolerance = tolerance, .accept_constant_loss = true});
           })
      .def("close_region", &SharedRuntime::close_region)
      .def("end_tape", &SharedRuntime::end_tape)
      .def("explain",
           [](SharedRuntime& self, const Tape& tape, const Field& field) {
             Explanation explanation = ask(self, [&](Session& core) { return explain(core, tape, field); });
             return std::pair(explanation.reaches_loss, std::move(explanation.text));
           })
      .def(
          "begin_custom_call",
          [](SharedRuntime& self, const std::string& name, std::string file, int line, nb::object partner,
             const std::optional<std::string>& lost) {
            std::function<void()> callback = self.callback(std::move(partner));
            self.use([&](Session& core) {
              core.begin_custom_call(
                  {name, {std::move(file), line}, std::move(callback), lost ? core.cut_number(*lost)->cut : nullptr});
            });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none() = nb::none())
      .def("end_custom_call", [](SharedRuntime& self,
                                 bool succeeded) { self.use([&](Session& core) { core.end_custom_call(succeeded); }); })
      .def_prop_ro("in_custom_call",
                   [](SharedRuntime& self) { return ask(self, [](Session& core) { return core.in_custom_call(); }); })
      .def("begin_forward_mode",
           [](SharedRuntime& self, const Field& parameter, bool clear_duals) {
             self.use([&](Session& core) { core.begin_forward_mode(&parameter, clear_duals); });
           })
      .def("end_forward_mode", &SharedRuntime::end_forward_mode)
      .def("gradcheck", [](SharedRuntime& self, nb::object compute, const FieldPointer& loss, Fields inputs,
                           std::optional<double> step, std::optional<double> tolerance) {
        const std::function<void()> callback = self.callback(std::move(compute));
        self.use([&](Session& core) { gradcheck(core, callback, loss, {std::move(inputs), step, tolerance}); });
      });
}

void bind_tracking(nb::module_& module, nb::class_<SharedRuntime>& runtime) {
  bind_numbers(module);
  runtime.def_prop_ro("region", [](const SharedRuntime& self) { return self.session().region(); })
      .def_prop_ro("tracks", [](const SharedRuntime& self) { return self.session().tracks(); })
      .def_prop_ro("hides", [](const SharedRuntime& self) { return self.session().hides(); })
      .def_prop_ro("is_nested", [](const SharedRuntime& self) { return self.session().is_nested(); })
      .def("state_of",
           [](SharedRuntime& self, Field& field, Plane plane) {
             return ask(self, [&](Session& core) { return core.state_of(field, plane).shared_from_this(); });
           })
      .def_prop_ro("has_cuts", [](const SharedRuntime& self) { return self.session().has_cuts(); })
      .def_prop_rw("suspicion", &SharedRuntime::suspicion, &SharedRuntime::suspect)
      .def("cut_number",
           [](const SharedRuntime& self, double value, std::string reason) {
             return to_tracked(value, self.session().cut_number(std::move(reason)));
           })
      .def("is_cut",
           [](SharedRuntime& self, const Field& field) {
             return ask(self, [&](Session& core) {
               return core.cuts().find(field, Plane::Primal, Box::whole(field.layout())) != nullptr;
             });
           })
      .def("cut_array", [](SharedRuntime& self, const FieldPointer& field, std::string reason) {
        self.use([&](Session& core) { core.cut(field, core.cut_number(std::move(reason))->cut); });
      });
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_options(module);
  nb::class_<SharedRuntime> runtime(module, "Runtime");
  runtime.def(nb::init<const Options&>())
      .def_rw("used", &SharedRuntime::used)
      .def_rw("epoch", &SharedRuntime::epoch)
      .def_rw("wants_gradients", &SharedRuntime::wants_gradients)
      .def("__enter__",
           [](nb::handle self) {
             nb::cast<SharedRuntime&>(self).begin_turn();
             return nb::borrow(self);
           })
      .def("__exit__", [](SharedRuntime& self, const nb::args&) { self.end_turn(); })
      .def("forget_other_threads", &SharedRuntime::forget_other_threads)
      .def_ro("uses_cuda", &SharedRuntime::uses_cuda)
      .def_prop_ro("device_name",
                   [](SharedRuntime& self) { return ask(self, [](Session& core) { return core.device().name(); }); })
      .def("wait", [](SharedRuntime& self) { self.use([](Session& core) { core.device().wait(); }); })
      .def("finish", [](SharedRuntime& self) { self.use([](Session& core) { core.device().finish(); }); })
      .def(
          "follow_stream",
          [](SharedRuntime& self, std::optional<uintptr_t> stream) {
            return ask(self, [&](Session&) { return self.follow_stream(stream); });
          },
          nb::arg().none())
      .def("make_field",
           [](SharedRuntime& self, std::string name, Type type, const std::vector<int64_t>& shape,
              const std::vector<int64_t>& first, const std::vector<int>& nesting, int components) {
             return ask(self, [&](Session& core) {
               return core.make_field(std::move(name), type, compiler::Layout(shape, first, nesting, components));
             });
           })
      .def(
          "compile",
          [](const std::shared_ptr<SharedRuntime>& self, compiler::Builder& builder, std::vector<std::string> labels,
             SparseKernel* sparse) {
            compiler::DemandMarks marks;
            compiler::Kernel kernel = sparse != nullptr ? sparse->builder().finish(marks) : builder.finish();
            Code made{.runtime = self, .labels = std::make_shared<const std::vector<std::string>>(std::move(labels))};
            self->use([&](Session& core) {
              made.code = core.compile(std::move(kernel), std::move(marks));
              made.make_scratch(core);
            });
            return made;
          },
          nb::arg(), nb::arg(), nb::arg().none() = nb::none());
  bind_fields(module);
  bind_program(module);
  bind_deferred(module);
  bind_replay(module);
  bind_tapes(module, runtime);
  bind_tracking(module, runtime);
  bind_dispatch(module);
  bind_isolation(module);
  bind_sparse(module);
}

}  // namespace pullback::python
