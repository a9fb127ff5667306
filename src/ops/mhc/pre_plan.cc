#include "ops/mhc/pre.h"
#include "pullback/mhc.h"

namespace pullback {
namespace mhc {

Parts Parts::of_head(const Layout& layout) {
  layout.require_at_most(kMaxStreams);
  if (layout.columns() > kMaxTensorBytes / std::max<int64_t>(layout.count(), 1)) {
    layout.planner().refuse("{} has shape {} but a token may have 2^48 elements at most", layout.streams().name,
                            layout.streams().shape);
  }
  return {.pre = layout.count()};
}

Parts Parts::of_layer(const Layout& layout) {
  const int64_t n = of_head(layout).pre;
  return {n, n, n, n};
}

void Parameters::check(const Layout& layout, const Parts& parts, int64_t scales) const {
  layout.check_parameter(fn, {parts.outputs(), layout.count() * layout.columns()});
  if (scale && scale.shape != Shape{scales}) {
    layout.planner().refuse("{} has shape {} but must be [{}]", scale.name, scale.shape, scales);
  }
  layout.check_parameter(scale, {scales});
  layout.check_parameter(base, {parts.outputs()});
  layout.check_parameter(gamma, {layout.count(), layout.columns()});
}

Projection Parameters::projection(const Layout& layout, const Parts& parts) const {
  return {.x = layout.view(layout.streams()),
          .fn = {fn, 0},
          .gamma = {gamma, 0},
          .dtype = layout.streams().dtype,
          .streams = layout.count(),
          .columns = layout.columns(),
          .outputs = parts.outputs(),
          .element_size = layout.streams().element_size,
          .token_step = layout.token_step()};
}

}  // namespace mhc

using mhc::Layout;
using mhc::Parameters;
using mhc::Parts;

Plan plan_mhc_pre(const MhcPreArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_pre", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base), planner.input("gamma", arguments.gamma)};
  const Operand& h_in = planner.output("h_in", arguments.h_in);
  const Operand& h_post = planner.output("h_post", arguments.h_post);
  const Operand& h_res = planner.output("h_res", arguments.h_res);
  const Operand& h_mix = planner.output("h_mix", arguments.h_mix);
  const Operand& inv_rms = planner.output("inv_rms", arguments.inv_rms);

  const Layout layout(planner, x);
  const Parts parts = Parts::of_layer(layout);
  parameters.check(layout, parts, 3);
  layout.check_row(h_in);
  layout.check_coefficients(h_post, {parts.post});
  layout.check_coefficients(h_res, {parts.res_rows, parts.res_columns});
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(inv_rms, {});
  return finish_pre(layout, parameters, h_in,
                    {.parts = parts,
                     .h_post = layout.view(h_post),
                     .h_res = layout.view(h_res),
                     .h_mix = layout.view(h_mix),
                     .inv_rms = layout.view(inv_rms),
                     .sinkhorn = {.iters = arguments.iters, .eps = arguments.eps},
                     .norm_eps = arguments.norm_eps});
}

Plan plan_mhc_pre_backward(const MhcPreBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_pre_backward", spelling);
  const Operand& grad_h_in = planner.input("grad_h_in", arguments.grad_h_in);
  const Operand& grad_h_post = planner.input("grad_h_post", arguments.grad_h_post);
  const Operand& grad_h_res = planner.input("grad_h_res", arguments.grad_h_res);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base), planner.input("gamma", arguments.gamma)};
  const Operand& h_mix = planner.input("h_mix", arguments.h_mix);
  const Operand& inv_rms = planner.input("inv_rms", arguments.inv_rms);
  const Operand& grad_residual = planner.input("grad_residual", arguments.grad_residual);
  const Operand& h_res = planner.input("h_res", arguments.h_res);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Parameters gradients{
      planner.output("grad_fn", arguments.grad_fn), planner.output("grad_scale", arguments.grad_scale),
      planner.output("grad_base", arguments.grad_base), planner.output("grad_gamma", arguments.grad_gamma)};

  const Layout layout(planner, x);
  const Parts parts = Parts::of_layer(layout);
  parameters.check(layout, parts, 3);
  layout.check_row(grad_h_in);
  layout.check_coefficients(grad_h_post, {parts.post});
  layout.check_coefficients(grad_h_res, {parts.res_rows, parts.res_columns});
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(inv_rms, {});
  layout.check_streams(grad_residual);
  layout.check_coefficients(h_res, {parts.res_rows, parts.res_columns});
  planner.require_with(h_res, grad_residual);
  layout.check_streams(grad_x);
  gradients.check(layout, parts, 3);
  return finish_pre_backward(layout, parameters, gradients, grad_h_in,
                             {.parts = parts,
                              .grad_h_post = layout.view(grad_h_post),
                              .grad_h_res = layout.view(grad_h_res),
                              .h_mix = layout.view(h_mix),
                              .inv_rms = layout.view(inv_rms),
                              .residual = layout.view(grad_residual),
                              .h_res = layout.view(h_res),
                              .grad_x = layout.view(grad_x),
                              .sinkhorn = {.iters = arguments.iters, .eps = arguments.eps}});
}

Plan plan_mhc_head(const MhcHeadArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_head", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base)};
  const Operand& y = planner.output("y", arguments.y);
  const Operand& h_mix = planner.output("h_mix", arguments.h_mix);
  const Operand& inv_rms = planner.output("inv_rms", arguments.inv_rms);

  const Layout layout(planner, x);
  const Parts parts = Parts::of_head(layout);
  parameters.check(layout, parts, 1);
  layout.check_row(y);
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(inv_rms, {});
  return finish_pre(layout, parameters, y,
                    {.parts = parts,
                     .h_mix = layout.view(h_mix),
                     .inv_rms = layout.view(inv_rms),
                     .sinkhorn = {.eps = arguments.eps},
                     .norm_eps = arguments.norm_eps});
}

Plan plan_mhc_head_backward(const MhcHeadBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_head_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& x = planner.input("x", arguments.x);
  const Parameters parameters{planner.input("fn", arguments.fn), planner.input("scale", arguments.scale),
                              planner.input("base", arguments.base)};
  const Operand& h_mix = planner.input("h_mix", arguments.h_mix);
  const Operand& inv_rms = planner.input("inv_rms", arguments.inv_rms);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Parameters gradients{planner.output("grad_fn", arguments.grad_fn),
                             planner.output("grad_scale", arguments.grad_scale),
                             planner.output("grad_base", arguments.grad_base)};

  const Layout layout(planner, x);
  const Parts parts = Parts::of_head(layout);
  parameters.check(layout, parts, 1);
  layout.check_row(grad_y);
  layout.check_coefficients(h_mix, {parts.outputs()});
  layout.check_coefficients(inv_rms, {});
  layout.check_streams(grad_x);
  gradients.check(layout, parts, 1);
  return finish_pre_backward(layout, parameters, gradients, grad_y,
                             {.parts = parts,
                              .h_mix = layout.view(h_mix),
                              .inv_rms = layout.view(inv_rms),
                              .grad_x = layout.view(grad_x),
                              .sinkhorn = {.eps = arguments.eps}});
}

}  // namespace pullback
