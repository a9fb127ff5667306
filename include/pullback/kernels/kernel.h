// What a runtime makes for the host to call: kernels, and functions with a gradient of their own.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "pullback/kernels/array.h"

namespace pullback::kernels {
namespace detail {

struct RuntimeState;
struct KernelState;

struct Parameter {
  Kind kind;
  std::optional<int> rank = {};  ///< Only an array has these two.
  Shape element = {};
};

struct Argument {
  Operand numbers;
  const ArraySource* array = nullptr;
};

/// How a parameter appears in a `Kernel`'s type, to its body and to its caller.
template <class T>
struct Passing {
  static_assert(Value<T>, "a kernel's parameters must be Vars or Arrays");
  using Declared = PlainOf<T>;
  using Seen = Var<Declared>;
  using Given = Declared;

  static Parameter parameter() { return {kind_of<T>}; }
  static Argument argument(const Given& numbers) { return {operand(numbers)}; }
};

template <class T, int kRank>
struct Passing<Array<T, kRank>> {
  using Declared = Array<T, kRank>;
  using Seen = Declared;
  using Given = ArrayArgument<T, kRank>;

  static Parameter parameter() { return {kind_of<T>, kRank, element_shape<T>()}; }
  static Argument argument(const Given& array) { return {{kind_of<T>}, &array.source()}; }
};

/// `result` has room for what the kernel returns.
PULLBACK_API void launch(const KernelState& kernel, std::initializer_list<Argument> arguments, void* result);
PULLBACK_API void launch_reverse(const KernelState& kernel, std::initializer_list<Argument> arguments);

/// Runs `compute` as one step, which was given these `numbers`. If a backward pass may follow, `make_partner` is called
/// next, for what that will run instead.
PULLBACK_API void call_replaced(RuntimeState& owner, const std::string& name, std::span<const Operand> numbers,
                                const std::function<void()>& compute,
                                const std::function<std::function<void()>()>& make_partner, Where where);

template <class T>
void collect_numbers(const T& argument, std::vector<Operand>& numbers) {
  if constexpr (Plain<T>) {
    numbers.push_back(operand(argument));
  } else if constexpr (std::ranges::contiguous_range<T>) {
    for (const auto& each : argument) collect_numbers(each, numbers);
  }
}

}  // namespace detail

template <class Signature>
class Kernel;

/// Made by `Runtime::kernel`. A call takes and gives plain values, and takes an `ArrayArgument` for each array. On a
/// GPU, one without a result may return before the kernel has run; see `Runtime::sync`.
template <class Result, class... Parameters>
class Kernel<Result(Parameters...)> {
 public:
  Kernel(const Kernel&) = default;
  Kernel& operator=(const Kernel&) = default;

  Result operator()(const typename detail::Passing<Parameters>::Given&... arguments) const {
    if constexpr (std::is_void_v<Result>) {
      detail::launch(*state_, {detail::Passing<Parameters>::argument(arguments)...}, nullptr);
    } else {
      Result result;
      detail::launch(*state_, {detail::Passing<Parameters>::argument(arguments)...}, &result);
      return result;
    }
  }

  /// Runs the reverse of the launch that would have left the fields as they are. It adds to the gradients of what the
  /// kernel reads, from those of what it writes, and neither clears nor seeds any.
  void grad(const typename detail::Passing<Parameters>::Given&... arguments) const {
    detail::launch_reverse(*state_, {detail::Passing<Parameters>::argument(arguments)...});
  }

 private:
  friend class Runtime;
  explicit Kernel(std::shared_ptr<const detail::KernelState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::KernelState> state_;
};

/// Made by `Runtime::custom_gradient`. To a tape, one call is one step, whatever it launches. The backward pass calls
/// the partner instead, with copies of the arguments, and on the fields, as the call left them.
template <class Function, class Partner>
class CustomGradient {
 public:
  CustomGradient(const CustomGradient&) = default;
  CustomGradient& operator=(const CustomGradient&) = default;

  template <class... Arguments>
  void operator()(Arguments&&... arguments) const {
    static_assert(std::is_void_v<std::invoke_result_t<Function&, Arguments&...>>,
                  "a function with a custom gradient must leave its results in fields, where its partner can see them");
    static_assert(!(kIsView<std::decay_t<Arguments>> || ...),
                  "the partner runs later, when a view may dangle; pass a field or a std::vector");
    std::vector<detail::Operand> numbers;
    (detail::collect_numbers(arguments, numbers), ...);
    const auto make_partner = [&] {
      return [state = state_, kept = std::tuple<std::decay_t<Arguments>...>(arguments...)] {
        std::apply(state->partner, kept);
      };
    };
    detail::call_replaced(
        *state_->owner, state_->name, numbers, [&] { state_->function(arguments...); }, make_partner, state_->where);
  }

  /// Calls the partner.
  template <class... Arguments>
  void grad(Arguments&&... arguments) const {
    state_->partner(std::forward<Arguments>(arguments)...);
  }

 private:
  friend class Runtime;
  struct State {
    std::shared_ptr<detail::RuntimeState> owner;
    std::string name;
    Function function;
    Partner partner;
    detail::Where where;
  };
  template <class T>
  static constexpr bool kIsView = std::ranges::borrowed_range<T> || std::same_as<T, Tensor>;

  explicit CustomGradient(State state) : state_(std::make_shared<State>(std::move(state))) {}

  std::shared_ptr<State> state_;
};

}  // namespace pullback::kernels
