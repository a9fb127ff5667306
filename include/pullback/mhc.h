// Manifold-constrained hyper-connections (mHC) widen a model's residual into N streams of D values for each token:
//
//     x = mhc_expand(embedding)
//     for each block:  h_in, h_post, h_res = mhc_pre(x);  x = mhc_post(x, h_res, block(h_in), h_post)
//     result = mhc_head(x)
//
// Tensors with an axis D that belong to a token share one dtype: float16, bfloat16, float32 or float64. Parameters and
// coefficients are float32, or float64 if the streams are. A backward operator computes only the gradients that are
// given, and each has the shape and dtype of its input.
#pragma once

#include <cstdint>
#include <optional>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback {

/// Copies each token into N streams: `y[i] = x`.
struct MhcExpandArguments {
  Tensor x;  ///< [..., D]
  Tensor y;  ///< [..., N, D], which gives N.
};

/// `grad_x = sum over i of grad_y[i]`.
struct MhcExpandBackwardArguments {
  Tensor grad_y;
  Tensor grad_x;
};

/// Brings square matrices close to doubly stochastic ones. It starts from the softmax of each row, plus `eps`, and
/// divides by the column sums plus `eps`. Then, `iters - 1` times, it divides likewise by the row sums and the column
/// sums. Both tensors have one dtype, which may be any of the four.
struct SinkhornArguments {
  Tensor logits;       ///< [..., N, N]
  Tensor y;            ///< [..., N, N]
  int64_t iters = 20;  ///< 1 to 10000.
  double eps = 1e-6;
};

/// The gradient of the iterations that `sinkhorn` runs, which are repeated here, and not that of their limit.
struct SinkhornBackwardArguments {
  Tensor grad_y;
  Tensor logits;
  Tensor grad_logits;
  int64_t iters = 20;
  double eps = 1e-6;
};

/// The step that precedes a block. With Q = N (N + 2), and `v` a token's `x` flattened:
///
///     inv_rms = 1 / sqrt(mean(v * v) + norm_eps)
///     h_mix   = fn . (v * gamma)
///     z       = scale * h_mix * inv_rms + base      in parts of N, N and N * N, with one scale for each
///     h_in    = sum over i of (sigmoid(z_pre[i]) + eps) * x[i]
///     h_post  = 2 * sigmoid(z_post)
///     h_res   = sinkhorn(z_res, iters, eps)
struct MhcPreArguments {
  Tensor x;                            ///< [..., N, D]
  Tensor fn;                           ///< [Q, N * D]
  Tensor scale;                        ///< [3]
  Tensor base;                         ///< [Q]
  std::optional<Tensor> gamma = {};    ///< [N, D], a parameter that counts as ones when absent.
  Tensor h_in;                         ///< [..., D]: the block's input.
  Tensor h_post;                       ///< [..., N]
  Tensor h_res;                        ///< [..., N, N]
  std::optional<Tensor> h_mix = {};    ///< [..., Q], for the backward pass.
  std::optional<Tensor> inv_rms = {};  ///< [...], for the backward pass.
  int64_t iters = 20;                  ///< 0 to 10000. With 0, `h_res` is `z_res` itself.
  double eps = 1e-6;
  double norm_eps = 1e-6;
};

/// The gradients of `mhc_pre`. An absent `grad_h_in`, `grad_h_post` or `grad_h_res` counts as zero.
///
/// In a layer `x` also feeds `mhc_post`, and that share of its gradient can be added here, which saves a pass over
/// memory. Give it as `grad_residual`. Better still, do not ask `mhc_post_backward` for it: give that operator's
/// `grad_y` as `grad_residual`, and its `h_res` too.
struct MhcPreBackwardArguments {
  std::optional<Tensor> grad_h_in = {};
  std::optional<Tensor> grad_h_post = {};
  std::optional<Tensor> grad_h_res = {};
  Tensor x;
  Tensor fn;
  Tensor scale;
  Tensor base;
  std::optional<Tensor> gamma = {};  ///< Needed for `grad_gamma`.
  Tensor h_mix;
  Tensor inv_rms;
  std::optional<Tensor> grad_residual = {};  ///< [..., N, D], added to `grad_x`.
  std::optional<Tensor> h_res = {};  ///< If given, `grad_x[i]` gains `sum over j of h_res[i, j] * grad_residual[j]`.
  std::optional<Tensor> grad_x = {};
  std::optional<Tensor> grad_fn = {};
  std::optional<Tensor> grad_scale = {};
  std::optional<Tensor> grad_base = {};
  std::optional<Tensor> grad_gamma = {};
  int64_t iters = 20;
  double eps = 1e-6;
};

/// The step that follows a block. For each token,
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

/// Folds the streams into one, as `mhc_pre` makes `h_in`:
/// `y = sum over i of (sigmoid(scale * h_mix[i] * inv_rms + base[i]) + eps) * x[i]`.
struct MhcHeadArguments {
  Tensor x;                            ///< [..., N, D]
  Tensor fn;                           ///< [N, N * D]
  Tensor scale;                        ///< [1]
  Tensor base;                         ///< [N]
  Tensor y;                            ///< [..., D]
  std::optional<Tensor> h_mix = {};    ///< [..., N], for the backward pass.
  std::optional<Tensor> inv_rms = {};  ///< [...], for the backward pass.
  double eps = 1e-6;
  double norm_eps = 1e-6;
};

/// The gradients of `mhc_head`.
struct MhcHeadBackwardArguments {
  Tensor grad_y;
  Tensor x;
  Tensor fn;
  Tensor scale;
  Tensor base;
  Tensor h_mix;
  Tensor inv_rms;
  std::optional<Tensor> grad_x = {};
  std::optional<Tensor> grad_fn = {};
  std::optional<Tensor> grad_scale = {};
  std::optional<Tensor> grad_base = {};
  double eps = 1e-6;
};

PULLBACK_API Plan plan_mhc_expand(const MhcExpandArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_expand_backward(const MhcExpandBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_sinkhorn(const SinkhornArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_sinkhorn_backward(const SinkhornBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_pre(const MhcPreArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_pre_backward(const MhcPreBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_post(const MhcPostArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_post_backward(const MhcPostBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_head(const MhcHeadArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_mhc_head_backward(const MhcHeadBackwardArguments& arguments, const Spelling& spelling = {});

inline void mhc_expand(const MhcExpandArguments& arguments) { plan_mhc_expand(arguments).run(); }
inline void mhc_expand_backward(const MhcExpandBackwardArguments& arguments) {
  plan_mhc_expand_backward(arguments).run();
}
inline void sinkhorn(const SinkhornArguments& arguments) { plan_sinkhorn(arguments).run(); }
inline void sinkhorn_backward(const SinkhornBackwardArguments& arguments) { plan_sinkhorn_backward(arguments).run(); }
inline void mhc_pre(const MhcPreArguments& arguments) { plan_mhc_pre(arguments).run(); }
inline void mhc_pre_backward(const MhcPreBackwardArguments& arguments) { plan_mhc_pre_backward(arguments).run(); }
inline void mhc_post(const MhcPostArguments& arguments) { plan_mhc_post(arguments).run(); }
inline void mhc_post_backward(const MhcPostBackwardArguments& arguments) { plan_mhc_post_backward(arguments).run(); }
inline void mhc_head(const MhcHeadArguments& arguments) { plan_mhc_head(arguments).run(); }
inline void mhc_head_backward(const MhcHeadBackwardArguments& arguments) { plan_mhc_head_backward(arguments).run(); }

}  // namespace pullback
