#pragma once

#include <bit>
#include <concepts>
#include <source_location>
#include <type_traits>

#include "pullback/dtype.h"

namespace pullback::kernels {

/// `N` plain numbers: an element of a field, a constant, or a kernel's argument. Kernels compute on `Var<Vector>`.
template <class T, int N>
struct Vector {
  T entries[N];

  constexpr T& operator[](int index) { return entries[index]; }
  constexpr const T& operator[](int index) const { return entries[index]; }
  bool operator==(const Vector&) const = default;
};

/// A vector of rows.
template <class T, int Rows, int Columns>
using Matrix = Vector<Vector<T, Columns>, Rows>;

template <class T>
class Var;
template <class T>
class Element;

namespace detail {

using Where = std::source_location;

template <class T>
concept Number = std::is_arithmetic_v<T> && sizeof(T) <= 8;

// By size rather than by name, so that `long long` and `char` count too.
template <Number T>
consteval DType number_dtype() {
  constexpr DType kSigned[] = {DType::Int8, DType::Int16, DType::Int32, DType::Int64};
  constexpr DType kUnsigned[] = {DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64};
  if constexpr (std::same_as<T, bool> || std::floating_point<T>) return dtype_of<T>;
  return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
}

/// What a number, a vector or a matrix is made of, whether it is plain or a run-time value.
template <class T>
struct Traits {};

template <Number T>
struct Traits<T> {
  using Plain = T;
  using Scalar = T;
  template <class Other>
  using With = Other;
  static constexpr int kCount = 1;
  static constexpr int kRank = 0;
};

template <class T, int N>
struct Traits<Vector<T, N>> {
  using Plain = Vector<T, N>;
  using Entry = T;
  using Scalar = typename Traits<T>::Scalar;
  template <class Other>
  using With = Vector<typename Traits<T>::template With<Other>, N>;
  static constexpr int kLength = N;
  static constexpr int kCount = N * Traits<T>::kCount;
  static constexpr int kRank = 1 + Traits<T>::kRank;
};

template <class T>
struct Traits<Var<T>> : Traits<T> {};
template <class T>
struct Traits<Element<T>> : Traits<T> {};

template <class T>
using PlainOf = typename Traits<std::remove_cvref_t<T>>::Plain;
template <class T>
using ScalarOf = typename Traits<T>::Scalar;
/// The shape of `T`, made of `Scalar`s.
template <class T, class Scalar>
using With = typename Traits<T>::template With<Scalar>;

template <class T>
concept Value = requires { typename Traits<T>::Plain; };
template <class T>
concept Plain = Value<T> && std::same_as<T, PlainOf<T>>;
template <class T>
concept RunTime = Value<T> && !Plain<T>;
template <class T, int kRank>
concept OfRank = Value<T> && (Traits<T>::kRank == kRank);
template <class T>
concept Integer = OfRank<T, 0> && std::integral<ScalarOf<T>>;
template <class A, class B>
concept SameShape = Value<A> && Value<B> && std::same_as<With<A, int>, With<B, int>>;
/// `A` has the shape of `B`, or is a number that can be repeated to fill it.
template <class A, class B>
concept Fills = SameShape<A, B> || OfRank<A, 0>;
template <class A, class B>
concept Compatible = Value<A> && Value<B> && (Fills<A, B> || Fills<B, A>);

/// The shape of an elementwise result.
template <class A, class B, class Scalar>
using Joined = With<std::conditional_t<OfRank<A, 0>, B, A>, Scalar>;
template <class... Values>
using CommonScalar = std::common_type_t<ScalarOf<Values>...>;
/// As in <cmath>, integers count as `double`.
template <class T>
using Floating = std::conditional_t<std::floating_point<T>, T, double>;

/// A `Value`'s type, for code that is no template.
struct Kind {
  DType dtype;
  int count;
};

template <Value T>
inline constexpr Kind kind_of = {number_dtype<ScalarOf<T>>(), Traits<T>::kCount};

}  // namespace detail
}  // namespace pullback::kernels
