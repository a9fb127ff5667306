// Every call holds the GIL, which is what lets several Python threads share one runtime.
#include "tape/runtime.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "bindings.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/printer.h"
#include "core/fail.h"
#include "tape/explain.h"
#include "tape/gradcheck.h"

namespace pullback::python {
namespace {

using namespace tape;
using FieldPointer = std::shared_ptr<Field>;

void show_warnings(Runtime& runtime) {
  if (!runtime.warnings().any()) return;
  for (const std::string& message : runtime.warnings().take()) warn(message);
}

// A program with what it takes to call it from Python.
struct BoundProgram {
  std::shared_ptr<Runtime> runtime;
  std::shared_ptr<Program> program;
  std::vector<std::string> labels;  // Of the arguments, for messages.

  nb::object launch(const nb::tuple& arguments) const {
    const compiler::Signature& signature = program->signature();
    if (arguments.size() != labels.size())
      fail<InternalError>("wrong number of arguments for kernel {}", signature.name);
    std::vector<Scalar> values(labels.size());
    for (size_t i = 0; i < labels.size(); ++i)
      values[i] = to_exact_scalar(signature.parameters[i], arguments[i], labels[i]);
    const std::vector<Scalar> results = runtime->launch(program, values);
    show_warnings(*runtime);
    if (results.empty()) return nb::none();
    nb::list numbers;
    for (size_t i = 0; i < results.size(); ++i)
      numbers.append(to_python(signature.buffers[signature.results[i]].type, results[i]));
    return numbers;
  }
};

template <class Array>
void require_fit(const Field& field, const Array& array) {
  const size_t bytes = field.layout().cells() * field.layout().components() * size_of(field.type());
  if (array.nbytes() != bytes)
    fail<InternalError>("{} has {} bytes but the array has {}", field.name(), bytes, array.nbytes());
}

FieldPointer borrow(Runtime& /*runtime*/, std::string name, Type type,
                    const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& array) {
  const std::vector<int64_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  std::vector<int> nesting(shape.size());
  std::iota(nesting.begin(), nesting.end(), 0);
  compiler::Layout layout(shape, std::vector<int64_t>(shape.size()), nesting, 1);
  // Only a kernel's own stores write to borrowed memory, and the front end refuses those for a read-only array.
  auto* data = const_cast<std::byte*>(static_cast<const std::byte*>(array.data()));
  if (reinterpret_cast<uintptr_t>(data) % size_of(type) != 0)
    fail("{} is not aligned to its elements; pass a copy", name);
  auto field = std::make_shared<Field>(std::move(name), type, std::move(layout),
                                       std::shared_ptr<std::byte>(data, [array](std::byte*) {}));
  require_fit(*field, array);
  return field;
}

void bind_field(nb::module_& module) {
  nb::class_<Field>(module, "Field")
      .def_prop_rw("name", &Field::name, &Field::rename)
      .def_prop_ro("has_gradient", &Field::has_gradient)
      .def("add_gradient", &Field::add_gradient)
      .def("require_plane", &Field::require_plane)
      .def("copy_out", [](Field& self, Plane plane, const nb::ndarray<nb::c_contig, nb::device::cpu>& target) {
        self.require_plane(plane);
        require_fit(self, target);
        self.copy_out(plane, static_cast<std::byte*>(target.data()));
      });
}

}  // namespace

void bind_runtime(nb::module_& module) {
  bind_field(module);
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("interpret", &Options::interpret)
      .def_rw("lanes", &Options::lanes)
      .def_rw("threads", &Options::threads)
      .def_rw("debug", &Options::debug)
      .def_rw("deterministic", &Options::deterministic)
      .def_rw("random_seed", &Options::random_seed)
      .def_rw("work_per_thread", &Options::work_per_thread);

  nb::class_<BoundProgram>(module, "Program")
      .def("launch", &BoundProgram::launch)
      .def("rebind",
           [](const BoundProgram& self, std::vector<FieldPointer> fields) {
             return BoundProgram{self.runtime, self.program->rebind(std::move(fields)), self.labels};
           })
      .def("__str__", [](const BoundProgram& self) { return print(self.program->code().kernel()); });

  nb::class_<Tape>(module, "Tape")
      .def_prop_ro("peak_bytes", &Tape::peak_bytes)
      .def("explain", [](const Tape& self, const Field& field) {
        Explanation explanation = explain(self, field);
        return std::pair(explanation.reaches_loss, std::move(explanation.text));
      });

  nb::class_<Runtime>(module, "Runtime")
      .def(nb::init<const Options&>())
      .def("make_field",
           [](Runtime& self, std::string name, Type type, const std::vector<int64_t>& shape,
              const std::vector<int64_t>& first, const std::vector<int>& nesting, int components) {
             return self.make_field(std::move(name), type, compiler::Layout(shape, first, nesting, components));
           })
      .def("borrow", &borrow, nb::arg(), nb::arg(), nb::arg().noconvert())
      .def("make_program",
           [](const std::shared_ptr<Runtime>& self, compiler::Builder& builder, std::vector<FieldPointer> fields,
              std::vector<std::string> labels) {
             return BoundProgram{self, self->make_program(builder.finish(), std::move(fields)), std::move(labels)};
           })
      .def("locate", [](const Runtime& self, const Field& field,
                        const std::vector<int64_t>& indices) { return self.locate(field, indices); })
      .def("read", [](Runtime& self, Field& field, Plane plane, int64_t cell,
                      int component) { return to_python(field.type(), self.read(field, plane, cell, component)); })
      .def("write",
           [](Runtime& self, const FieldPointer& field, Plane plane, int64_t cell, int first_component,
              const nb::sequence& numbers) {
             std::vector<Scalar> values;
             for (const nb::handle number : numbers) values.push_back(to_scalar(field->type(), number));
             for (const Scalar value : values) self.write(field, plane, cell, first_component++, value);
             show_warnings(self);
           })
      .def("fill",
           [](Runtime& self, const FieldPointer& field, Plane plane, const nb::sequence& numbers) {
             std::vector<Scalar> element;
             for (const nb::handle number : numbers) element.push_back(to_scalar(field->type(), number));
             self.fill(field, plane, element);
           })
      .def("copy_in",
           [](Runtime& self, const FieldPointer& field, Plane plane,
              const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& source) {
             require_fit(*field, source);
             self.copy_in(field, plane, static_cast<const std::byte*>(source.data()));
           })
      .def("clear_gradients", &Runtime::clear_gradients)
      .def("begin_tape",
           [](Runtime& self, const FieldPointer& loss, bool clear_gradients, bool retain_grad,
              std::optional<size_t> memory_limit) {
             return self.begin_tape(loss, {clear_gradients, retain_grad, memory_limit});
           })
      .def("begin_forward_mode", &Runtime::begin_forward_mode)
      .def("end_forward_mode", &Runtime::end_forward_mode)
      .def("gradcheck",
           [](Runtime& self, const std::function<void()>& compute, const FieldPointer& loss,
              std::vector<FieldPointer> inputs, std::optional<double> step, std::optional<double> tolerance) {
             gradcheck(self, compute, loss, {std::move(inputs), step, tolerance});
             show_warnings(self);
           })
      .def("end_tape",
           [](Runtime& self, bool differentiate) {
             self.end_tape(differentiate);
             show_warnings(self);
           })
      .def_prop_ro("recording", [](const Runtime& self) { return self.tape() != nullptr; });
}

}  // namespace pullback::python
