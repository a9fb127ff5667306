#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback {

/// What the new elements hold. The examples pad `a b c` by two on each side.
enum class PadMode {
  Constant,   ///< `0 0 a b c 0 0`
  Replicate,  ///< `a a a b c c c`. Pads first and crops afterwards.
  Reflect,    ///< `c b a b c b a`. Pads first and crops afterwards.
  Circular,   ///< `b c a b c a b`. Crops first and wraps what is left.
};

/// Pads the last axes of `x`, of any dtype.
struct PadArguments {
  Tensor x;
  std::vector<int64_t> pads;  ///< (left, right) pairs, the last axis first. A negative amount crops.
  PadMode mode = PadMode::Constant;
  std::optional<Tensor> value = {};  ///< For `Constant`: one element of `x`'s dtype, in place of zero.
  Tensor y;
};

/// Each element of `grad_x` is the sum of `grad_y` over its copies, and zero if it has none. The dtype is float16,
/// bfloat16, float32, float64 or complex.
struct PadBackwardArguments {
  Tensor grad_y;
  std::vector<int64_t> pads;
  PadMode mode = PadMode::Constant;
  Tensor grad_x;
};

/// The shape of `y`. Throws `InvalidArgument` if the pads do not fit `shape`.
PULLBACK_API Shape padded_shape(const Shape& shape, const std::vector<int64_t>& pads, PadMode mode,
                                const Spelling& spelling = {});

PULLBACK_API Plan plan_pad(const PadArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_pad_backward(const PadBackwardArguments& arguments, const Spelling& spelling = {});

inline void pad(const PadArguments& arguments) { plan_pad(arguments).run(); }
inline void pad_backward(const PadBackwardArguments& arguments) { plan_pad_backward(arguments).run(); }

}  // namespace pullback
