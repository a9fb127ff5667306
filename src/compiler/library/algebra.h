// Numbers and small matrices whose operators emit instructions, so that an algorithm reads as its formulas.
#pragma once

#include <utility>
#include <vector>

#include "compiler/ir/emitter.h"

namespace pullback::compiler::library {

/// A run-time number or truth value. A literal that meets one takes its type.
struct Number {
  Emitter* emitter = nullptr;
  Value value;

  Type type() const { return value.type; }
  Number with(Value other) const { return {emitter, other}; }
  Number like(double literal) const { return with(emitter->number(type(), literal)); }
  Number as(Type other) const { return with(emitter->cast(value, other)); }
};

inline Number apply(Op op, Number a) { return a.with(a.emitter->apply(op, a.value)); }
inline Number apply(Op op, Number a, Number b) { return a.with(a.emitter->apply(op, a.value, b.value)); }

#define PULLBACK_BINARY(name, op)                                        \
  inline Number name(Number a, Number b) { return apply(Op::op, a, b); } \
  inline Number name(Number a, double b) { return name(a, a.like(b)); }  \
  inline Number name(double a, Number b) { return name(b.like(a), b); }
PULLBACK_BINARY(operator+, Add)
PULLBACK_BINARY(operator-, Sub)
PULLBACK_BINARY(operator*, Mul)
PULLBACK_BINARY(operator/, Div)
PULLBACK_BINARY(operator<, Lt)
PULLBACK_BINARY(operator<=, Le)
PULLBACK_BINARY(operator&, And)
PULLBACK_BINARY(operator|, Or)
PULLBACK_BINARY(equal, Eq)
PULLBACK_BINARY(min, Min)
PULLBACK_BINARY(max, Max)
#undef PULLBACK_BINARY

inline Number operator-(Number a) { return apply(Op::Neg, a); }
inline Number operator!(Number a) { return apply(Op::Not, a); }
inline Number abs(Number a) { return apply(Op::Abs, a); }
inline Number sqrt(Number a) { return apply(Op::Sqrt, a); }
/// The same value, without a derivative.
inline Number detach(Number a) { return apply(Op::Bitcast, a); }
/// `value`, with the derivatives of `source`.
inline Number graft(Number value, Number source) { return apply(Op::Graft, value, source); }
/// Zero, with the derivatives of `a`.
inline Number variation(Number a) { return graft(a.like(0), a); }

inline Number select(Number condition, Number a, Number b) {
  return a.with(a.emitter->select(condition.value, a.value, b.value));
}
inline Number select(Number condition, double a, Number b) { return select(condition, b.like(a), b); }
inline Number select(Number condition, Number a, double b) { return select(condition, a, a.like(b)); }

/// A mutable local.
class Local {
 public:
  explicit Local(Number initial) : emitter_(initial.emitter), variable_(emitter_->declare(initial.value)) {}

  Number get() const { return {emitter_, emitter_->get(variable_)}; }
  void set(Number number) const { emitter_->set(variable_, number.value); }

 private:
  Emitter* emitter_;
  Variable variable_;
};

/// Emits a loop from zero to `count`. `trip` takes the index, and gives whether to go on.
template <class Trip>
void repeat_while(Number count, const Trip& trip) {
  Emitter& emitter = *count.emitter;
  Block body = emitter.region([&] {
    const Value index = emitter.task().new_value(count.type());
    emitter.block().arguments = {index};
    const Number go_on = trip(count.with(index));
    emitter.block().yields = {go_on.value};
  });
  emitter.loop(count.like(0).value, count.value, std::move(body));
}

template <class Trip>
void repeat(Number count, const Trip& trip) {
  repeat_while(count, [&](Number index) {
    trip(index);
    return index.with(index.emitter->number(Type::Bool, 1));
  });
}

using Numbers = std::vector<Number>;

/// Square, with its entries row by row.
struct Matrix {
  int n = 0;
  Numbers entries;

  template <class Entry>
  static Matrix of(int n, const Entry& entry) {
    Matrix matrix{.n = n};
    for (int i = 0; i < n * n; ++i) matrix.entries.push_back(entry(i / n, i % n));
    return matrix;
  }
  static Matrix diagonal(const Numbers& values);
  /// In the type of `model`.
  static Matrix identity(int n, Number model) { return diagonal(Numbers(n, model.like(1))); }

  Number& operator()(int i, int j) { return entries[i * n + j]; }
  Number operator()(int i, int j) const { return entries[i * n + j]; }

  template <class Function>
  Matrix map(const Function& function) const {
    return of(n, [&](int i, int j) { return function((*this)(i, j)); });
  }
  Matrix transposed() const {
    return of(n, [&](int i, int j) { return (*this)(j, i); });
  }
};

/// A rotation in the plane of two axes.
struct Rotation {
  int i;
  int j;
  Number cosine;
  Number sine;
};

/// Each `i < j` below `n`, in the order of the rows.
std::vector<std::pair<int, int>> pairs(int n);

// These multiply entries with `product`, which is `Mul` or `Scale`.
Matrix multiply(const Matrix& a, const Matrix& b, Op product = Op::Mul);
void rotate_columns(Matrix& matrix, const Rotation& rotation, Op product = Op::Mul);
void rotate_rows(Matrix& matrix, const Rotation& rotation, Op product = Op::Mul);

Matrix symmetric_part(const Matrix& matrix);
Number column_dot(const Matrix& matrix, int i, int j);
Number largest_magnitude(const Numbers& numbers);
/// A power of two near the largest entry, without a derivative. Dividing by it is exact, and keeps squares in range.
Number size_of(const Matrix& matrix);
Matrix normalised(const Matrix& matrix);

}  // namespace pullback::compiler::library
