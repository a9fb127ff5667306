#include "compiler/library/algebra.h"

#include <limits>

namespace pullback::compiler::library {
namespace {

void rotate(Number& first, Number& second, const Rotation& rotation, Op product) {
  const auto times = [&](Number a, Number b) { return apply(product, a, b); };
  const Number turned = times(rotation.cosine, first) + times(rotation.sine, second);
  second = times(rotation.cosine, second) - times(rotation.sine, first);
  first = turned;
}

template <class Float>
Number power_of_two_near(Number magnitude, Type word) {
  using Limits = std::numeric_limits<Float>;
  const auto reinterpret = [](Number number, Type type) {
    return number.with(number.emitter->emit(type, {.op = Op::Bitcast, .operands = {number.value}}));
  };
  const auto least = static_cast<double>(int64_t{1} << (Limits::digits - 1));
  const Number exponent = reinterpret(magnitude, word) & -least;
  return reinterpret(min(max(exponent, least), (2 * Limits::max_exponent - 3) * least), magnitude.type());
}

}  // namespace

Matrix Matrix::diagonal(const Numbers& values) {
  const Number zero = values.front().like(0);
  return of(static_cast<int>(values.size()), [&](int i, int j) { return i == j ? values[i] : zero; });
}

std::vector<std::pair<int, int>> pairs(int n) {
  std::vector<std::pair<int, int>> found;
  for (int i = 0; i < n; ++i) {
    for (int j = i + 1; j < n; ++j) found.emplace_back(i, j);
  }
  return found;
}

Matrix multiply(const Matrix& a, const Matrix& b, Op product) {
  return Matrix::of(a.n, [&](int i, int j) {
    Number sum = apply(product, a(i, 0), b(0, j));
    for (int k = 1; k < a.n; ++k) sum = sum + apply(product, a(i, k), b(k, j));
    return sum;
  });
}

void rotate_columns(Matrix& matrix, const Rotation& rotation, Op product) {
  for (int k = 0; k < matrix.n; ++k) rotate(matrix(k, rotation.i), matrix(k, rotation.j), rotation, product);
}

void rotate_rows(Matrix& matrix, const Rotation& rotation, Op product) {
  for (int k = 0; k < matrix.n; ++k) rotate(matrix(rotation.i, k), matrix(rotation.j, k), rotation, product);
}

Matrix symmetric_part(const Matrix& matrix) {
  Matrix part = matrix;
  for (const auto& [i, j] : pairs(matrix.n)) part(i, j) = part(j, i) = matrix(i, j) * 0.5 + matrix(j, i) * 0.5;
  return part;
}

Number column_dot(const Matrix& matrix, int i, int j) {
  Number sum = matrix(0, i) * matrix(0, j);
  for (int k = 1; k < matrix.n; ++k) sum = sum + matrix(k, i) * matrix(k, j);
  return sum;
}

Number largest_magnitude(const Numbers& numbers) {
  Number largest = abs(numbers.front());
  for (const Number number : std::span(numbers).subspan(1)) largest = max(largest, abs(number));
  return largest;
}

Number size_of(const Matrix& matrix) {
  const Number largest = largest_magnitude(matrix.map(detach).entries);
  return largest.type() == Type::F32 ? power_of_two_near<float>(largest, Type::I32)
                                     : power_of_two_near<double>(largest, Type::I64);
}

Matrix normalised(const Matrix& matrix) {
  const Number factor = 1 / size_of(matrix);
  return matrix.map([&](Number entry) { return entry * factor; });
}

}  // namespace pullback::compiler::library
