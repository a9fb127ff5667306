#include <utility>

#include "ops/mhc/npu.h"
#include "ops/mhc/pre.h"
#include "ops/mhc/sinkhorn.h"

namespace pullback::mhc::npu {
namespace {

constexpr int64_t kPaddedRow = 8;

// The same memory as a batch of `shape`'s leading axes, with `rank` more axes after them.
Matrices reshaped(Operand operand, Shape shape, Shape strides, size_t rank) {
  if (!operand) return {};
  operand.shape = std::move(shape);
  operand.strides = std::move(strides);
  return {operand, operand.rank() - rank};
}

// [..., N * N] as [..., N, N].
Matrices unflattened(const Layout& layout, const Operand& flat) {
  const int64_t n = layout.count();
  layout.check_coefficients(flat, {n * n});
  Shape strides = flat.strides;
  strides.insert(strides.end() - 1, n * strides.back());
  return reshaped(flat, batch_shape(flat, layout.batch_rank(), {n, n}), strides, 2);
}

Trace flat_trace(const Layout& layout, const Operand& matrices, const Operand& sums, int64_t iters) {
  const int64_t n = layout.count();
  const int64_t tokens = layout.tokens();
  const int64_t steps = 2 * iters;
  layout.check_parameter(matrices, {tokens * steps * n * kPaddedRow});
  layout.check_parameter(sums, {tokens * steps * kPaddedRow});
  const int64_t matrix_stride = matrices ? matrices.strides[0] : 0;
  const int64_t sum_stride = sums ? sums.strides[0] : 0;
  const int64_t matrix_step = n * kPaddedRow * matrix_stride;
  const int64_t sum_step = kPaddedRow * sum_stride;
  return {reshaped(matrices, {tokens, n, n}, {steps * matrix_step, kPaddedRow * matrix_stride, matrix_stride}, 2),
          reshaped(sums, {tokens, n}, {steps * sum_step, sum_stride}, 1), matrix_step, sum_step, kPaddedRow};
}

Trace stacked_trace(const Layout& layout, const Operand& matrices, const Operand& sums, int64_t iters) {
  if (!matrices || !sums) return {};
  const int64_t n = layout.count();
  const auto first_step = [&](const Operand& operand, std::initializer_list<int64_t> each) {
    const Shape shape = batch_shape(layout.streams(), layout.batch_rank(), each);
    Shape stacked = shape;
    stacked.insert(stacked.begin(), 2 * iters);
    layout.check_parameter(operand, stacked);
    return reshaped(operand, shape, {operand.strides.begin() + 1, operand.strides.end()}, each.size());
  };
  return {first_step(matrices, {n, n}), first_step(sums, {n}), matrices.strides[0], sums.strides[0], n};
}

}  // namespace

Plan plan_pre(const PreArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_pre", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base), planner.input("gamma", arguments.gamma)};
  const Operand& h_in = planner.output("h_in", arguments.h_in);
  const Operand& h_post = planner.output("h_post", arguments.h_post);
  const Operand& h_res = planner.output("h_res", arguments.h_res);
  const Operand& inv_rms = planner.output("inv_rms", arguments.inv_rms);
  const Operand& h_mix = planner.output("h_mix", arguments.h_mix);
  const Operand& h_pre = planner.output("h_pre", arguments.h_pre);

  const Layout layout(planner, x);
  const int64_t n = layout.count();
  const bool has_res = parameters.scale.shape != Shape{2};
  constexpr int64_t kPermutationsOfFour = 24;
  Parts parts = Parts::of_layer(layout);
  const bool has_permutations =
      has_res && n == 4 && parameters.fn.shape == Shape{2 * n + kPermutationsOfFour, n * layout.columns()};
  if (!has_res) parts = {n, n};
  if (has_permutations) parts = {n, n, 1, kPermutationsOfFour};
  parameters.check(layout, parts, has_res ? 3 : 2);
  layout.check_row(h_in);
  layout.check_coefficients(h_post, {n});
  if (has_permutations) {
    layout.check_coefficients(h_res, {kPermutationsOfFour});
  } else {
    layout.check_coefficients(h_res, {n, n});
  }
  layout.check_coefficients(inv_rms, {});
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(h_pre, {n});
  const auto saved = [&](const Operand& operand) { return layout.view(inv_rms && h_mix && h_pre ? operand : kAbsent); };
  return finish_pre(layout, parameters, h_in,
                    {.parts = parts,
                     .h_pre = saved(h_pre),
                     .h_post = layout.view(h_post),
                     .h_res = layout.view(h_res),
                     .h_mix = saved(h_mix),
                     .inv_rms = saved(inv_rms),
                     .sinkhorn = {.eps = arguments.eps},
                     .norm_eps = arguments.norm_eps,
                     .post_eps = has_res ? 0 : arguments.eps,
                     .clears_res = !has_res});
}

Plan plan_pre_backward(const PreBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_pre_backward", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& fn = planner.input("fn", arguments.fn);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& grad_h_in = planner.input("grad_h_in", arguments.grad_h_in);
  const Operand& grad_h_post = planner.input("grad_h_post", arguments.grad_h_post);
  const Operand& grad_h_res = planner.input("grad_h_res", arguments.grad_h_res);
  const Operand& inv_rms = planner.input("inv_rms", arguments.inv_rms);
  const Operand& h_mix = planner.input("h_mix", arguments.h_mix);
  const Operand& h_pre = planner.input("h_pre", arguments.h_pre);
  const Operand& h_post = planner.input("h_post", arguments.h_post);
  const Parameters parameters{fn, scale, kAbsent, planner.input("gamma", arguments.gamma)};
  const Operand& grad_residual = planner.input("grad_residual", arguments.grad_residual);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Parameters gradients{
      planner.output("grad_fn", arguments.grad_fn), planner.output("grad_scale", arguments.grad_scale),
      planner.output("grad_base", arguments.grad_base), planner.output("grad_gamma", arguments.grad_gamma)};

  const Layout layout(planner, x);
  const Parts parts = Parts::of_layer(layout);
  const int64_t n = layout.count();
  parameters.check(layout, parts, 3);
  layout.check_row(grad_h_in);
  for (const Operand* each : {&grad_h_post, &h_pre, &h_post}) layout.check_coefficients(*each, {n});
  layout.check_coefficients(grad_h_res, {n, n});
  layout.check_coefficients(inv_rms, {});
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_streams(grad_residual);
  layout.check_streams(grad_x);
  gradients.check(layout, parts, 3);
  return finish_pre_backward(layout, parameters, gradients, grad_h_in,
                             {.parts = parts,
                              .grad_h_post = layout.view(grad_h_post),
                              .grad_h_res = layout.view(grad_h_res),
                              .h_mix = layout.view(h_mix),
                              .inv_rms = layout.view(inv_rms),
                              .h_pre = layout.view(h_pre),
                              .h_post = layout.view(h_post),
                              .residual = layout.view(grad_residual),
                              .grad_x = layout.view(grad_x),
                              .sinkhorn = {.eps = arguments.eps}});
}

Plan plan_sinkhorn(const SinkhornArguments& arguments, const Spelling& spelling) {
  Planner planner("sinkhorn", spelling);
  const Operand& logits = planner.input("logits", arguments.logits);
  const Operand& y = planner.output("y", arguments.y);
  const Operand& matrices = planner.output("matrices", arguments.matrices);
  const Operand& sums = planner.output("sums", arguments.sums);

  const Layout layout = square_layout(planner, logits);
  layout.check_streams(y);
  return finish_sinkhorn(layout,
                         {.iters = arguments.iters,
                          .eps = arguments.eps,
                          .trace = flat_trace(layout, matrices, sums, arguments.iters),
                          .takes_minus_infinity = false},
                         layout.view(logits), {}, layout.view(y));
}

Plan plan_sinkhorn_backward(const SinkhornBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("sinkhorn_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& matrices = planner.input("matrices", arguments.matrices);
  const Operand& sums = planner.input("sums", arguments.sums);
  const Operand& grad_logits = planner.output("grad_logits", arguments.grad_logits);

  const Layout layout = square_layout(planner, grad_y);
  layout.check_streams(grad_logits);
  const int64_t each = std::max<int64_t>(2 * layout.tokens() * kPaddedRow, 1);
  const int64_t iters = sums.elements / each;
  if (sums.elements % each != 0 || iters < 1 || iters > kMaxIterations) {
    planner.refuse("{} has shape {} but must have {} elements for each of 1 to {} iterations, since {} has shape {}",
                   sums.name, sums.shape, each, kMaxIterations, grad_y.name, grad_y.shape);
  }
  return finish_sinkhorn(layout, {.iters = iters, .trace = flat_trace(layout, matrices, sums, iters)}, {},
                         layout.view(grad_y), layout.view(grad_logits));
}

Plan plan_pre_sinkhorn(const PreSinkhornArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_pre", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base)};
  const Operand& h_in = planner.output("h_in", arguments.h_in);
  const Operand& h_post = planner.output("h_post", arguments.h_post);
  const Operand& h_res = planner.output("h_res", arguments.h_res);
  const Operand& h_pre = planner.output("h_pre", arguments.h_pre);
  const Operand& h_mix = planner.output("h_mix", arguments.h_mix);
  const Operand& inv_rms = planner.output("inv_rms", arguments.inv_rms);
  const Operand& sums = planner.output("sums", arguments.sums);
  const Operand& matrices = planner.output("matrices", arguments.matrices);

  const Layout layout(planner, x);
  const Parts parts = Parts::of_layer(layout);
  parameters.check(layout, parts, 3);
  layout.check_row(h_in);
  layout.check_coefficients(h_post, {layout.count()});
  layout.check_coefficients(h_pre, {layout.count()});
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(inv_rms, {1});
  return finish_pre(layout, parameters, h_in,
                    {.parts = parts,
                     .h_pre = layout.view(h_pre),
                     .h_post = layout.view(h_post),
                     .h_res = unflattened(layout, h_res),
                     .h_mix = layout.view(h_mix),
                     .inv_rms = layout.view(inv_rms),
                     .sinkhorn = {.iters = arguments.iters,
                                  .eps = arguments.eps,
                                  .trace = stacked_trace(layout, matrices, sums, arguments.iters),
                                  .takes_minus_infinity = false},
                     .norm_eps = arguments.norm_eps});
}

Plan plan_pre_sinkhorn_backward(const PreSinkhornBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_pre_backward", spelling);
  const Operand& grad_h_in = planner.input("grad_h_in", arguments.grad_h_in);
  const Operand& grad_h_post = planner.input("grad_h_post", arguments.grad_h_post);
  const Operand& grad_h_res = planner.input("grad_h_res", arguments.grad_h_res);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base)};
  const Operand& h_pre = planner.input("h_pre", arguments.h_pre);
  const Operand& h_mix = planner.input("h_mix", arguments.h_mix);
  const Operand& inv_rms = planner.input("inv_rms", arguments.inv_rms);
  const Operand& sums = planner.input("sums", arguments.sums);
  const Operand& matrices = planner.input("matrices", arguments.matrices);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Parameters gradients{planner.output("grad_fn", arguments.grad_fn),
                             planner.output("grad_scale", arguments.grad_scale),
                             planner.output("grad_base", arguments.grad_base)};

  const Layout layout(planner, x);
  const Parts parts = Parts::of_layer(layout);
  const int64_t n = layout.count();
  parameters.check(layout, parts, 3);
  layout.check_row(grad_h_in);
  layout.check_coefficients(grad_h_post, {n});
  const bool is_flat = grad_h_res.rank() < x.rank();
  if (!is_flat) layout.check_coefficients(grad_h_res, {n, n});
  layout.check_coefficients(h_pre, {n});
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(inv_rms, {1});
  layout.check_streams(grad_x);
  gradients.check(layout, parts, 3);
  return finish_pre_backward(layout, parameters, gradients, grad_h_in,
                             {.parts = parts,
                              .grad_h_post = layout.view(grad_h_post),
                              .grad_h_res = is_flat ? unflattened(layout, grad_h_res) : layout.view(grad_h_res),
                              .h_mix = layout.view(h_mix),
                              .inv_rms = layout.view(inv_rms),
                              .h_pre = layout.view(h_pre),
                              .grad_x = layout.view(grad_x),
                              .sinkhorn = {.iters = arguments.iters,
                                           .eps = arguments.eps,
                                           .trace = stacked_trace(layout, matrices, sums, arguments.iters)}});
}

}  // namespace pullback::mhc::npu
