#include "compiler/library/factors.h"

#include <initializer_list>
#include <limits>

namespace pullback::compiler::library {
namespace {

// Convergence is quadratic, and takes a few sweeps. The limit is for matrices that hold a NaN.
constexpr int kMostSweeps = 12;

using Matrices = std::initializer_list<Matrix*>;

// The smallest rotation that makes a symmetric 2 x 2 block diagonal.
Rotation jacobi_rotation(int i, int j, Number first, Number second, Number coupling) {
  const Number difference = first - second;
  const Number twice = coupling + coupling;
  const Number reach = abs(difference) + sqrt(difference * difference + twice * twice);
  const Number tangent = select(equal(reach, 0), 0, select(0 < difference, twice, -twice) / reach);
  const Number cosine = 1 / sqrt(1 + tangent * tangent);
  return {i, j, cosine, cosine * tangent};
}

// Repeats `sweep`, which changes `state`, until `is_done` holds for each pair. One rotation is enough for 2 x 2.
template <class Sweep, class IsDone>
void converge(Matrices state, const Sweep& sweep, const IsDone& is_done) {
  const int n = (*state.begin())->n;
  const auto sweep_all = [&] {
    for (const auto& [i, j] : pairs(n)) sweep(i, j);
  };
  if (n == 2) return sweep_all();
  std::vector<std::pair<Number*, Local>> carried;
  for (Matrix* matrix : state) {
    for (Number& entry : matrix->entries) carried.emplace_back(&entry, entry);
  }
  const auto load = [&] {
    for (const auto& [entry, local] : carried) *entry = local.get();
  };
  const Number model = *carried.front().first;
  repeat_while(model.with(model.emitter->number(Type::I32, kMostSweeps)), [&](Number) {
    load();
    sweep_all();
    for (const auto& [entry, local] : carried) local.set(*entry);
    return !(is_done(0, 1) & is_done(0, 2) & is_done(1, 2));
  });
  load();
}

// Largest first. Each exchange of columns is a quarter turn, in the direction that Taichi takes.
void sort(Numbers& keys, Matrices matrices) {
  const auto n = static_cast<int>(keys.size());
  for (const auto& [i, j] : pairs(n)) {
    const Number exchange = keys[i] < keys[j];
    const auto exchange_signed = [&](Number& first, Number& second, double first_sign, double second_sign) {
      const Number moved = select(exchange, second * first_sign, first);
      second = select(exchange, first * second_sign, second);
      first = moved;
    };
    exchange_signed(keys[i], keys[j], 1, 1);
    const double side = i == 0 && j == n - 1 ? -1 : 1;
    for (Matrix* matrix : matrices) {
      for (int k = 0; k < n; ++k) exchange_signed((*matrix)(k, i), (*matrix)(k, j), side, -side);
    }
  }
}

Number plane_determinant(const Matrix& m) { return m(0, 0) * m(1, 1) - m(0, 1) * m(1, 0); }

Numbers scaled(Numbers values, Number factor) {
  for (Number& value : values) value = value * factor;
  return values;
}

}  // namespace

double epsilon_of(Type type) {
  return type == Type::F32 ? std::numeric_limits<float>::epsilon() : std::numeric_limits<double>::epsilon();
}

Factors singular_factors(const Matrix& matrix) {
  const int n = matrix.n;
  const Matrix start = normalised(matrix);
  const double tiny = epsilon_of(start(0, 0).type()) * epsilon_of(start(0, 0).type());
  Matrix b = start;
  Matrix v = Matrix::identity(n, b(0, 0));
  Matrix u = v;
  const auto sweep = [&](int i, int j) {
    const Rotation rotation = jacobi_rotation(i, j, column_dot(b, i, i), column_dot(b, j, j), column_dot(b, i, j));
    rotate_columns(b, rotation);
    rotate_columns(v, rotation);
  };
  converge({&b, &v}, sweep, [&](int i, int j) {
    const Number overlap = column_dot(b, i, j);
    return overlap * overlap <= max(16 * tiny * column_dot(b, i, i), 16 * tiny * column_dot(b, j, j));
  });
  Numbers values;
  for (int k = 0; k < n; ++k) values.push_back(column_dot(b, k, k));
  sort(values, {&b, &v});

  // The columns are now orthogonal. Givens's rotations give their directions even if some are zero.
  for (const auto& [i, j] : pairs(n)) {
    const Number length = sqrt(b(i, i) * b(i, i) + b(j, i) * b(j, i));
    const Number is_empty = length < tiny;
    const Rotation rotation{i, j, select(is_empty, 1, b(i, i) / length), select(is_empty, 0, b(j, i) / length)};
    rotate_rows(b, rotation);
    rotate_columns(u, rotation);
  }
  for (int k = 0; k < n; ++k) values[k] = k == 0 ? abs(b(k, k)) : min(values[k - 1], abs(b(k, k)));
  if (n == 2) {
    const Number reflects = plane_determinant(start) < 0;
    for (int k = 0; k < n; ++k) u(k, 1) = select(reflects, -u(k, 1), u(k, 1));
  } else {
    values[2] = select(b(2, 2) < 0, -values[2], values[2]);
  }
  return {u, scaled(values, size_of(matrix)), v};
}

Factors eigen_factors(const Matrix& matrix) {
  Matrix m = normalised(matrix);
  Matrix v = Matrix::identity(m.n, m(0, 0));
  const auto sweep = [&](int i, int j) {
    const Rotation rotation = jacobi_rotation(i, j, m(i, i), m(j, j), m(i, j));
    rotate_columns(v, rotation);
    rotate_columns(m, rotation);
    rotate_rows(m, rotation);
    m(i, j) = m(j, i) = m(i, j).like(0);
  };
  converge({&m, &v}, sweep, [&](int i, int j) { return abs(m(i, j)) <= epsilon_of(m(i, j).type()); });
  Numbers values;
  for (int k = 0; k < m.n; ++k) values.push_back(m(k, k));
  sort(values, {&v});
  return {v, scaled(values, size_of(matrix)), v};
}

Matrix plane_rotation(const Matrix& matrix) {
  const Matrix m = normalised(matrix);
  const Number side = select(plane_determinant(m) < 0, -1, m(0, 0).like(1));
  Number x = m(0, 0) + side * m(1, 1);
  Number y = m(1, 0) - side * m(0, 1);
  const Number is_zero = equal(x, 0) & equal(y, 0);
  x = select(is_zero, 1, x);
  y = select(is_zero, 0, y);
  const Number shrink = 1 / sqrt(x * x + y * y);
  const Number cosine = x * shrink;
  const Number sine = y * shrink;
  return {2, {cosine, -side * sine, sine, side * cosine}};
}

}  // namespace pullback::compiler::library
