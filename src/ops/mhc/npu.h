// The forms that the aclnn entry points give to pre and Sinkhorn. They run the same kernels, but save more for the
// backward pass, in layouts of their own, and the backward pass trusts what was saved. This header is not installed.
//
// Fields are in the order of the prototypes.
#pragma once

#include <cstdint>
#include <optional>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback::mhc::npu {

/// `h_res` is not normalised. With two scales there are no logits for it, and `h_post` gains `eps`. With four streams
/// it may also be [..., 24]. The last three outputs are written only if all are given.
struct PreArguments {
  Tensor x, fn, scale, base;
  std::optional<Tensor> gamma;
  Tensor h_in, h_post;
  std::optional<Tensor> h_res, inv_rms, h_mix, h_pre;
  double eps, norm_eps;
};

struct PreBackwardArguments {
  Tensor x, fn, scale, grad_h_in, grad_h_post, grad_h_res, inv_rms, h_mix, h_pre, h_post;
  std::optional<Tensor> gamma, grad_residual;
  Tensor grad_x, grad_fn, grad_scale, grad_base;
  std::optional<Tensor> grad_gamma;
  double eps;
};

/// `matrices` and `sums` are flat forms of [tokens, 2 * iters, N, 8] and [tokens, 2 * iters, 8].
struct SinkhornArguments {
  Tensor logits, y;
  std::optional<Tensor> matrices, sums;
  int64_t iters;
  double eps;
};

struct SinkhornBackwardArguments {
  Tensor grad_y, matrices, sums, grad_logits;
};

/// `h_res` is [..., N * N] and `inv_rms` [..., 1]. `sums` is [2 * iters, ..., N] and `matrices` [2 * iters, ..., N, N].
struct PreSinkhornArguments {
  Tensor x, fn, scale, base, h_in, h_post, h_res;
  std::optional<Tensor> h_pre, h_mix, inv_rms, sums, matrices;
  int64_t iters;
  double eps, norm_eps;
};

/// `grad_h_res` is [..., N * N] or [..., N, N].
struct PreSinkhornBackwardArguments {
  Tensor grad_h_in, grad_h_post, grad_h_res, x, fn, scale, base, h_pre, h_mix, inv_rms, sums, matrices;
  Tensor grad_x, grad_fn, grad_scale, grad_base;
  int64_t iters;
  double eps;
};

inline constexpr int64_t kMaxIterations = 100;

Plan plan_pre(const PreArguments& arguments, const Spelling& spelling);
Plan plan_pre_backward(const PreBackwardArguments& arguments, const Spelling& spelling);
Plan plan_sinkhorn(const SinkhornArguments& arguments, const Spelling& spelling);
Plan plan_sinkhorn_backward(const SinkhornBackwardArguments& arguments, const Spelling& spelling);
Plan plan_pre_sinkhorn(const PreSinkhornArguments& arguments, const Spelling& spelling);
Plan plan_pre_sinkhorn_backward(const PreSinkhornBackwardArguments& arguments, const Spelling& spelling);

}  // namespace pullback::mhc::npu
