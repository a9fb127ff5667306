#pragma once

#include "runtime/solvers/krylov.h"

namespace pullback::runtime {

/// A linear system that no user has chosen a method or a scale for, as that of a derivative.
struct GeneralSystem {
  Krylov::Map matrix;
  Krylov::Map transpose;
  /// One of the two, if they may be the same and conjugate gradients are worth a try, and a preconditioner for those.
  Krylov::Map if_symmetric;
  SharedField weights;
  double tolerance;  ///< Relative.
  int64_t max_iterations;
};

/// Overwrites `x`, and gives false if every method fails. `b` is finite and not zero.
bool solve_general(Krylov& krylov, const GeneralSystem& system, const SharedField& b, const SharedField& x);

}  // namespace pullback::runtime
