#pragma once

#include <functional>

#include "runtime/solvers/formulas.h"

namespace pullback::runtime {

enum class Method : uint8_t { ConjugateGradients, BiCgStab };

struct Outcome {
  bool converged = false;
  int64_t iterations = 0;
  double residual = 0;  ///< Its norm.
};

/// Iterative solvers, on *vectors*: fields of one axis that span the memory of some other field, gaps included.
class Krylov {
 public:
  /// Overwrites `result`.
  using Map = std::function<void(const SharedField& operand, const SharedField& result)>;

  struct Problem {
    Method method;
    Map matrix;
    double tolerance;  ///< For the norm of the residual.
    int64_t max_iterations;
    SharedField weights;  ///< A diagonal preconditioner for conjugate gradients, or null.
    Map judge;            ///< The matrix whose system is to be solved, if `matrix` only approximates it.
  };

  /// Its vectors are as long as the memory of `model`.
  Krylov(Formulas& formulas, Backstage& backstage, const Field& model);

  SharedField zeros() const;
  SharedField vector_of(Field& field) const { return alias_of(field, layout_); }
  /// The same numbers for each seed, from -1 to 1.
  SharedField noise(int seed = 0);
  void clear(const SharedField& vector) const { backstage_.space().fill(vector->whole()); }
  double norm(const SharedField& vector);
  double distance(const SharedField& a, const SharedField& b);
  double epsilon() const;
  /// Entry by entry.
  void multiply(const SharedField& out, const SharedField& a, const SharedField& b);

  enum class EmptyRows : uint8_t { Vanish, Dominate };
  /// An estimate of one over the size of each row.
  SharedField row_weights(const Map& matrix, EmptyRows empty);
  /// Whether the relative residual stays about as small, or within `tolerance`, once all rows have one size. If not,
  /// a few large rows have hidden that the others are not solved.
  bool is_balanced(const Map& matrix, const SharedField& b, const SharedField& x, double tolerance);

  /// Improves `x` until the true residual is within the tolerance, or as small as rounding lets it be.
  Outcome solve(const Problem& problem, const SharedField& b, const SharedField& x);
  /// How far `image`, which is what `map` gives for `x`, moves when `x` does by a few units in the last place.
  double rounding(const Map& map, const SharedField& x, const SharedField& image);

 private:
  struct Sums {
    double first;
    double second;
  };

  /// `views` gets a last one for the sums.
  Sums sum(Formulas::Call call, Formulas::Body body, Type type);
  double dot(const SharedField& a, const SharedField& b);
  /// `out = p * a + q * b`.
  void combine(const SharedField& out, double p, const SharedField& a, double q, const SharedField& b);
  // From `x` = 0 and `r` of norm 1. They give whether the norm of `r`, as they update it, has reached `goal`.
  bool conjugate_gradients(const Problem& problem, const SharedField& x, const SharedField& r, double goal,
                           int64_t& iterations);
  bool bicgstab(const Problem& problem, const SharedField& x, const SharedField& r, double goal, int64_t& iterations);

  Formulas& formulas_;
  Backstage& backstage_;
  Type type_;
  compiler::Layout layout_;
  SharedField sums_;
  SharedField wide_sums_;
};

}  // namespace pullback::runtime
