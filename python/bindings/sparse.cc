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

template <class T>
nb::object to_numpy(const std::vector<T>& numbers, std::initializer_list<size_t> shape) {
  static constexpr T kNone{};
  return nb::ndarray<nb::numpy, const T>(numbers.empty() ? &kNone : numbers.data(), shape).cast(nb::rv_policy::copy);
}

void bind_node(nb::module_& module) {
  nb::enum_<Node::Kind>(module, "NodeKind")
      .value("dense", Node::Kind::Dense)
      .value("bitmasked", Node::Kind::Bitmasked)
      .value("pointer", Node::Kind::Pointer)
      .value("dynamic", Node::Kind::Dynamic);
  nb::class_<SparseNode>(module, "SparseNode")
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
      .def_prop_ro("activity", &SparseNode::activity);
}

void bind_field(nb::module_& module) {
  nb::class_<SparseField>(module, "SparseField")
      .def_ro("memory", &SparseField::memory)
      .def_prop_ro("is_paged", [](const SparseField& self) { return self.memory->pages != nullptr; })
      .def_prop_ro("rank", [](const SparseField& self) { return self.layout.rank(); })
      .def_prop_ro("rows", &SparseField::rows)
      .def_prop_ro("components", [](const SparseField& self) { return self.layout.components(); })
      .def("type_on", [](const SparseField& self, Plane plane) { return self.memory->type_on(plane); })
      .def("list_cells",
           [](const SparseField& self, SharedRuntime& shared, bool only_active) {
             Indices rows;
             std::vector<int32_t> cells;
             shared.look([&](Session&) {
               self.for_each_cell(only_active, [&](int64_t row, SparseField::Cell cell) {
                 rows.push_back(row);
                 cells.insert(cells.end(), cell.begin(), cell.end());
               });
             });
             return nb::make_tuple(to_numpy(rows, {rows.size()}),
                                   to_numpy(cells, {rows.size(), self.layout.axes().size()}));
           })
      .def("reserve",
           [](const SparseField& self, SharedRuntime& shared,
              const nb::ndarray<const int32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>& given) {
             const size_t rank = self.layout.axes().size();
             if (given.shape(1) != rank)
               fail("{} has {} axes but a cell has {}", self.memory->name(), rank, given.shape(1));
             const SparseField::Cell cells(given.data(), given.size());
             Indices rows(given.shape(0));
             shared.use([&](Session& core) {
               self.reserve(core, cells, rows.size());
               for (size_t i = 0; i < rows.size(); ++i) rows[i] = self.row_of(cells.subspan(i * rank, rank));
             });
             return to_numpy(rows, {rows.size()});
           })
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
             shared.use([&](Session& core) { self.keeper->activate(core, self.coordinates(indices)); });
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
