#include "compiler/ir/builder.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compiler/derivatives.h"
#include "compiler/ir/blocks.h"
#include "core/fail.h"

namespace pullback::python {
namespace {

using namespace compiler;
using Values = std::vector<Value>;

Op op_named(std::string_view name) {
  if (const std::optional<Op> op = find_op(name)) return *op;
  fail<InternalError>("there is no op named {}", name);
}

// As in Taichi, a minimum or maximum passes over NaN on either side. The IR's does so only on the first.
Value binary(Builder& builder, Op op, Value a, Value b) {
  const Value result = builder.binary(op, a, b);
  if ((op != Op::Min && op != Op::Max) || !is_float(b.type)) return result;
  return builder.select(builder.binary(Op::Eq, b, b), result, a);
}

void bind_types(nb::module_& module) {
  nb::enum_<Type> types(module, "Type");
  for (int i = 0; i <= static_cast<int>(Type::F64); ++i) {
    types.value(std::string(name_of(static_cast<Type>(i))).c_str(), static_cast<Type>(i));
  }
  nb::enum_<Plane>(module, "Plane")
      .value("primal", Plane::Primal)
      .value("gradient", Plane::Gradient)
      .value("dual", Plane::Dual);
  module.def("promote", &promote);
  nb::class_<Value>(module, "Value").def_ro("type", &Value::type);
  nb::class_<Variable>(module, "Variable").def_ro("type", &Variable::type);
  nb::class_<Place>(module, "Place").def(nb::init<int32_t, int32_t, Plane>());
  nb::class_<Buffer>(module, "Declaration")
      .def(nb::new_([](std::string name, Type type, const std::vector<int64_t>& shape, const std::vector<int>& nesting,
                       int components, bool has_gradient, bool is_borrowed) {
        return Buffer{.name = std::move(name),
                      .type = type,
                      .layout = Layout(shape, std::vector<int64_t>(shape.size()), nesting, components),
                      .has_gradient = has_gradient,
                      .is_borrowed = is_borrowed};
      }));
  const nb::class_<Builder::Scope> scope(module, "Scope");
}

void bind_blocks(nb::module_& module) {
  module.attr("WARP_SIZE") = kWarpSize;
  module.attr("DEFAULT_BLOCK_SIZE") = Builder::kDefaultBlockSize;
  module.def("global_thread_index", &global_thread_index)
      .def("thread_index", &thread_index)
      .def("sync_block", &sync_block)
      .def("count_in_block", &count_in_block)
      .def("ballot", &ballot)
      .def("shuffle", &shuffle);
  nb::class_<SharedArray>(module, "SharedArray")
      .def(nb::init<Builder&, Type, const std::vector<int64_t>&, int>(), nb::keep_alive<1, 2>())
      .def("locate", [](const SharedArray& self, const std::vector<Value>& indices) { return self.locate(indices); })
      .def("load", &SharedArray::load)
      .def("store", &SharedArray::store)
      .def("update", [](const SharedArray& self, std::string_view op, Value position, int component, Value value) {
        return self.atomic(op_named(op), position, component, value);
      });
}

}  // namespace

void bind_builder(nb::module_& module) {
  bind_types(module);
  bind_blocks(module);
  nb::class_<Builder>(module, "Builder")
      .def(nb::init<std::string, Type>())
      .def("set_position", [](Builder& self, std::string file, int line,
                              std::string text) { self.set_position({std::move(file), line, std::move(text)}); })
      .def("add_parameter", &Builder::add_parameter)
      .def("add_setting", &Builder::add_setting)
      .def("setting", &Builder::setting)
      .def("add_field", &Builder::add_buffer)
      .def("open_axes", [](Builder& self, int buffer, const std::vector<int>& axes,
                           const std::vector<int>& nesting) { self.open_axes(buffer, axes, nesting); })
      .def_static("has_shortcut", &Builder::has_shortcut)
      .def("set_results", [](Builder& self, const Values& values) { self.set_results(values); })
      .def("literal",
           [](Builder& self, Type type, nb::handle number) {
             return self.constant(type, to_exact_scalar(type, number, "a constant"));
           })
      .def("constant",
           [](Builder& self, Type type, nb::handle number) { return self.constant(type, to_scalar(type, number)); })
      .def("cast", &Builder::cast)
      .def("bit_cast", &Builder::bit_cast)
      .def("detach", &Builder::detach)
      .def("norm", [](Builder& self, const Values& values, Value extra) { return self.norm(values, extra); })
      .def("unary", [](Builder& self, std::string_view op, Value a) { return self.unary(op_named(op), a); })
      .def("binary",
           [](Builder& self, std::string_view op, Value a, Value b) { return binary(self, op_named(op), a, b); })
      .def("checked_binary",
           [](Builder& self, std::string_view op, Value a, Value b) { return self.checked_binary(op_named(op), a, b); })
      .def("select", &Builder::select)
      .def("truth", &Builder::truth)
      .def("random", &Builder::random)
      .def("load", [](Builder& self, Place place, const Values& indices) { return self.load(place, indices); })
      .def("store",
           [](Builder& self, Place place, const Values& indices, Value value) { self.store(place, indices, value); })
      .def("update_element", [](Builder& self, std::string_view op, Place place, const Values& indices,
                                Value value) { return self.atomic(op_named(op), place, indices, value); })
      .def("entry_position", &Builder::entry_position)
      .def("use_position", &Builder::use_position)
      .def("print",
           [](Builder& self, std::string format, const Values& values) { self.print(std::move(format), values); })
      .def("fail_with",
           [](Builder& self, std::string format, const Values& values) { self.fail_with(std::move(format), values); })
      .def("declare", &Builder::declare)
      .def("get", &Builder::get)
      .def("set", &Builder::set)
      .def("update_variable", [](Builder& self, std::string_view op, Variable variable,
                                 Value value) { return self.atomic(op_named(op), variable, value); })
      .def("begin_if", &Builder::begin_if)
      .def("begin_else", &Builder::begin_else)
      .def("end_if", [](Builder& self, const Values& from_then,
                        const Values& from_else) { return self.end_if(from_then, from_else); })
      .def("loop_bound", &Builder::loop_bound)
      .def(
          "begin_for",
          [](Builder& self, const std::vector<Builder::Range>& ranges, bool serial, int block_size) {
            return self.begin_for(ranges, serial, block_size);
          },
          nb::arg("ranges"), nb::arg("serial"), nb::arg("block_size") = Builder::kDefaultBlockSize)
      .def("begin_while", &Builder::begin_while)
      .def("break_loop", &Builder::break_loop)
      .def("continue_loop", &Builder::continue_loop)
      .def("end_loop", &Builder::end_loop)
      .def("begin_scope", &Builder::begin_scope)
      .def("declare_before", &Builder::declare_before)
      .def("leave", &Builder::leave)
      .def("end_scope", &Builder::end_scope)
      .def("begin_subroutine", [](Builder& self, const Values& inputs) { return self.begin_subroutine(inputs); })
      .def("end_with_jacobian", [](Builder& self, const Values& results) { return end_with_jacobian(self, results); })
      .def("end_with_hessian", &end_with_hessian);
}

}  // namespace pullback::python
