#pragma once

#include <array>

#include "pullback/kernels/var.h"

namespace pullback::kernels {
namespace detail {

template <class A, class B>
concept Operands = Compatible<A, B> && (RunTime<A> || RunTime<B>);

template <class Result, class A>
Var<Result> map(std::string_view op, const A& a, Where where) {
  return Var<Result>(unary(op, kind_of<Result>, operand(a), where));
}

template <class Scalar, class A, class B, class Result = Joined<A, B, Scalar>>
Var<Result> zip(std::string_view op, const A& a, const B& b, Where where) {
  return Var<Result>(binary(op, kind_of<Result>, operand(a), operand(b), where));
}

template <class Result, class A, class B>
Var<Result> product(int rows, const A& a, const B& b, Where where) {
  return Var<Result>(contract(kind_of<Result>, rows, operand(a), operand(b), where));
}

template <class A, class B>
using ProductScalar = decltype(ScalarOf<A>{} * ScalarOf<B>{});

}  // namespace detail

// Entry by entry. As in <cmath>, an integer becomes a double.
#define PULLBACK_FUNCTION(name)                                                                  \
  template <detail::RunTime A>                                                                   \
  auto name(const A& a, detail::Where where = detail::Where::current()) {                        \
    return detail::map<detail::With<A, detail::Floating<detail::ScalarOf<A>>>>(#name, a, where); \
  }
PULLBACK_FUNCTION(sqrt)
PULLBACK_FUNCTION(exp)
PULLBACK_FUNCTION(log)
PULLBACK_FUNCTION(sin)
PULLBACK_FUNCTION(cos)
PULLBACK_FUNCTION(tan)
PULLBACK_FUNCTION(tanh)
PULLBACK_FUNCTION(asin)
PULLBACK_FUNCTION(acos)
PULLBACK_FUNCTION(floor)
PULLBACK_FUNCTION(ceil)
PULLBACK_FUNCTION(round)
#undef PULLBACK_FUNCTION

template <detail::RunTime A>
auto abs(const A& a, detail::Where where = detail::Where::current()) {
  return detail::map<detail::With<A, decltype(+detail::ScalarOf<A>{})>>("abs", a, where);
}

// The operands meet in their common type, so `pow` of a float and an integer is a float.
#define PULLBACK_FUNCTION(name, floating)                                                                     \
  template <class A, class B>                                                                                 \
    requires detail::Operands<A, B>                                                                           \
  auto name(const A& a, const B& b, detail::Where where = detail::Where::current()) {                         \
    using Common = detail::CommonScalar<A, B>;                                                                \
    return detail::zip<std::conditional_t<(floating), detail::Floating<Common>, Common>>(#name, a, b, where); \
  }
PULLBACK_FUNCTION(min, /*floating=*/false)
PULLBACK_FUNCTION(max, /*floating=*/false)
PULLBACK_FUNCTION(pow, /*floating=*/true)
PULLBACK_FUNCTION(atan2, /*floating=*/true)
#undef PULLBACK_FUNCTION

/// `static_cast<Scalar>` of each entry.
template <detail::Number Scalar, detail::RunTime A>
auto cast(const A& a, detail::Where where = detail::Where::current()) {
  return Var<detail::With<A, Scalar>>(a, where);
}

/// `condition ? a : b`, with both evaluated.
template <class A, detail::Compatible<A> B, class Result = detail::Joined<A, B, detail::CommonScalar<A, B>>>
Var<Result> select(detail::IntegerInput condition, const A& a, const B& b) {
  return Var<Result>(detail::select(detail::kind_of<Result>, condition.value, detail::operand(a), detail::operand(b),
                                    condition.where));
}

/// Each entry is uniform in [0, 1), or over all the values of an integer type.
template <detail::Plain T>
Var<T> random(detail::Where where = detail::Where::current()) {
  return Var<T>(detail::random(detail::kind_of<T>, where));
}

/// Of all the entries.
template <detail::RunTime A>
auto sum(const A& a, detail::Where where = detail::Where::current()) {
  return detail::product<detail::ProductScalar<A, int>>(1, a, 1, where);
}

template <class A, detail::SameShape<A> B>
  requires detail::Operands<A, B>
auto dot(const A& a, const B& b, detail::Where where = detail::Where::current()) {
  return detail::product<detail::ProductScalar<A, B>>(1, a, b, where);
}

/// The Euclidean length. Its gradient at zero is zero.
template <detail::RunTime A>
auto norm(const A& a, detail::Where where = detail::Where::current()) {
  using Scalar = detail::Floating<detail::ScalarOf<A>>;
  return Var<Scalar>(detail::length(detail::kind_of<Scalar>, detail::operand(a), where));
}

template <detail::RunTime A>
auto normalized(const A& a, detail::Where where = detail::Where::current()) {
  using Scalar = detail::Floating<detail::ScalarOf<A>>;
  return detail::zip<Scalar>("mul", a, detail::zip<Scalar>("div", 1, norm(a, where), where), where);
}

template <detail::SameShape<Vector<int, 3>> A, detail::SameShape<A> B>
  requires detail::Operands<A, B>
auto cross(const A& a, const B& b, detail::Where where = detail::Where::current()) {
  using Scalar = detail::ProductScalar<A, B>;
  const auto turned = [&]<class V>(const V& vector, int by) {
    const int order[] = {by, (by + 1) % 3, (by + 2) % 3};
    return Var<detail::PlainOf<V>>(detail::permute(detail::operand(vector), order, where));
  };
  return detail::zip<Scalar>("sub", detail::zip<Scalar>("mul", turned(a, 1), turned(b, 2), where),
                             detail::zip<Scalar>("mul", turned(a, 2), turned(b, 1), where), where);
}

/// The matrix of `a[i] * b[j]`.
template <detail::OfRank<1> A, detail::OfRank<1> B>
auto outer(const A& a, const B& b, detail::Where where = detail::Where::current()) {
  using Result = detail::With<A, detail::With<B, detail::ProductScalar<A, B>>>;
  return detail::product<Result>(detail::Traits<A>::kLength, a, b, where);
}

/// A matrix times a matrix or a vector.
template <detail::OfRank<2> A, detail::Value B>
  requires(detail::Traits<typename detail::Traits<A>::Entry>::kLength == detail::Traits<B>::kLength)
auto matmul(const A& a, const B& b, detail::Where where = detail::Where::current()) {
  constexpr int kRows = detail::Traits<A>::kLength;
  using Row = detail::With<typename detail::Traits<B>::Entry, detail::ProductScalar<A, B>>;
  return detail::product<Vector<Row, kRows>>(kRows, a, b, where);
}

template <class T, int Rows, int Columns>
auto transpose(const Var<Matrix<T, Rows, Columns>>& a, detail::Where where = detail::Where::current()) {
  std::array<int, size_t{Rows} * Columns> order;
  for (int i = 0; i < Rows * Columns; ++i) order[i] = i % Rows * Columns + i / Rows;
  return Var<Matrix<T, Columns, Rows>>(detail::permute(detail::operand(a), order, where));
}

}  // namespace pullback::kernels
