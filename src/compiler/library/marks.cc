#include "compiler/library/marks.h"

#include <cmath>
#include <numbers>

namespace pullback::compiler::library {
namespace {

// The `immediate` of a `Decomposed` is its kind times this, plus its size.
constexpr uint64_t kKindUnit = 4;

void append(Numbers& numbers, const Numbers& more) { numbers.insert(numbers.end(), more.begin(), more.end()); }

}  // namespace

Numbers Decomposition::mark(const Numbers& results) const {
  Numbers operands = matrix.entries;
  append(operands, results_of(Kind::Singular, factors));
  Instruction whole{.op = Op::Decomposed, .immediate = static_cast<uint64_t>(kind) * kKindUnit + matrix.n};
  for (const Number operand : operands) whole.operands.push_back(operand.value);
  Emitter& emitter = *results.front().emitter;
  const Value handle = emitter.emit(results.front().type(), std::move(whole));
  Numbers marked;
  for (const Number result : results) {
    const Instruction factor{.op = Op::Factor, .operands = {result.value, handle}, .immediate = marked.size()};
    marked.push_back(result.with(emitter.emit(result.type(), factor)));
  }
  return marked;
}

Decomposition Decomposition::of(Emitter& emitter, const Instruction& mark) {
  const int n = size_of_mark(mark);
  auto next = mark.operands.begin();
  const auto take = [&](int count) {
    Numbers numbers;
    while (std::ssize(numbers) < count) numbers.push_back({&emitter, *next++});
    return numbers;
  };
  return {kind_of_mark(mark), {n, take(n * n)}, {{n, take(n * n)}, take(n), {n, take(n * n)}}};
}

Decomposition::Kind kind_of_mark(const Instruction& mark) {
  return static_cast<Decomposition::Kind>(mark.immediate / kKindUnit);
}

int size_of_mark(const Instruction& mark) { return static_cast<int>(mark.immediate % kKindUnit); }

size_t count_entries(const Instruction& mark) { return static_cast<size_t>(size_of_mark(mark)) * size_of_mark(mark); }

Numbers results_of(Decomposition::Kind kind, const Factors& factors) {
  const auto& [u, values, v] = factors;
  if (kind == Decomposition::Kind::Polar) {
    const Matrix stretched = Matrix::of(v.n, [&](int i, int j) { return factors.v(i, j) * factors.values[j]; });
    Numbers results = multiply(u, v.transposed()).entries;
    append(results, symmetric_part(multiply(stretched, v.transposed())).entries);
    return results;
  }
  Numbers results = u.entries;
  append(results, values);
  if (kind == Decomposition::Kind::Singular) append(results, v.entries);
  return results;
}

double narrowest_gap(int order, Type type, Type wanted) {
  const double tolerable_error = wanted == Type::F32 ? 2e-3 : 1e-5;
  return std::pow(epsilon_of(type) / tolerable_error, 1.0 / order);
}

double unlikely_weight(size_t term) { return std::log(std::numbers::e + static_cast<double>(term)); }

Number mixture(const Numbers& numbers) {
  Number sum = numbers.front();
  for (size_t k = 1; k < numbers.size(); ++k) sum = sum + numbers[k] * unlikely_weight(k);
  return sum;
}

}  // namespace pullback::compiler::library
