// Derivatives of a function inside a kernel. The function takes and gives `Var`s, and so does its derivative:
//
//     force(i) = -grad(energy)(x(i), stiffness);
//     const auto [by_a, by_b] = grad<0, 1>(spring)(x(a), x(b));
#pragma once

#include <array>
#include <functional>
#include <tuple>
#include <vector>

#include "pullback/kernels/var.h"

namespace pullback::kernels {
namespace detail {

enum class DerivativeKind : uint8_t { Gradient, Jacobian, Hessian };

/// Calls `body` with copies of `inputs`, and gives a block of derivatives for each of its results and each input. For a
/// Hessian, the inputs also take the place of the results.
PULLBACK_API std::vector<Local> differentiate(DerivativeKind kind, std::initializer_list<Operand> inputs,
                                              const std::function<std::vector<Local>(std::span<const Local>)>& body,
                                              Where where);

/// A value, or tuples of them to any depth.
template <class T>
struct Nest {
  static_assert(Value<T>, "a function that is differentiated must return a Var, or a std::tuple of them");

  static void collect(const T& value, std::vector<Local>& locals) {
    locals.push_back(declare(kind_of<T>, {operand(value)}, {}));
  }
  /// Replaces each value with what `make` gives for its type, in order.
  template <class Make>
  static auto map(const Make& make) {
    return make(std::type_identity<T>());
  }
};

template <class... Members>
struct Nest<std::tuple<Members...>> {
  static void collect(const std::tuple<Members...>& members, std::vector<Local>& locals) {
    std::apply([&](const auto&... each) { (Nest<std::remove_cvref_t<Members>>::collect(each, locals), ...); }, members);
  }
  template <class Make>
  static auto map(const Make& make) {
    return std::tuple<decltype(Nest<std::remove_cvref_t<Members>>::map(make))...>{
        Nest<std::remove_cvref_t<Members>>::map(make)...};
  }
};

/// The derivative of an `Of` by a `By`.
template <class Of, class By>
using Block = std::conditional_t<OfRank<Of, 0> || OfRank<By, 0>, Joined<Of, By, ScalarOf<By>>,
                                 Matrix<ScalarOf<By>, Traits<Of>::kCount, Traits<By>::kCount>>;

template <class Result, class Argument>
auto arrange(const std::vector<Local>& blocks) {
  auto next = blocks.begin();
  return Nest<Result>::map([&]<class Of>(std::type_identity<Of>) {
    return Nest<Argument>::map([&]<class By>(std::type_identity<By>) { return Var<Block<Of, By>>(*next++); });
  });
}

template <DerivativeKind kKind, class Function, size_t... kPositions>
class Derivative {
 public:
  Derivative(Function function, Where where) : function_(std::move(function)), where_(where) {}

  template <class... Arguments>
  auto operator()(Arguments&&... arguments) const {
    static_assert(((kPositions < sizeof...(Arguments)) && ...), "there is no argument at this position");
    return call(std::forward_as_tuple(std::forward<Arguments>(arguments)...), std::index_sequence_for<Arguments...>());
  }

 private:
  template <size_t kPosition>
  static constexpr int kUses = ((kPositions == kPosition) + ...);
  static_assert(((kUses<kPositions> == 1) && ...), "the positions to differentiate by must differ");

  template <size_t kPosition, class Given>
  static decltype(auto) pass(Given& given, std::span<const Local> inputs) {
    if constexpr (kUses<kPosition> == 0) {
      return std::get<kPosition>(std::move(given));
    } else {
      constexpr std::array kAll = {kPositions...};
      size_t input = 0;
      while (kAll[input] != kPosition) ++input;
      return Var<PlainOf<std::tuple_element_t<kPosition, Given>>>(inputs[input]);
    }
  }

  template <class Given, size_t... kAll>
  auto call(Given given, std::index_sequence<kAll...>) const {
    using Inputs = std::tuple<PlainOf<std::tuple_element_t<kPositions, Given>>...>;
    using Argument = std::conditional_t<sizeof...(kPositions) == 1, std::tuple_element_t<0, Inputs>, Inputs>;
    static_assert((std::floating_point<ScalarOf<PlainOf<std::tuple_element_t<kPositions, Given>>>> && ...),
                  "a derivative is by floats, not by integers");
    const auto evaluate = [&](std::span<const Local> inputs) { return function_(pass<kAll>(given, inputs)...); };
    using Result = decltype(evaluate({}));
    static_assert(kKind == DerivativeKind::Jacobian || OfRank<Result, 0>,
                  "grad and hessian need a function that returns one number; use jacobian");
    const auto body = [&](std::span<const Local> inputs) {
      std::vector<Local> results;
      Nest<Result>::collect(evaluate(inputs), results);
      return results;
    };
    return arrange<std::conditional_t<kKind == DerivativeKind::Hessian, Argument, Result>, Argument>(
        differentiate(kKind, {operand(std::get<kPositions>(given))...}, body, where_));
  }

  Function function_;
  Where where_;
};

}  // namespace detail

// Each is by the first argument, or by those whose positions are given, as in `grad<1>(f)`. Several give a tuple. The
// other arguments, and whatever the function captures or reads from fields, are held fixed.
//
// A derivative has the number type of its argument. That of a vector by a vector is a matrix with a row for each entry
// of the result, and there a matrix counts as the vector of its entries, row after row.
#define PULLBACK_DERIVATIVE(name, kind)                                                                                \
  template <size_t kFirst = 0, size_t... kOthers, class Function>                                                      \
  auto name(Function function, detail::Where where = detail::Where::current()) {                                       \
    return detail::Derivative<detail::DerivativeKind::kind, Function, kFirst, kOthers...>(std::move(function), where); \
  }
PULLBACK_DERIVATIVE(grad, Gradient)
PULLBACK_DERIVATIVE(jacobian, Jacobian)
PULLBACK_DERIVATIVE(hessian, Hessian)
#undef PULLBACK_DERIVATIVE

}  // namespace pullback::kernels
