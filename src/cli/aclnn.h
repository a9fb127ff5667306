// Calls an aclnn operator as a program does, through the C interface alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "aclnn/acl_meta.h"
#include "cli/operator.h"

namespace pullback::cli {

/// One argument of a first phase. Its parameter's type picks the field.
struct CArgument {
  void* pointer = nullptr;
  int64_t integer = 0;
  double real = 0;

  template <class T>
  T as() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(pointer);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(real);
    } else {
      return static_cast<T>(integer);
    }
  }
};

struct Phases {
  std::function<aclnnStatus(std::span<const CArgument>)> first;
  aclnnStatus (*second)(void*, uint64_t, aclOpExecutor*, aclrtStream);
  std::vector<Kind> kinds;  ///< Of the first phase's parameters, where any pointer that is no other kind is an input.
};

/// Throws `InternalError` unless the signature lists the first phase's parameters in their order.
Operator entry_point(std::string name, Phases phases, Description description);

template <class T>
inline constexpr Kind kKindOf = std::is_same_v<T, const aclIntArray*> ? Kind::Integers
                                : std::is_same_v<T, const aclScalar*> ? Kind::Scalar
                                : std::is_same_v<T, bool>             ? Kind::Flag
                                : std::is_floating_point_v<T>         ? Kind::Real
                                : std::is_integral_v<T>               ? Kind::Integer
                                                                      : Kind::Input;

template <class... Parameters>
Phases phases_of(aclnnStatus (*first)(Parameters...), decltype(Phases::second) second) {
  const auto call = [first](std::span<const CArgument> arguments) {
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return first(arguments[kIndex].template as<Parameters>()...);
    }(std::index_sequence_for<Parameters...>());
  };
  return {call, second, {kKindOf<Parameters>...}};
}

}  // namespace pullback::cli
