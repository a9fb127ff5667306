#pragma once

#include <cstdint>
#include <type_traits>

#include "core/planner.h"
#include "pullback/dtype.h"

namespace pullback {

/// The type in which arithmetic on `T` is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType wide_dtype(DType dtype) { return dtype == DType::Float64 ? DType::Float64 : DType::Float32; }
constexpr int64_t wide_size(DType dtype) { return dtype == DType::Float64 ? 8 : 4; }

/// No target's `Pack` has more elements, so plans round scratch rows up to it.
inline constexpr int64_t kWidestPack = 32;

inline void require_float(const Planner& planner, const Operand& operand) {
  planner.require_dtype(operand, {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64});
}

}  // namespace pullback

/// `function<T>` for the C++ type of a dtype that passes `require_float`. This is a macro because a generic lambda
/// would have to be compiled for each vector target too.
// NOLINTBEGIN(bugprone-macro-parentheses): the name of a template cannot stand in them.
#define PULLBACK_FOR_FLOAT(dtype, function)             \
  ((dtype) == DType::Float16    ? &(function<Float16>)  \
   : (dtype) == DType::BFloat16 ? &(function<BFloat16>) \
   : (dtype) == DType::Float32  ? &(function<float>)    \
                                : &(function<double>))
// NOLINTEND(bugprone-macro-parentheses)
