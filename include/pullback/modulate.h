#pragma once

#include <optional>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback {

/// `y = x * (1 + scale) + shift`.
///
/// `x` and `y` are [..., L, D]. `scale` and `shift` are each [..., D] or [..., 1, D], repeat along L, and count as zero
/// when absent. All share one dtype: float16, bfloat16, float32 or float64.
struct ModulateArguments {
  Tensor x;
  std::optional<Tensor> scale = {};
  std::optional<Tensor> shift = {};
  Tensor y;
};

/// What `modulate_backward` multiplies `grad_y` by. Without a scale it is 1 either way.
enum class ModulateFactor {
  OnePlusScale,  ///< The true gradient of `modulate`.
  Scale,         ///< The gradient of `x * scale + shift`, which is the published formula of `aclnnModulateBackward`.
};

/// `grad_x = grad_y * (1 + scale)`, `grad_scale = sum over L of grad_y * x` and `grad_shift = sum over L of grad_y`.
///
/// Only the gradients that are given are computed. Each is shaped like its input.
struct ModulateBackwardArguments {
  Tensor grad_y;
  std::optional<Tensor> x = {};  ///< Needed for `grad_scale`.
  std::optional<Tensor> scale = {};
  std::optional<Tensor> shift = {};  ///< Checked if given, but never read.
  std::optional<Tensor> grad_x = {};
  std::optional<Tensor> grad_scale = {};
  std::optional<Tensor> grad_shift = {};
  ModulateFactor factor = ModulateFactor::OnePlusScale;
};

PULLBACK_API Plan plan_modulate(const ModulateArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_modulate_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling = {});

inline void modulate(const ModulateArguments& arguments) { plan_modulate(arguments).run(); }
inline void modulate_backward(const ModulateBackwardArguments& arguments) { plan_modulate_backward(arguments).run(); }

}  // namespace pullback
