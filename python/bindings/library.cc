#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compiler/library/decompositions.h"

namespace pullback::python {

void bind_library(nb::module_& module) {
  using compiler::library::Decompose;
  nb::enum_<Decompose>(module, "Decompose")
      .value("svd", Decompose::Svd)
      .value("polar_decompose", Decompose::Polar)
      .value("sym_eig", Decompose::SymEig)
      .value("eig", Decompose::Eig);
  module.def("decompose", &compiler::library::decompose, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  module.def("solve_small", &compiler::library::solve, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace pullback::python
