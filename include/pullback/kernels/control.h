// Branches and loops that are decided when the kernel runs. Each body is a lambda, called once to build its code.
// C++'s own `if` and `for` still work, on plain values: they choose and unroll while the kernel is built.
#pragma once

#include <concepts>
#include <initializer_list>
#include <utility>
#include <vector>

#include "pullback/kernels/array.h"
#include "pullback/kernels/field.h"
#include "pullback/kernels/var.h"

namespace pullback::kernels {

/// The integers from `begin` up to but not including `end`.
class Range {
 public:
  template <detail::Integer End>
  Range(const End& end, detail::Where where = detail::Where::current()) : Range({0, where}, {end, where}) {}
  explicit Range(detail::IntegerInput begin, detail::IntegerInput end)
      : bounds_{detail::declare(detail::kind_of<int>, {begin.value}, begin.where),
                detail::declare(detail::kind_of<int>, {end.value}, end.where)} {}

 private:
  friend class Grid;
  detail::Bounds bounds_;
};

/// What a `for` visits, last index fastest: `n`, `Range(1, n)`, several axes as in `{rows, Range(1, n)}`, or all the
/// indices of a field or an array.
class Grid {
 public:
  Grid(std::initializer_list<Range> axes) {
    for (const Range& axis : axes) add(axis);
  }
  Grid(const Range& axis) { add(axis); }
  template <detail::Integer End>
  Grid(const End& end, detail::Where where = detail::Where::current()) : Grid(Range(end, where)) {}
  Grid(const AnyField& field, detail::Where where = detail::Where::current()) {
    for (const int64_t length : field.shape()) add(Range(length, where));
  }
  Grid(const AnyArray& array, detail::Where where = detail::Where::current()) {
    for (int axis = 0; axis < array.rank(); ++axis) add(Range(array.length(axis, where), where));
  }

  std::span<const detail::Bounds> axes() const { return axes_; }

 private:
  void add(const Range& axis) { axes_.push_back(axis.bounds_); }

  std::vector<detail::Bounds> axes_;
};

namespace detail {

template <class Action, class... Arguments>
void run_body(Action& action, Arguments&&... arguments) {
  static_assert(std::is_void_v<std::invoke_result_t<Action&, Arguments...>>,
                "`return` would only end this lambda; to return a value early, use function()");
  action(std::forward<Arguments>(arguments)...);
}

template <size_t>
using Index = Int;

// Finds how many indices `body` takes by trying one more each time.
template <class LoopBody, size_t... kAxes>
void loop_over(const Grid& grid, bool serial, LoopBody& body, Where where, std::index_sequence<kAxes...>) {
  if constexpr (std::invocable<LoopBody&, Index<kAxes>...>) {
    const auto call = [&]([[maybe_unused]] std::span<const Local> indices) { run_body(body, Int(indices[kAxes])...); };
    for_loop(grid.axes(), serial, sizeof...(kAxes), call, where);
  } else if constexpr (sizeof...(kAxes) < 8) {
    loop_over(grid, serial, body, where, std::make_index_sequence<sizeof...(kAxes) + 1>());
  } else {
    static_assert(kNever<LoopBody>, "the body of a for must take one Int for each axis");
  }
}

template <class Test>
concept LazyCondition = std::invocable<Test&> && Integer<std::remove_cvref_t<std::invoke_result_t<Test&>>>;

}  // namespace detail

template <std::invocable Then>
void if_(detail::IntegerInput condition, Then&& then) {
  detail::branch(condition.value, [&] { detail::run_body(then); }, {}, condition.where);
}

template <std::invocable Then, std::invocable Else>
void if_(detail::IntegerInput condition, Then&& then, Else&& otherwise) {
  detail::branch(
      condition.value, [&] { detail::run_body(then); }, [&] { detail::run_body(otherwise); }, condition.where);
}

/// Iterations run at the same time, and all end before the kernel goes on. Inside a branch or a loop it is serial.
template <class Body>
void parallel_for(const Grid& grid, Body&& body, detail::Where where = detail::Where::current()) {
  detail::loop_over(grid, /*serial=*/false, body, where, std::index_sequence<>());
}

/// Iterations run in order.
template <class Body>
void for_(const Grid& grid, Body&& body, detail::Where where = detail::Where::current()) {
  detail::loop_over(grid, /*serial=*/true, body, where, std::index_sequence<>());
}

/// `condition` is a lambda too, since it is evaluated before each iteration.
template <detail::LazyCondition Condition, std::invocable Body>
void while_(Condition&& condition, Body&& body, detail::Where where = detail::Where::current()) {
  const auto test = [&] { return detail::declare(detail::kind_of<bool>, {detail::operand(condition())}, {}); };
  detail::while_loop(test, [&] { detail::run_body(body); }, where);
}

/// Ends the innermost loop, which must not be parallel.
PULLBACK_API void break_(detail::Where where = detail::Where::current());
PULLBACK_API void continue_(detail::Where where = detail::Where::current());

/// `a && [&] { return b; }` evaluates `b` only if `a` is true.
template <detail::LazyCondition Condition>
Bool operator&&(detail::IntegerInput a, Condition&& b) {
  Bool result(detail::declare(detail::kind_of<bool>, {a.value}, a.where));
  if_({result, a.where}, [&] { result = Bool(b(), a.where); });
  return result;
}

template <detail::LazyCondition Condition>
Bool operator||(detail::IntegerInput a, Condition&& b) {
  Bool result(detail::declare(detail::kind_of<bool>, {a.value}, a.where));
  if_({result, a.where}, [] {}, [&] { result = Bool(b(), a.where); });
  return result;
}

/// Calling it ends the `function` that it came from, from within any branches and serial loops.
template <class T = void>
class Return {
 public:
  Return(detail::Exit exit, const detail::Target& result) : exit_(exit), result_(result) {}

  void operator()(const Var<T>& value, detail::Where where = detail::Where::current()) const {
    detail::store(result_, detail::operand(value), where);
    detail::leave(exit_, where);
  }

 private:
  detail::Exit exit_;
  detail::Target result_;
};

template <>
class Return<void> {
 public:
  explicit Return(detail::Exit exit) : exit_(exit) {}

  void operator()(detail::Where where = detail::Where::current()) const { detail::leave(exit_, where); }

 private:
  detail::Exit exit_;
};

/// Runs `body` here, as a function that can end early. Code that does not can be an ordinary C++ function.
///
///     Float root = function<float>([&](Return<float> return_) {
///       if_(x <= 0, [&] { return_(0); });
///       return sqrt(x);
///     });
template <class T = void, std::invocable<Return<T>> Body>
auto function(Body&& body, detail::Where where = detail::Where::current()) {
  if constexpr (std::is_void_v<T>) {
    detail::function([&](detail::Exit exit) { detail::run_body(body, Return<>(exit)); }, where);
  } else {
    const detail::Target result = {detail::declare(detail::kind_of<T>, {}, where)};
    const auto call = [&](detail::Exit exit) {
      detail::store(result, detail::operand(Var<T>(body(Return<T>(exit, result)), detail::Where())), {});
    };
    detail::function(call, where);
    return Var<T>(result.base);
  }
}

}  // namespace pullback::kernels
