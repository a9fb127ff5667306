#include "compiler/library/decompositions.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "compiler/library/marks.h"
#include "core/fail.h"

namespace pullback::compiler::library {
namespace {

using Kind = Decomposition::Kind;
using Results = std::vector<Numbers>;

Numbers numbers_of(Builder& builder, const Entries& entries, Type type) {
  Numbers numbers;
  for (const Value entry : entries) numbers.push_back({&builder.emitter(), builder.cast(entry, type)});
  return numbers;
}

Matrix matrix_of(Builder& builder, const Entries& entries, std::optional<Type> type) {
  const auto n = static_cast<int>(std::lround(std::sqrt(entries.size())));
  if (n == 0 || int64_t{n} * n != std::ssize(entries)) fail<InternalError>("{} entries are no square", entries.size());
  if (!type) {
    type = builder.default_float();
    for (const Value entry : entries) type = promote(*type, entry.type);
  }
  if (!is_float(*type)) fail<InternalError>("a matrix cannot be decomposed in {}", name_of(*type));
  return {n, numbers_of(builder, entries, working_type(*type))};
}

Entries entries_of(const Numbers& numbers) {
  Entries entries;
  for (const Number number : numbers) entries.push_back(number.value);
  return entries;
}

Numbers part(const Numbers& numbers, int first, int count) {
  return {numbers.begin() + first, numbers.begin() + first + count};
}

Results svd(const Matrix& a) {
  const int n = a.n;
  const Factors factors = singular_factors(a.map(detach));
  const Numbers marked = Decomposition{Kind::Singular, a, factors}.mark(results_of(Kind::Singular, factors));
  return {part(marked, 0, n * n), Matrix::diagonal(part(marked, n * n, n)).entries, part(marked, n * n + n, n * n)};
}

Results polar(const Matrix& a) {
  const Matrix fixed = a.map(detach);
  const Factors factors = singular_factors(fixed);
  Numbers results;
  if (a.n == 2) {
    const Matrix rotation = plane_rotation(fixed);
    results = rotation.entries;
    std::ranges::copy(symmetric_part(multiply(rotation.transposed(), fixed)).entries, std::back_inserter(results));
  } else {
    results = results_of(Kind::Polar, factors);
  }
  const Numbers marked = Decomposition{Kind::Polar, a, factors}.mark(results);
  return {part(marked, 0, a.n * a.n), part(marked, a.n * a.n, a.n * a.n)};
}

Results sym_eig(const Matrix& a) {
  const int n = a.n;
  const Matrix fixed = symmetric_part(a.map(detach));
  Factors factors = eigen_factors(fixed);
  if (n == 2) {
    // Taichi's signs: along (eigenvalue - a(1, 1), a(1, 0)).
    Matrix& u = factors.u;
    for (int k = 0; k < n; ++k) {
      const Number is_opposed = u(0, k) * (factors.values[k] - fixed(1, 1)) + u(1, k) * fixed(1, 0) < 0;
      for (int i = 0; i < n; ++i) u(i, k) = select(is_opposed, -u(i, k), u(i, k));
    }
    factors.v = u;
  }
  const Numbers marked = Decomposition{Kind::Eigen, a, factors}.mark(results_of(Kind::Eigen, factors));
  Numbers vectors = part(marked, 0, n * n);
  Numbers values = part(marked, n * n, n);
  if (n == 3) {
    std::ranges::reverse(values);
    for (auto row = vectors.begin(); row != vectors.end(); row += n) std::reverse(row, row + n);
  }
  return {values, vectors};
}

Number has_entry(const Numbers& vector) { return !equal(largest_magnitude(vector), 0); }

Numbers first_not_zero(Numbers vector, const Numbers& otherwise) {
  const Number keep = has_entry(vector);
  for (size_t i = 0; i < vector.size(); ++i) vector[i] = select(keep, vector[i], otherwise[i]);
  return vector;
}

Numbers unit(Numbers vector) {
  const Number largest = largest_magnitude(vector);
  Instruction norm{.op = Op::NormRoot, .operands = {largest.like(0).value}};
  for (Number& entry : vector) {
    entry = entry / largest;
    norm.operands.push_back(entry.value);
  }
  const Number shrink = 1 / largest.with(largest.emitter->emit(largest.type(), std::move(norm)));
  for (Number& entry : vector) entry = entry * shrink;
  return vector;
}

// How often the roots of a normalised matrix can be differentiated, if they lie this far from their mean.
Number order_at(Number distance) {
  Number order = distance.like(std::numeric_limits<int16_t>::max());
  for (const int k : {2, 1})
    order = select(distance <= narrowest_gap(k, distance.type(), distance.type()), k - 1, order);
  return order;
}

Results eig(const Matrix& a) {
  const Matrix m = normalised(a);
  const Number zero = m(0, 0).like(0);
  const Number half = (m(0, 0) - m(1, 1)) / 2;
  const Number product = m(0, 1) * m(1, 0);
  const Number square = half * half + product;
  const Number root = sqrt(abs(square));
  const Number real = select(square < 0, 0, root);
  const Number imaginary = select(square < 0, root, 0);
  // Each eigenvalue less m(1, 1). Where that would cancel, it comes from their product instead.
  const Number large = select(half < 0, half - real, half + real);
  const Number small = select((square < 0) | equal(large, 0), half, -product / large);
  const Number offsets[] = {select(half < 0, small, large), select(half < 0, large, small)};

  Results results = {{}, Numbers(8)};
  for (int k = 0; k < 2; ++k) {
    const double side = k == 0 ? 1 : -1;
    for (const Number value : {(m(0, 0) + m(1, 1)) / 2 + real * side, imaginary * side})
      results[0].push_back(value * size_of(a));
    Numbers vector =
        first_not_zero({offsets[k], imaginary * side, m(1, 0), zero}, {m(0, 1), zero, -offsets[1 - k], zero});
    vector = unit(first_not_zero(vector, {zero.like(1 - k), zero, zero.like(k), zero}));
    for (int i = 0; i < 4; ++i) results[1][2 * i + k] = vector[i];
  }
  const Number split = variation(mixture({half, m(0, 1), m(1, 0)}));
  const Number order = order_at(detach(root));
  for (Numbers& result : results) {
    for (Number& entry : result) entry = graft(entry, rough(split, order));
  }
  return results;
}

}  // namespace

std::vector<Entries> decompose(Builder& builder, Decompose how, const Entries& matrix, std::optional<Type> type) {
  const Matrix a = matrix_of(builder, matrix, type);
  if (a.n != 2 && (a.n != 3 || how == Decompose::Eig))
    fail<InternalError>("there is no such decomposition of size {}", a.n);
  constexpr Results (*kMethods[])(const Matrix&) = {svd, polar, sym_eig, eig};
  std::vector<Entries> results;
  for (const Numbers& result : kMethods[static_cast<int>(how)](a)) results.push_back(entries_of(result));
  return results;
}

Entries solve(Builder& builder, const Entries& matrix, const Entries& right, std::optional<Type> type) {
  Matrix a = matrix_of(builder, matrix, type);
  if (std::ssize(right) != a.n) fail<InternalError>("{} equations have {} right sides", a.n, right.size());
  Numbers x = numbers_of(builder, right, a(0, 0).type());
  // Columns before `from` are done with.
  const auto across = [&](int i, int j, int from, const auto& change) {
    for (int k = from; k < a.n; ++k) change(a(i, k), a(j, k));
    change(x[i], x[j]);
  };
  for (int i = 0; i < a.n; ++i) {
    for (int j = i + 1; j < a.n; ++j) {
      const Number exchange = abs(a(i, i)) < abs(a(j, i));
      across(i, j, i, [&](Number& upper, Number& lower) {
        upper = select(exchange, std::exchange(lower, select(exchange, upper, lower)), upper);
      });
    }
    for (int j = i + 1; j < a.n; ++j) {
      const Number ratio = a(j, i) / a(i, i);
      across(i, j, i + 1, [&](const Number& upper, Number& lower) { lower = lower - ratio * upper; });
    }
  }
  for (int i = a.n - 1; i >= 0; --i) {
    Number known = x[i].like(0);
    for (int j = i + 1; j < a.n; ++j) known = known + a(i, j) * x[j];
    x[i] = (x[i] - known) / a(i, i);
  }
  return entries_of(x);
}

}  // namespace pullback::compiler::library
