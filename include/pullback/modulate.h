// The modulation family: operators that scale and shift each column of a batch of matrices.
//
// *Activations* are [..., L, D]. Those of one call share a dtype: float16, bfloat16, float32 or float64. The smaller
// tensors beside them are *coefficients*. Each is float16, bfloat16 or float32, whatever the others are, or float64 if
// the activations are. A backward operator computes only the gradients that are given, each with the shape and dtype
// of its input.
#pragma once

#include <optional>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback {

/// `y = x * (1 + scale) + shift`.
///
/// `scale` and `shift` are each [..., D] or [..., 1, D], repeat along L, and count as zero when absent.
struct ModulateArguments {
  Tensor x;
  std::optional<Tensor> scale = {};
  std::optional<Tensor> shift = {};
  Tensor y;
};

/// `grad_x = grad_y * (1 + scale)`, `grad_scale = sum over L of grad_y * x` and `grad_shift = sum over L of grad_y`.
struct ModulateBackwardArguments {
  Tensor grad_y;
  std::optional<Tensor> x = {};  ///< Needed for `grad_scale`.
  std::optional<Tensor> scale = {};
  std::optional<Tensor> shift = {};  ///< Checked if given, but never read.
  std::optional<Tensor> grad_x = {};
  std::optional<Tensor> grad_scale = {};
  std::optional<Tensor> grad_shift = {};
};

/// How `ada_norm` normalises each row of D elements.
enum class Normalization {
  Layer,  ///< `z = (x - mean) * rstd`, where `rstd = 1 / sqrt(mean((x - mean)^2) + eps)`.
  Rms,    ///< `z = x * rstd`, where `rstd = 1 / sqrt(mean(x^2) + eps)`. It has no `mean`.
};

/// `y = (z * weight + bias) * (1 + scale) + shift`, where `z` is `x` with each row normalised.
///
/// An absent `weight` counts as one, and any other absent coefficient as zero.
struct AdaNormArguments {
  Tensor x;
  std::optional<Tensor> scale = {};   ///< [..., D] or [..., 1, D]
  std::optional<Tensor> shift = {};   ///< [..., D] or [..., 1, D]
  std::optional<Tensor> weight = {};  ///< [D]
  std::optional<Tensor> bias = {};    ///< [D]
  Tensor y;
  std::optional<Tensor> mean = {};  ///< An output, [..., L] or [..., L, 1].
  std::optional<Tensor> rstd = {};  ///< An output, [..., L] or [..., L, 1].
  double eps = 1e-6;                ///< Finite and not negative.
  Normalization normalization = Normalization::Layer;
};

/// The gradients of `ada_norm`, in one pass over memory.
///
/// Without `rstd` and `mean`, the statistics are computed again from `x` and `eps`. That takes no more memory traffic
/// and is the more accurate way, because a saved mean is rounded. Statistics that are given are used as they are.
struct AdaNormBackwardArguments {
  Tensor grad_y;
  Tensor x;
  std::optional<Tensor> rstd = {};
  std::optional<Tensor> mean = {};  ///< With `Normalization::Layer`, given exactly if `rstd` is.
  std::optional<Tensor> scale = {};
  std::optional<Tensor> shift = {};  ///< Checked if given, but never read.
  std::optional<Tensor> weight = {};
  std::optional<Tensor> bias = {};
  std::optional<Tensor> grad_residual =
      {};  ///< An input that is added to `grad_x`: the gradient from other uses of `x`.
  std::optional<Tensor> grad_x = {};
  std::optional<Tensor> grad_scale = {};
  std::optional<Tensor> grad_shift = {};
  std::optional<Tensor> grad_weight = {};
  std::optional<Tensor> grad_bias = {};
  double eps = 1e-6;
  Normalization normalization = Normalization::Layer;
};

/// `y = x + gate * branch`.
struct GatedResidualArguments {
  Tensor x;
  Tensor gate;    ///< [..., D] or [..., 1, D]
  Tensor branch;  ///< An activation: the output of the block that `x` bypasses.
  Tensor y;
};

/// `grad_gate = sum over L of grad_y * branch` and `grad_branch = grad_y * gate`. The gradient of `x` is `grad_y`
/// itself, so there is nothing to compute for it.
struct GatedResidualBackwardArguments {
  Tensor grad_y;
  std::optional<Tensor> gate = {};    ///< Needed for `grad_branch`.
  std::optional<Tensor> branch = {};  ///< Needed for `grad_gate`.
  std::optional<Tensor> grad_gate = {};
  std::optional<Tensor> grad_branch = {};
};

PULLBACK_API Plan plan_modulate(const ModulateArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_modulate_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_ada_norm(const AdaNormArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_ada_norm_backward(const AdaNormBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_gated_residual(const GatedResidualArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_gated_residual_backward(const GatedResidualBackwardArguments& arguments,
                                               const Spelling& spelling = {});

inline void modulate(const ModulateArguments& arguments) { plan_modulate(arguments).run(); }
inline void modulate_backward(const ModulateBackwardArguments& arguments) { plan_modulate_backward(arguments).run(); }
inline void ada_norm(const AdaNormArguments& arguments) { plan_ada_norm(arguments).run(); }
inline void ada_norm_backward(const AdaNormBackwardArguments& arguments) { plan_ada_norm_backward(arguments).run(); }
inline void gated_residual(const GatedResidualArguments& arguments) { plan_gated_residual(arguments).run(); }
inline void gated_residual_backward(const GatedResidualBackwardArguments& arguments) {
  plan_gated_residual_backward(arguments).run();
}

}  // namespace pullback
