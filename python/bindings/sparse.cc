#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/fail.h"
#include "runtime/sparse/sparse_kernel.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

using namespace runtime;
using compiler::Node;
using compiler::Value;
using Indices = std::vector<int64_t>;
using Values = std::vector<Value>;

void bind_node(nb::module_& module) {
  nb::enum_<Node::Kind>(module, "NodeKind")
      .value("dense", Node::Kind::Dense)
      .value("bitmasked", Node::Kind::Bitmasked)
      .value("pointer", Node::Kind::Pointer)
      .value("dynamic", Node::Kind::Dynamic);
  nb::class_<SparseNode>(module, "Node")
      .def(nb::new_([] { return std::make_shared<SparseNode>(); }))
      .def("add_child",
           [](SparseNode& self, SharedRuntime& shared, Node::Kind kind, const std::vector<int>& letters,
              const Indices& lengths, int64_t chunk) {
             std::shared_ptr<SparseNode> child;
             shared.use([&](Session& core) { child = self.add_child(core, kind, letters, lengths, chunk); });
             return child;
           })
      .def("place",
           [](SparseNode& self, SharedRuntime& shared, const std::string& name, Type type, const Indices& first,
              int components) {
             std::shared_ptr<SparseField> field;
             shared.use([&](Session& core) { field = self.place(core, name, type, first, components); });
             return field;
           })
      .def("deactivate_all",
           [](const SparseNode& self, SharedRuntime& shared) {
             shared.use([&](Session& core) { self.deactivate_all(core); });
           })
      .def_prop_ro("activity", [](const SparseNode& self) {
        return self.activity() != nullptr ? self.activity()->memory : nullptr;
      });
}

void bind_field(nb::module_& module) {
  nb::class_<SparseField>(module, "SparseField")
      .def_ro("memory", &SparseField::memory)
      .def_prop_ro("is_paged", [](const SparseField& self) { return self.node.pages() != nullptr; })
      .def("check", [](const SparseField& self, const Indices& indices) { self.coordinates(indices); })
      .def("locate",
           [](const SparseField& self, SharedRuntime& shared, const Indices& indices, Plane plane, bool writes) {
             int64_t cell = 0;
             const auto find = [&](Session& core) {
               const bool is_differentiated = plane == Plane::Primal && self.memory->has_gradient() && core.tracks();
               cell = self.locate(core, self.coordinates(indices), writes || is_differentiated);
             };
             writes ? shared.use(find) : shared.look(find);
             return cell;
           })
      .def("activate",
           [](const SparseField& self, SharedRuntime& shared, const Indices& indices) {
             shared.use([&](Session& core) { self.node.activate(core, self.coordinates(indices)); });
           })
      .def(
          "copy_out",
          [](const SparseField& self, SharedRuntime& shared, Plane plane, int component,
             const nb::ndarray<nb::c_contig, nb::device::cpu>& target) {
            const int64_t elements = self.layout.cells() * (component < 0 ? self.layout.components() : 1);
            if (std::cmp_not_equal(target.nbytes(), elements * size_of(self.memory->type_on(plane))))
              fail<InternalError>("an array of {} bytes does not fit {}", target.nbytes(), self.memory->name());
            shared.look([&](Session& core) {
              self.copy_out(core.shown(*self.memory, plane), static_cast<std::byte*>(target.data()), component);
            });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert());
}

template <auto kMethod>
auto at_cell(SparseKernel& self, SparseNode& node, const Values& coordinates) {
  return (self.builder().*kMethod)(self.use(node), coordinates);
}

void bind_kernel(nb::module_& module) {
  using compiler::SparseBuilder;
  nb::class_<SparseKernel>(module, "SparseKernel")
      .def(nb::init<compiler::Builder&, SparseKernel::OnField>(), nb::keep_alive<1, 2>())
      .def("declare", [](SparseKernel& self, const SparseField& field) { return self.declare(field); })
      .def("is_active", &at_cell<&SparseBuilder::is_active>)
      .def("activate", &at_cell<&SparseBuilder::activate>)
      .def("deactivate", &at_cell<&SparseBuilder::deactivate>)
      .def("length", &at_cell<&SparseBuilder::length>)
      .def("never_activate",
           [](SparseKernel& self, SparseNode& node) { self.builder().never_activate(self.use(node)); })
      .def("append",
           [](SparseKernel& self, SparseNode& node, const Values& list, const std::vector<compiler::Place>& places,
              const Values& values) { return self.builder().append(self.use(node), list, places, values); })
      .def("begin_for", [](SparseKernel& self, SparseNode& node,
                           bool serial) { return self.builder().begin_for(self.use(node), serial); })
      .def("end_for", [](SparseKernel& self) { self.builder().end_for(); });
}

}  // namespace

void bind_sparse(nb::module_& module) {
  bind_node(module);
  bind_field(module);
  bind_kernel(module);
}

}  // namespace pullback::python
