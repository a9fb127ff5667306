#pragma once

#include <concepts>
#include <type_traits>

#include "pullback/kernels/detail.h"

namespace pullback::kernels {

/// A local variable of a kernel: a number, `Vector` or `Matrix` whose value is known only when the kernel runs.
///
/// It behaves as a `T` would. Copies are independent, assignment converts, arithmetic has C++'s result types, and
/// integer division truncates. Vectors and matrices work entry by entry. It exists only inside the kernel, and inside
/// the body of the branch or loop, that made it.
template <class T>
class Var {
  static_assert(detail::Plain<T>, "a Var holds a number, a Vector or a Matrix");
  using Where = detail::Where;
  using Scalar = detail::ScalarOf<T>;
  static constexpr detail::Kind kKind = detail::kind_of<T>;

 public:
  /// Zero.
  Var(Where where = Where::current()) : local_(detail::declare(kKind, {}, where)) {}
  Var(const Var& other, Where where = Where::current())
      : local_(detail::declare(kKind, {detail::operand(other)}, where)) {}
  /// Converts. A vector or matrix can be filled with one number, explicitly.
  template <detail::Fills<T> Other>
  explicit(!detail::SameShape<Other, T>) Var(const Other& other, Where where = Where::current())
      : local_(detail::declare(kKind, {detail::operand(other)}, where)) {}
  /// From all of its numbers, row by row.
  template <detail::OfRank<0>... Rest>
    requires(sizeof...(Rest) > 0 && sizeof...(Rest) + 1 == kKind.count)
  Var(detail::Input<Scalar> first, const Rest&... rest)
      : local_(detail::declare(kKind, {first.value, detail::operand(rest)...}, first.where)) {}
  explicit Var(const detail::Local& local) : local_(local) {}

  Var& operator=(const Var& other) & {
    if (this != &other) detail::store({local_}, detail::operand(other), {});
    return *this;
  }

  /// An entry of a vector, or a row of a matrix. A run-time index that is out of range reads zero and writes nothing.
  auto operator[](detail::IntegerInput index) &
      requires(!detail::Number<T>) { return entry({local_}, index); } auto operator[](detail::IntegerInput index) const&
        requires(!detail::Number<T>)
  {
    return Var<typename detail::Traits<T>::Entry>(entry({local_}, index), index.where);
  }

  template <std::same_as<bool> Bool>
  explicit operator Bool() const {
    static_assert(detail::kNever<Bool>, "a Var has no value until the kernel runs; use if_, while_ or select");
    return false;
  }

#define PULLBACK_OPERATOR(symbol, op)                                                                                \
  template <detail::Compatible<T> B,                                                                                 \
            class Result = detail::Joined<T, B, decltype(Scalar {} symbol detail::ScalarOf<B>{1})>>                  \
  friend Var<Result> operator symbol(detail::Located<T> a, const B & b) {                                            \
    return Var<Result>(detail::binary(op, detail::kind_of<Result>, a.value, detail::operand(b), a.where));           \
  }                                                                                                                  \
  template <detail::Plain A, class Result = detail::Joined<A, T, decltype(detail::ScalarOf<A> {} symbol Scalar{1})>> \
    requires detail::Compatible<A, T>                                                                                \
  friend Var<Result> operator symbol(const A & a, detail::Located<T> b) {                                            \
    return Var<Result>(detail::binary(op, detail::kind_of<Result>, detail::operand(a), b.value, b.where));           \
  }
  PULLBACK_OPERATOR(+, "add")
  PULLBACK_OPERATOR(-, "sub")
  PULLBACK_OPERATOR(*, "mul")
  PULLBACK_OPERATOR(/, "div")
  PULLBACK_OPERATOR(%, "mod")
  PULLBACK_OPERATOR(&, "and")
  PULLBACK_OPERATOR(|, "or")
  PULLBACK_OPERATOR(^, "xor")
  PULLBACK_OPERATOR(<<, "shl")
  PULLBACK_OPERATOR(>>, "shr")
#undef PULLBACK_OPERATOR

  friend auto operator-(detail::Located<T> a) { return promoted("neg", a); }
  friend auto operator~(detail::Located<T> a) { return promoted("not", a); }

 protected:
  static auto entry(const detail::Target& target, const detail::IntegerInput& index) {
    using Traits = detail::Traits<T>;
    return Element<typename Traits::Entry>(detail::entry_of(target, Traits::kLength, index.value, index.where),
                                           index.where);
  }

 private:
  template <class Other>
  friend detail::Operand detail::operand(const Var<Other>& value);

  static auto promoted(std::string_view op, const detail::Located<T>& a) {
    using Result = detail::With<T, decltype(+Scalar{})>;
    return Var<Result>(detail::unary(op, detail::kind_of<Result>, a.value, a.where));
  }

  detail::Local local_;
};

using Bool = Var<bool>;
using Int = Var<int>;
using Float = Var<float>;
using Double = Var<double>;

namespace detail {

template <class T>
Target target_of(Var<T>& variable) {
  return {*operand(variable).local};
}
template <class T>
Target target_of(Element<T>&& element) {
  return element.target_;
}
// `auto a = x(i)` should be a copy and `auto&& a = x(i)` should not, but both give this type.
template <class T>
Target target_of(Element<T>& /*named*/) {
  static_assert(kNever<T>, "a named element cannot be changed: write `Var a = x(i)` for a copy, or assign to x(i)");
  return {};
}

template <class T>
concept Assignable = requires(T&& target) { target_of(static_cast<T&&>(target)); };

}  // namespace detail

/// What indexing a field or a vector gives: the value that it has at that moment, and a place to assign to.
template <class T>
class Element : public Var<T> {
 public:
  Element(const detail::Target& target, detail::Where where)
      : Var<T>(detail::load(target, where)), target_(target), where_(where) {}
  Element(const Element& other, detail::Where where = detail::Where::current())
      : Var<T>(other, where), target_(other.target_), where_(other.where_) {}

