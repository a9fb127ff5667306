#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime/solvers/iterative.h"
#include "runtime/solvers/sparse_solves.h"
#include "shared_runtime.h"

namespace pullback::python {
namespace {

using namespace runtime;

// Python keeps it alive for as long as any of its matrices, solvers and tapes can be used.
struct SharedSolvers {
  explicit SharedSolvers(std::shared_ptr<SharedRuntime> shared) : runtime(std::move(shared)) {
    runtime->use([&](Session& core) { solvers.emplace(core); });
  }

  // Gives what `action(site)` gives.
  template <class Action>
  auto ask(std::string name, const Action& action) {
    const Site site{std::move(name), position_of_caller()};
    runtime->used = true;
    if constexpr (std::is_void_v<decltype(action(site))>) {
      runtime->use([&](Session&) { action(site); });
    } else {
      std::optional<decltype(action(site))> answer;
      runtime->use([&](Session&) { answer.emplace(action(site)); });
      return std::move(answer).value();
    }
  }

  std::pair<double, NumberPointer> take(nb::handle number) const {
    Handed handed = runtime->take(number, /*is_float=*/true, 0, "a sparse matrix");
    return {to_scalar(Type::F64, handed.plain).as_double(Type::F64), std::move(handed.number)};
  }

  std::shared_ptr<SharedRuntime> runtime;
  std::optional<Solvers> solvers;
};

void bind_iterative(nb::module_& module, nb::class_<SharedSolvers>& solvers) {
  nb::class_<Workspace>(module, "Workspace")
      .def_prop_ro("operand", [](const Workspace& self) { return self.operand; })
      .def_prop_ro("result", [](const Workspace& self) { return self.result; });
  nb::class_<Outcome>(module, "Outcome")
      .def_ro("converged", &Outcome::converged)
      .def_ro("iterations", &Outcome::iterations)
      .def_ro("residual", &Outcome::residual);
  nb::enum_<Method>(module, "Method").value("cg", Method::ConjugateGradients).value("bicgstab", Method::BiCgStab);
  solvers
      .def("make_workspace",
           [](SharedSolvers& self, const View& model) {
             const compiler::Layout& layout = model.field->layout();
             const compiler::Layout own(layout.axes(), model.component < 0 ? layout.components() : 1);
             return self.ask({}, [&](const Site&) { return Workspace(*self.solvers, model.field->type(), own); });
           })
      .def("solve_linear",
           [](SharedSolvers& self, std::string name, const Workspace& workspace, nb::object function, const View& b,
              const View& x, Method method, double tolerance, int64_t max_iterations) {
             const std::function<void()> matrix = self.runtime->callback(std::move(function));
             return self.ask(std::move(name), [&](const Site& site) {
               return solve_linear(*self.solvers, site, workspace, matrix, b, x, x,
                                   {.method = method, .tolerance = tolerance, .max_iterations = max_iterations});
             });
           })
      .def(
          "solve_root",
          [](SharedSolvers& self, const Workspace& workspace, nb::object function, const View& x, nb::object search,
             double tolerance, int64_t max_iterations) {
            const std::function<void()> residual = self.runtime->callback(std::move(function));
            const std::function<void()> solver = self.runtime->callback(std::move(search));
            return self.ask("custom_root", [&](const Site& site) {
              return solve_root(*self.solvers, site, workspace, residual, x, solver,
                                {.tolerance = tolerance, .max_iterations = max_iterations});
            });
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

void bind_matrices(nb::module_& module, nb::class_<SharedSolvers>& solvers) {
  nb::class_<SparseMatrix>(module, "SparseMatrix")
      .def_prop_ro("shape",
                   [](const SparseMatrix& self) { return std::pair(self.sparsity().height, self.sparsity().width); })
      .def_prop_ro("entries", [](const SparseMatrix& self) { return self.sparsity().entries(); })
      .def_prop_ro("rows", [](const SparseMatrix& self) { return self.sparsity().rows(); })
      .def_prop_ro("columns", [](const SparseMatrix& self) { return self.sparsity().columns; })
      .def_prop_ro("values", [](const SparseMatrix& self) { return self.values(); })
      .def("find", [](const SparseMatrix& self, int64_t i, int64_t j) { return self.sparsity().find(i, j); });
  using Matrix = const SparseMatrix&;
  solvers
      .def("zeros",
           [](SharedSolvers& self, Type type, int64_t height, int64_t width) {
             return self.ask({}, [&](const Site&) { return SparseMatrix(*self.solvers, type, height, width); });
           })
      .def("assemble",
           [](SharedSolvers& self, int64_t height, int64_t width, const SharedField& indices, const SharedField& values,
              int64_t count) {
             return self.ask("build", [&](const Site& site) {
               return SparseMatrix(*self.solvers, site, height, width, indices, values, count);
             });
           })
      .def("add",
           [](SharedSolvers& self, Matrix a, Matrix b, double sign) {
             return self.ask(sign < 0 ? "A - B" : "A + B", [&](const Site& site) { return a.plus(site, b, sign); });
           })
      .def("scale",
           [](SharedSolvers& self, Matrix a, nb::handle number) {
             const auto factor = self.take(number);
             return self.ask("c * A", [&](const Site& site) { return a.scaled(site, factor.first, factor.second); });
           })
      .def("transpose",
           [](SharedSolvers& self, Matrix a) {
             return self.ask("transpose", [&](const Site& site) { return a.transposed(site); });
           })
      .def("multiply_entries",
           [](SharedSolvers& self, Matrix a, Matrix b) {
             return self.ask("A * B", [&](const Site& site) { return a.times_entries(site, b); });
           })
      .def("multiply", [](SharedSolvers& self, Matrix a,
                          Matrix b) { return self.ask("A @ B", [&](const Site& site) { return a.times(site, b); }); })
      .def("apply", [](SharedSolvers& self, Matrix a, const View& x,
                       const View& y) { self.ask("A @ x", [&](const Site& site) { a.multiply(site, x, y); }); })
      .def("set", [](SharedSolvers& self, SparseMatrix& a, int64_t row, int64_t column, nb::handle number) {
        const auto entry = self.take(number);
        self.ask("A[i, j] = c", [&](const Site& site) { a.set(site, row, column, entry.first, entry.second); });
      });
}

void bind_sparse_solves(nb::module_& module, nb::class_<SharedSolvers>& solvers) {
  nb::enum_<Factoring>(module, "Factoring")
      .value("LLT", Factoring::Llt)
      .value("LDLT", Factoring::Ldlt)
      .value("LU", Factoring::Lu);
  nb::class_<DirectSolver>(module, "DirectSolver")
      .def_prop_ro("is_sound", &DirectSolver::is_sound)
      .def_prop_ro("matrix", [](const DirectSolver& self) { return self.matrix(); });
  solvers.def("make_solver", [](SharedSolvers& self, Factoring kind) { return DirectSolver(*self.solvers, kind); })
      .def("analyse",
           [](SharedSolvers& self, DirectSolver& solver, const SparseMatrix& matrix) {
             self.ask("SparseSolver", [&](const Site& site) { solver.analyse(site, matrix); });
           })
      .def("factorize",
           [](SharedSolvers& self, DirectSolver& solver, const SparseMatrix& matrix) {
             self.ask("SparseSolver", [&](const Site& site) { solver.factorize(site, matrix); });
           })
      .def("solve_directly",
           [](SharedSolvers& self, DirectSolver& solver, const View& b, const View& x) {
             self.ask("SparseSolver", [&](const Site& site) { solver.solve(site, b, x); });
           })
      .def("solve_by_cg", [](SharedSolvers& self, const SparseMatrix& matrix, const View& b, const View& guess,
                             const View& x, double tolerance, int64_t max_iterations) {
        return self.ask("SparseCG", [&](const Site& site) {
          return solve_by_conjugate_gradients(*self.solvers, site, matrix, b, guess, x, tolerance, max_iterations);
        });
      });
}

}  // namespace

void bind_solvers(nb::module_& module) {
  nb::class_<View>(module, "View").def(nb::init<SharedField, Plane, int>());
  nb::class_<SharedSolvers> solvers(module, "Solvers");
  solvers.def(nb::init<std::shared_ptr<SharedRuntime>>())
      .def("is_varied", [](const SharedSolvers& self, const View& view) { return self.solvers->is_varied(view); });
  bind_iterative(module, solvers);
  bind_matrices(module, solvers);
  bind_sparse_solves(module, solvers);
}

}  // namespace pullback::python
