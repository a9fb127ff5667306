// Solves with a sparse matrix. Their vectors are fields of one axis, and `x` needs a gradient if the matrix or `b` is
// varied. Failures are reported as by `report_failure`.
#pragma once

#include <optional>

#include "runtime/solvers/factorization.h"
#include "runtime/solvers/krylov.h"
#include "runtime/solvers/sparse_matrix.h"

namespace pullback::runtime {

class DirectSolver {
 public:
  DirectSolver(Solvers& solvers, Factoring kind) : solvers_(solvers), factors_(std::make_shared<Factorization>(kind)) {}

  void analyse(const Site& site, const SparseMatrix& matrix);
  void factorize(const Site& site, const SparseMatrix& matrix);
  /// Whether the last factorization, if any, can be trusted.
  bool is_sound() const { return verdict_ == Factorization::Verdict::Regular; }
  /// The one that it has factorized.
  const std::optional<SparseMatrix>& matrix() const { return matrix_; }
  void solve(const Site& site, const View& b, const View& x);

 private:
  Solvers& solvers_;
  std::shared_ptr<Factorization> factors_;
  std::optional<SparseMatrix> matrix_;
  Factorization::Verdict verdict_ = Factorization::Verdict::Regular;
};

/// Conjugate gradients with the diagonal as the preconditioner, from `guess`. The `tolerance` is relative to `b`.
Outcome solve_by_conjugate_gradients(Solvers& solvers, const Site& site, const SparseMatrix& matrix, const View& b,
                                     const View& guess, const View& x, double tolerance, int64_t max_iterations);

}  // namespace pullback::runtime