  void operator=(const Var<T>& value) && { detail::store(target_, detail::operand(value), where_); }
  void operator=(const Element& value) && { detail::store(target_, detail::operand(value), where_); }
  template <class Value>
  void operator=(Value&& /*value*/) & {
    detail::target_of(*this);
  }

  auto operator[](detail::IntegerInput index) &&
      requires(!detail::Number<T>) {
        return Var<T>::entry(target_, index);
      } auto operator[](detail::IntegerInput index) const&
        requires(!detail::Number<T>)
  {
    return Var<T>::operator[](index);
  }

 private:
  template <class Other>
  friend detail::Target detail::target_of(Element<Other>&& element);

  detail::Target target_;
  detail::Where where_;
};

// `+=`, `-=`, `&=`, `|=` and `^=` are atomic on fields, and on variables that a parallel loop's iterations share. The
// rest are a load and a store.
#define PULLBACK_OPERATOR(symbol, how, op)                                                       \
  template <detail::Assignable Target>                                                           \
  void operator symbol(Target&& target, detail::Input<detail::PlainOf<Target>> value) {          \
    detail::how(op, detail::target_of(static_cast<Target&&>(target)), value.value, value.where); \
  }
PULLBACK_OPERATOR(+=, atomic, "add")
PULLBACK_OPERATOR(-=, atomic, "sub")
PULLBACK_OPERATOR(&=, atomic, "and")
PULLBACK_OPERATOR(|=, atomic, "or")
PULLBACK_OPERATOR(^=, atomic, "xor")
PULLBACK_OPERATOR(*=, modify, "mul")
PULLBACK_OPERATOR(/=, modify, "div")
PULLBACK_OPERATOR(%=, modify, "mod")
PULLBACK_OPERATOR(<<=, modify, "shl")
PULLBACK_OPERATOR(>>=, modify, "shr")
#undef PULLBACK_OPERATOR

// `++` and `--` are `+= 1` and `-= 1`. The postfix forms give the old value.
#define PULLBACK_OPERATOR(symbol, op)                                                                            \
  template <detail::Assignable Target, class T = detail::PlainOf<Target>>                                        \
  Var<T> operator symbol(Target && target, int) {                                                                \
    return Var<T>(detail::atomic(op, detail::target_of(static_cast<Target&&>(target)), detail::operand(1), {})); \
  }                                                                                                              \
  template <detail::Assignable Target>                                                                           \
  void operator symbol(Target&& target) {                                                                        \
    detail::atomic(op, detail::target_of(static_cast<Target&&>(target)), detail::operand(1), {});                \
  }
PULLBACK_OPERATOR(++, "add")
PULLBACK_OPERATOR(--, "sub")
#undef PULLBACK_OPERATOR

// `atomic_add`, `atomic_min` and `atomic_max` give the old value.
#define PULLBACK_ATOMIC(op)                                                                                         \
  template <detail::Assignable Target, class T = detail::PlainOf<Target>>                                           \
  Var<T> atomic_##op(Target&& target, detail::Input<detail::PlainOf<Target>> value) {                               \
    return Var<T>(detail::atomic(#op, detail::target_of(static_cast<Target&&>(target)), value.value, value.where)); \
  }
PULLBACK_ATOMIC(add)
PULLBACK_ATOMIC(min)
PULLBACK_ATOMIC(max)
#undef PULLBACK_ATOMIC

// Comparisons take single numbers.
#define PULLBACK_OPERATOR(symbol, op, first, second)                          \
  inline Bool operator symbol(detail::Input<int> a, detail::Input<int> b) {   \
    return Bool(detail::compare(op, (first).value, (second).value, a.where)); \
  }
PULLBACK_OPERATOR(==, "eq", a, b)
PULLBACK_OPERATOR(!=, "ne", a, b)
PULLBACK_OPERATOR(<, "lt", a, b)
PULLBACK_OPERATOR(<=, "le", a, b)
PULLBACK_OPERATOR(>, "lt", b, a)
PULLBACK_OPERATOR(>=, "le", b, a)
#undef PULLBACK_OPERATOR

// As with any overloaded `&&` and `||`, both sides are evaluated; control.h has the forms that skip the right one.
// These take no `Input`, whose conversion would tie with the one to `bool`.
#define PULLBACK_OPERATOR(symbol, op)                                                                   \
  template <detail::Integer A, detail::Integer B>                                                       \
  Bool operator symbol(const A& a, const B& b) {                                                        \
    return Bool(detail::binary(op, detail::kind_of<bool>, detail::operand(a), detail::operand(b), {})); \
  }
PULLBACK_OPERATOR(&&, "and")
PULLBACK_OPERATOR(||, "or")
#undef PULLBACK_OPERATOR

template <detail::Integer A>
Bool operator!(const A& a) {
  return Bool(detail::unary("not", detail::kind_of<bool>, detail::operand(a), {}));
}

}  // namespace pullback::kernels
