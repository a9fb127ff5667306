// Solves whose equation is a function that launches kernels. It computes the workspace's `result` from its `operand`.
#pragma once

#include <functional>

#include "runtime/solvers/implicit.h"
#include "runtime/solvers/krylov.h"

namespace pullback::runtime {

struct IterativeOptions {
  Method method = Method::ConjugateGradients;
  double tolerance = 0;      ///< For the norm of the residual.
  bool is_relative = false;  ///< To that of the right-hand side.
  int64_t max_iterations = 0;
  /// Writes a diagonal preconditioner to a vector of zeros. It may read only what the function does.
  std::function<void(Backstage&, const SharedField& weights)> precondition;
};

/// Solves f(x) = b for a linear `function`, starting from `guess`.
/// A failure is reported as by `report_failure`. If that throws, `x` is as it was.
Outcome solve_linear(Solvers& solvers, const Site& site, const Workspace& workspace,
                     const std::function<void()>& function, const View& b, const View& guess, const View& x,
                     const IterativeOptions& options);

/// Calls `solver`, if there is one, which must leave in `x` a solution of f(x) = 0, and gives `x` the derivatives of
/// that solution. No mode sees the solver's work, and all else that it writes loses its derivative.
Outcome solve_root(Solvers& solvers, const Site& site, const Workspace& workspace,
                   const std::function<void()>& function, const View& x, const std::function<void()>& solver,
                   const IterativeOptions& options);

}  // namespace pullback::runtime
