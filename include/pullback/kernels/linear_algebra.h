// Decompositions of small matrices. Their conventions and derivatives are those of the Python functions.
#pragma once

#include <array>

#include "pullback/kernels/var.h"

namespace pullback::kernels {
namespace detail {

enum class Decompose : uint8_t { Svd, Polar, SymEig, Eig };

/// The results that there are come first.
PULLBACK_API std::array<Local, 3> decompose(Decompose how, DType dtype, Operand matrix, Where where);
PULLBACK_API Local solve(DType dtype, Operand matrix, Operand right, Where where);

template <class A>
concept Square = RunTime<A> && OfRank<A, 2> && (Traits<A>::kCount == Traits<A>::kLength * Traits<A>::kLength);
template <class A>
concept Decomposable = Square<A> && (Traits<A>::kLength == 2 || Traits<A>::kLength == 3);

template <class Result, class A>
std::array<Local, 3> decompose(Decompose how, const A& a, Where where) {
  return decompose(how, number_dtype<Result>(), operand(a), where);
}

}  // namespace detail

/// The matrix is `u s v'`. `s` is diagonal with its largest entry first, and `v` is a rotation. A negative determinant
/// makes `u` a reflection for 2 x 2, and the last of `s` negative for 3 x 3.
template <class T, int N>
struct Svd {
  Var<Matrix<T, N, N>> u;
  Var<Matrix<T, N, N>> s;
  Var<Matrix<T, N, N>> v;
};

/// The matrix is `rotation stretch`, with the signs of `Svd`.
template <class T, int N>
struct Polar {
  Var<Matrix<T, N, N>> rotation;
  Var<Matrix<T, N, N>> stretch;
};

/// The values fall for 2 x 2 and rise for 3 x 3. The vectors are columns.
template <class T, int N>
struct SymEig {
  Var<Vector<T, N>> values;
  Var<Matrix<T, N, N>> vectors;
};

/// A row of `values` is a real and an imaginary part. A column of `vectors` is those parts of each component.
template <class T>
struct Eig {
  Var<Matrix<T, 2, 2>> values;
  Var<Matrix<T, 4, 2>> vectors;
};

// As in <cmath>, integers become doubles.

template <detail::Decomposable A, class T = detail::Floating<detail::ScalarOf<A>>, int N = detail::Traits<A>::kLength>
Svd<T, N> svd(const A& a, detail::Where where = detail::Where::current()) {
  using Factor = Var<Matrix<T, N, N>>;
  const auto parts = detail::decompose<T>(detail::Decompose::Svd, a, where);
  return {Factor(parts[0]), Factor(parts[1]), Factor(parts[2])};
}

template <detail::Decomposable A, class T = detail::Floating<detail::ScalarOf<A>>, int N = detail::Traits<A>::kLength>
Polar<T, N> polar_decompose(const A& a, detail::Where where = detail::Where::current()) {
  using Factor = Var<Matrix<T, N, N>>;
  const auto parts = detail::decompose<T>(detail::Decompose::Polar, a, where);
  return {Factor(parts[0]), Factor(parts[1])};
}

/// Of the symmetric part of `a`.
template <detail::Decomposable A, class T = detail::Floating<detail::ScalarOf<A>>, int N = detail::Traits<A>::kLength>
SymEig<T, N> sym_eig(const A& a, detail::Where where = detail::Where::current()) {
  const auto parts = detail::decompose<T>(detail::Decompose::SymEig, a, where);
  return {Var<Vector<T, N>>(parts[0]), Var<Matrix<T, N, N>>(parts[1])};
}

template <detail::Square A, class T = detail::Floating<detail::ScalarOf<A>>>
  requires(detail::Traits<A>::kLength == 2)
Eig<T> eig(const A& a, detail::Where where = detail::Where::current()) {
  const auto parts = detail::decompose<T>(detail::Decompose::Eig, a, where);
  return {Var<Matrix<T, 2, 2>>(parts[0]), Var<Matrix<T, 4, 2>>(parts[1])};
}

/// The `x` with `matmul(a, x) == b`. A singular `a` gives infinities or NaN.
template <detail::OfRank<2> A, detail::OfRank<1> B, int N = detail::Traits<B>::kLength>
  requires(detail::SameShape<A, Matrix<int, N, N>> && (detail::RunTime<A> || detail::RunTime<B>))
auto solve(const A& a, const B& b, detail::Where where = detail::Where::current()) {
  using T = detail::Floating<detail::CommonScalar<A, B>>;
  return Var<Vector<T, N>>(detail::solve(detail::number_dtype<T>(), detail::operand(a), detail::operand(b), where));
}

}  // namespace pullback::kernels
