#pragma once

#include <optional>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback {

/// The step of manifold-constrained hyper-connections that follows a block. For each token,
/// `y[j] = sum over i of h_res[i, j] * x[i], plus h_post[j] * h_out`; mind that `h_res` is applied transposed.
///
/// `x`, `h_out` and `y` share one dtype: float16, bfloat16, float32 or float64. The coefficients `h_res` and `h_post`
/// are float32, or float64 if the rest is. Without `h_out` and `h_post`, the streams are only mixed.
struct MhcPostArguments {
  Tensor x;                           ///< [..., N, D]: N streams for each token.
  Tensor h_res;                       ///< [..., N, N]
  std::optional<Tensor> h_out = {};   ///< [..., D]: the block's output.
  std::optional<Tensor> h_post = {};  ///< [..., N]
  Tensor y;                           ///< [..., N, D]
};

/// The gradients of `mhc_post`, in one pass over memory. Only those that are given are computed. Each has the shape
/// and dtype of its input.
struct MhcPostBackwardArguments {
  Tensor grad_y;
  std::optional<Tensor> x = {};       ///< Needed for `grad_h_res`.
  std::optional<Tensor> h_res = {};   ///< Needed for `grad_x`.
  std::optional<Tensor> h_out = {};   ///< Needed for `grad_h_post`.
  std::optional<Tensor> h_post = {};  ///< Needed for `grad_h_out`.
  std::optional<Tensor> grad_x = {};
  std::optional<Tensor> grad_h_res = {};
  std::optional<Tensor> grad_h_out = {};
  std::optional<Tensor> grad_h_post = {};
};

PULLBACK_API Plan plan_mhc_post(const MhcPostArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_post_backward(const MhcPostBackwardArguments& arguments, const Spelling& spelling = {});

inline void mhc_post(const MhcPostArguments& arguments) { plan_mhc_post(arguments).run(); }
inline void mhc_post_backward(const MhcPostBackwardArguments& arguments) { plan_mhc_post_backward(arguments).run(); }

}  // namespace pullback
