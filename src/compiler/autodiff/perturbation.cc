#include "compiler/autodiff/perturbation.h"

#include <limits>

namespace pullback::compiler {
namespace {

using namespace library;
using Kind = Decomposition::Kind;

static_assert(kHighestOrder == 3, "the series below end there");

Number times(Number small, Number other) { return apply(Op::Scale, small, other); }

Matrix times(const Matrix& small, const Matrix& other) { return multiply(small, other, Op::Scale); }

// `fixed * varied`. The rule of `Scale` is shorter for its first operand.
Matrix in_basis(const Matrix& fixed, const Matrix& varied) {
  return times(varied.transposed(), fixed.transposed()).transposed();
}

Matrix sum(const Matrix& a, const Matrix& b) {
  return Matrix::of(a.n, [&](int i, int j) { return a(i, j) + b(i, j); });
}

Number reciprocal_or_zero(Number gap) {
  const double least = gap.type() == Type::F32 ? std::numeric_limits<float>::min() : std::numeric_limits<double>::min();
  return select(abs(gap) < least, 0, 1 / gap);
}

// Jacobi's method on a matrix that is diagonal but for `change`. Each rotation clears a pair of entries, and leaves
// products in the others.
class Diagonaliser {
 public:
  Diagonaliser(const Numbers& values, Matrix change, bool is_symmetric)
      : left(Matrix::identity(change.n, values.front())),
        right(left),
        values_(values),
        change_(std::move(change)),
        is_symmetric_(is_symmetric) {}

  // `order` is that of the entries.
  void clear(int i, int j, int order) {
    Matrix& e = change_;
    const Turn together = turn(e(i, j) + e(j, i), values_[i] - values_[j], e(i, i) - e(j, j), order);
    const Number zero = values_[i].like(0);
    const Turn apart =
        is_symmetric_ ? Turn{zero, zero} : turn(e(j, i) - e(i, j), values_[i] + values_[j], e(i, i) + e(j, j), order);
    const Number first = e(i, i) + (apart.shift + together.shift);
    const Number second = e(j, j) + (apart.shift - together.shift);
    const Rotation of_left = rotation(i, j, together.angle + apart.angle, order);
    const Rotation of_right = rotation(i, j, together.angle - apart.angle, order);
    rotate_rows(e, of_left, Op::Scale);
    rotate_columns(e, of_right, Op::Scale);
    e(i, i) = first;
    e(j, j) = second;
    e(i, j) = e(j, i) = zero;
    rotate_columns(left, of_left, Op::Scale);
    rotate_columns(right, of_right, Op::Scale);
  }

  Numbers values() const {
    Numbers moved;
    for (int k = 0; k < change_.n; ++k) moved.push_back(values_[k] + change_(k, k));
    return moved;
  }

  Matrix left;
  Matrix right;

 private:
  struct Turn {
    Number angle;  // Half of the arctangent of the coupling over the gap.
    Number shift;  // Of the values.
  };

  static Turn turn(Number coupling, Number gap, Number change_of_gap, int order) {
    const Number reciprocal = reciprocal_or_zero(gap);
    const Number widening = times(change_of_gap, reciprocal);
    Number tangent = times(coupling, reciprocal);
    if (order < kHighestOrder) tangent = times(tangent, 1 - (order == 1 ? times(widening, 1 - widening) : widening));
    const Number angle = order == 1 ? times(tangent, 0.5 - times(tangent, tangent) * (1.0 / 6)) : tangent * 0.5;
    return {angle, order == 1 ? times(tangent, coupling) * 0.25 : gap.like(0)};
  }

  static Rotation rotation(int i, int j, Number angle, int order) {
    if (order > 1) return {i, j, angle.like(1), angle};
    const Number square = times(angle, angle);
    return {i, j, 1 - square * 0.5, times(angle, 1 - square * (1.0 / 6))};
  }

  const Numbers& values_;
  Matrix change_;
  bool is_symmetric_;
};

// The `w` of `diag(values) + change = w s`, one order after another. That `w` is orthogonal gives each term's symmetric
// part, and that `s` is symmetric gives the rest.
Matrix polar_rotation(const Numbers& values, const Matrix& change) {
  const int n = change.n;
  std::vector<Matrix> terms = {Matrix::identity(n, values.front())};
  Matrix rotation = terms.front();
  for (int order = 1; order <= kHighestOrder; ++order) {
    Matrix overlap = Matrix::diagonal(Numbers(n, values.front().like(0)));
    // Of each pair of lower terms, one is the other's transpose.
    if (order > 1) overlap = symmetric_part(times(terms[1].transposed(), terms[order - 1]));
    Matrix term = overlap.map([&](Number entry) { return entry * (order == 2 ? -0.5 : -1.0); });
    const Matrix moved = times(terms.back().transposed(), change);
    for (const auto& [i, j] : pairs(n)) {
      const Number excess = times(term(i, j), values[j] - values[i]) + (moved(i, j) - moved(j, i));
      const Number skew = times(excess, reciprocal_or_zero(values[i] + values[j]));
      term(j, i) = term(i, j) - skew;
      term(i, j) = term(i, j) + skew;
    }
    rotation = sum(rotation, term);
    terms.push_back(term);
  }
  return rotation;
}

}  // namespace

Matrix change_in_bases(const Factors& factors, const Matrix& matrix) {
  return times(in_basis(factors.u.transposed(), matrix.map(variation)), factors.v);
}

Number gap_between(Kind kind, const Numbers& values, int i, int j) {
  if (kind == Kind::Polar) return abs(values[i] + values[j]);
  return abs(kind == Kind::Eigen ? values[i] - values[j] : abs(values[i]) - abs(values[j]));
}

Numbers perturbed_results(Kind kind, const Factors& factors, const Matrix& change) {
  const auto& [u, values, v] = factors;
  if (kind == Kind::Polar) {
    const Matrix w = polar_rotation(values, change);
    const Matrix stretch = times(w.transposed(), sum(change, Matrix::diagonal(values)));
    Numbers results = times(in_basis(u, w), v.transposed()).entries;
    for (const Number entry : symmetric_part(times(in_basis(v, stretch), v.transposed())).entries)
      results.push_back(entry);
    return results;
  }
  Diagonaliser jacobi(values, change, kind == Kind::Eigen);
  for (const auto& [i, j] : pairs(change.n)) jacobi.clear(i, j, 1);
  if (change.n == 3) {
    jacobi.clear(0, 1, 2);
    jacobi.clear(0, 2, 3);
  }
  return results_of(kind, {in_basis(u, jacobi.left), jacobi.values(), in_basis(v, jacobi.right)});
}

}  // namespace pullback::compiler
