#include "runtime/solvers/general_solve.h"

#include <cmath>

namespace pullback::runtime {
namespace {

bool seems_symmetric(Krylov& krylov, const GeneralSystem& system) {
  const SharedField probe = krylov.noise();
  const SharedField one = krylov.zeros();
  const SharedField two = krylov.zeros();
  system.matrix(probe, one);
  system.transpose(probe, two);
  return krylov.distance(one, two) <= std::sqrt(krylov.epsilon()) * krylov.norm(one);
}

bool try_each_method(Krylov& krylov, const GeneralSystem& system, const SharedField& b, const SharedField& x) {
  const double tolerance = krylov.norm(b) * system.tolerance;
  const auto solve = [&](Method method, const Krylov::Map& matrix, const SharedField& weights = nullptr,
                         const Krylov::Map& judge = {}) {
    krylov.clear(x);
    return krylov.solve({method, matrix, tolerance, system.max_iterations, weights, judge}, b, x).converged;
  };
  // Symmetry only chooses the method. The residual is always that of the matrix which is wanted.
  if (system.if_symmetric && seems_symmetric(krylov, system) &&
      solve(Method::ConjugateGradients, system.if_symmetric, system.weights, system.matrix)) {
    return true;
  }
  if (solve(Method::BiCgStab, system.matrix)) return true;
  // The normal equations are slow, but no regular matrix makes them break down.
  const SharedField between = krylov.zeros();
  const auto normal = [&](const SharedField& in, const SharedField& out) {
    system.transpose(in, between);
    system.matrix(between, out);
  };
  if (!solve(Method::ConjugateGradients, normal)) return false;
  system.transpose(x, between);
  copy_memory(*x, *between);
  return true;
}

// For `diag(weights) matrix`.
GeneralSystem with_weighted_rows(Krylov& krylov, const GeneralSystem& system, const SharedField& weights) {
  const auto matrix = [&krylov, map = system.matrix, weights](const SharedField& in, const SharedField& out) {
    map(in, out);
    krylov.multiply(out, weights, out);
  };
  const auto transpose = [&krylov, map = system.transpose, weights, weighted = krylov.zeros()](const SharedField& in,
                                                                                               const SharedField& out) {
    krylov.multiply(weighted, weights, in);
    map(weighted, out);
  };
  return {
      .matrix = matrix, .transpose = transpose, .tolerance = system.tolerance, .max_iterations = system.max_iterations};
}

GeneralSystem transposed(GeneralSystem system) {
  std::swap(system.matrix, system.transpose);
  return system;
}

}  // namespace

bool solve_general(Krylov& krylov, const GeneralSystem& system, const SharedField& b, const SharedField& x) {
  const auto is_balanced = [&] { return krylov.is_balanced(system.matrix, b, x, system.tolerance); };
  if (try_each_method(krylov, system, b, x) && is_balanced()) return true;

  // A penalty or a fixed unknown gives its row a scale of its own, and so a column of the transpose.
  const SharedField rows = krylov.row_weights(system.matrix, Krylov::EmptyRows::Dominate);
  const SharedField weighted = krylov.zeros();
  krylov.multiply(weighted, rows, b);
  if (try_each_method(krylov, with_weighted_rows(krylov, system, rows), weighted, x)) return true;

  const SharedField columns = krylov.row_weights(system.transpose, Krylov::EmptyRows::Vanish);
  if (!try_each_method(krylov, transposed(with_weighted_rows(krylov, transposed(system), columns)), b, x)) return false;
  krylov.multiply(x, columns, x);
  return is_balanced();
}

}  // namespace pullback::runtime
