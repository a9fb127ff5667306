#include <cmath>

#include "core/planner.h"
#include "ops/modulate/job.h"
#include "ops/modulate/npu.h"
#include "pullback/modulate.h"

namespace pullback {
namespace {

/// Returns the number of batch axes.
size_t check_rows(const Planner& planner, const Operand& x) {
  require_float(planner, x);
  if (x.rank() < 2) planner.refuse("{} has shape {} but must be [..., L, D]", x.name, x.shape);
  return x.rank() - 2;
}

void check_coefficient(const Planner& planner, const Operand& operand, const Shape& shape, const Operand& x) {
  if (x.dtype == DType::Float64) {
    planner.require_same_dtype(operand, x);
  } else {
    planner.require_dtype(operand, {DType::Float16, DType::BFloat16, DType::Float32});
  }
  planner.require_shape(operand, shape, x);
}

void check_per_column(const Planner& planner, const Operand& operand, const Operand& x) {
  if (!operand) return;
  Shape shape = batch_shape(x, x.rank() - 2, {1, x.shape.back()});
  if (operand.rank() != x.rank()) shape.erase(shape.end() - 2);
  check_coefficient(planner, operand, shape, x);
}

void check_per_row(const Planner& planner, const Operand& operand, const Operand& x) {
  if (!operand) return;
  Shape shape = batch_shape(x, x.rank() - 1, {1});
  if (operand.rank() != x.rank()) shape.pop_back();
  check_coefficient(planner, operand, shape, x);
}

void check_shared(const Planner& planner, const Operand& operand, const Operand& x) {
  if (operand) check_coefficient(planner, operand, {x.shape.back()}, x);
}

ModulateJob::Norm check_norm(const Planner& planner, Normalization kind, double eps, const Operand& mean,
                             const Operand& rstd, const Operand& x) {
  if (kind != Normalization::Layer && kind != Normalization::Rms) {
    planner.refuse("{} is {} but must be Layer or Rms", planner.spell("normalization"), static_cast<int>(kind));
  }
  if (!std::isfinite(eps) || eps < 0) {
    planner.refuse("{} is {} but must be finite and not negative", planner.spell("eps"), eps);
  }
  if (mean && kind == Normalization::Rms) planner.refuse("{} is given, but an RMS norm has none", mean.name);
  check_per_row(planner, mean, x);
  check_per_row(planner, rstd, x);
  return {.kind = kind,
          .eps = eps,
          .is_backward = !rstd.is_output,
          .mean = {mean, x.rank() - 2},
          .rstd = {rstd, x.rank() - 2}};
}

Plan plan_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling, float scale_offset) {
  Planner planner("modulate_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& shift = planner.input("shift", arguments.shift);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Operand& grad_scale = planner.output("grad_scale", arguments.grad_scale);
  const Operand& grad_shift = planner.output("grad_shift", arguments.grad_shift);

  const size_t batch_rank = check_rows(planner, grad_y);
  planner.require_like(x, grad_y);
  planner.require_like(grad_x, grad_y);
  for (const Operand* operand : {&scale, &shift, &grad_scale, &grad_shift}) check_per_column(planner, *operand, grad_y);
  planner.require_like(grad_scale, scale);
  planner.require_like(grad_shift, shift);
  planner.require_with(grad_scale, x);

  return plan_job(planner, grad_y,
                  {.source = {grad_y, batch_rank},
                   .partner = grad_scale ? Matrices(x, batch_rank) : Matrices(),
                   .result = {grad_x, batch_rank},
                   .scale = {scale, batch_rank},
                   .grad_scale = {grad_scale, batch_rank},
                   .grad_shift = {grad_shift, batch_rank},
                   .scale_offset = scale_offset});
}

}  // namespace

Plan plan_modulate(const ModulateArguments& arguments, const Spelling& spelling) {
  Planner planner("modulate", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& shift = planner.input("shift", arguments.shift);
  const Operand& y = planner.output("y", arguments.y);

  const size_t batch_rank = check_rows(planner, x);
  check_per_column(planner, scale, x);
  check_per_column(planner, shift, x);
  planner.require_like(y, x);

  return plan_job(planner, x,
                  {.source = {x, batch_rank},
                   .result = {y, batch_rank},
                   .scale = {scale, batch_rank},
                   .shift = {shift, batch_rank}});
}

Plan plan_modulate_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling) {
  return plan_backward(arguments, spelling, 1);
}

Plan plan_npu_modulate_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling) {
  return plan_backward(arguments, spelling, 0);
}

Plan plan_ada_norm(const AdaNormArguments& arguments, const Spelling& spelling) {
  Planner planner("ada_norm", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& shift = planner.input("shift", arguments.shift);
  const Operand& weight = planner.input("weight", arguments.weight);
  const Operand& bias = planner.input("bias", arguments.bias);
  const Operand& y = planner.output("y", arguments.y);
  const Operand& mean = planner.output("mean", arguments.mean);
  const Operand& rstd = planner.output("rstd", arguments.rstd);

  const size_t batch_rank = check_rows(planner, x);
  for (const Operand* operand : {&scale, &shift}) check_per_column(planner, *operand, x);
  for (const Operand* operand : {&weight, &bias}) check_shared(planner, *operand, x);
  planner.require_like(y, x);

  return plan_job(planner, x,
                  {.source = {x, batch_rank},
                   .result = {y, batch_rank},
                   .scale = {scale, batch_rank},
                   .shift = {shift, batch_rank},
                   .weight = {weight, 0},
                   .bias = {bias, 0},
                   .norm = check_norm(planner, arguments.normalization, arguments.eps, mean, rstd, x)});
}

Plan plan_ada_norm_backward(const AdaNormBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("ada_norm_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& rstd = planner.input("rstd", arguments.rstd);
  const Operand& mean = planner.input("mean", arguments.mean);
  const Operand& scale = planner.input("scale", arguments.scale);
  const Operand& shift = planner.input("shift", arguments.shift);
  const Operand& weight = planner.input("weight", arguments.weight);
  const Operand& bias = planner.input("bias", arguments.bias);
  const Operand& grad_residual = planner.input("grad_residual", arguments.grad_residual);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  const Operand& grad_scale = planner.output("grad_scale", arguments.grad_scale);
  const Operand& grad_shift = planner.output("grad_shift", arguments.grad_shift);
  const Operand& grad_weight = planner.output("grad_weight", arguments.grad_weight);
  const Operand& grad_bias = planner.output("grad_bias", arguments.grad_bias);

  const size_t batch_rank = check_rows(planner, x);
  for (const Operand* operand : {&grad_y, &grad_residual, &grad_x}) planner.require_like(*operand, x);
  for (const Operand* operand : {&scale, &shift, &grad_scale, &grad_shift}) check_per_column(planner, *operand, x);
  for (const Operand* operand : {&weight, &bias, &grad_weight, &grad_bias}) check_shared(planner, *operand, x);
  planner.require_like(grad_scale, scale);
  planner.require_like(grad_shift, shift);
  planner.require_like(grad_weight, weight);
  planner.require_like(grad_bias, bias);
  const ModulateJob::Norm norm = check_norm(planner, arguments.normalization, arguments.eps, mean, rstd, x);
  planner.require_with(mean, rstd);
  if (norm.kind == Normalization::Layer) planner.require_with(rstd, mean);

  return plan_job(planner, x,
                  {.source = {grad_y, batch_rank},
                   .partner = {x, batch_rank},
                   .addend = grad_x ? Matrices(grad_residual, batch_rank) : Matrices(),
                   .result = {grad_x, batch_rank},
                   .scale = {scale, batch_rank},
                   .weight = {weight, 0},
                   .bias = {bias, 0},
                   .grad_scale = {grad_scale, batch_rank},
                   .grad_shift = {grad_shift, batch_rank},
                   .grad_weight = {grad_weight, 0},
                   .grad_bias = {grad_bias, 0},
                   .norm = norm});
}

Plan plan_gated_residual(const GatedResidualArguments& arguments, const Spelling& spelling) {
  Planner planner("gated_residual", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& gate = planner.input("gate", arguments.gate);
  const Operand& branch = planner.input("branch", arguments.branch);
  const Operand& y = planner.output("y", arguments.y);

  const size_t batch_rank = check_rows(planner, x);
  check_per_column(planner, gate, x);
  planner.require_like(branch, x);
  planner.require_like(y, x);

  return plan_job(planner, x,
                  {.source = {branch, batch_rank},
                   .addend = {x, batch_rank},
                   .result = {y, batch_rank},
                   .scale = {gate, batch_rank},
                   .scale_offset = 0});
}

Plan plan_gated_residual_backward(const GatedResidualBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("gated_residual_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& gate = planner.input("gate", arguments.gate);
  const Operand& branch = planner.input("branch", arguments.branch);
  const Operand& grad_gate = planner.output("grad_gate", arguments.grad_gate);
  const Operand& grad_branch = planner.output("grad_branch", arguments.grad_branch);

  const size_t batch_rank = check_rows(planner, grad_y);
  for (const Operand* operand : {&branch, &grad_branch}) planner.require_like(*operand, grad_y);
  for (const Operand* operand : {&gate, &grad_gate}) check_per_column(planner, *operand, grad_y);
  planner.require_like(grad_gate, gate);
  planner.require_with(grad_gate, branch);
  planner.require_with(grad_branch, gate);

  return plan_job(planner, grad_y,
                  {.source = {grad_y, batch_rank},
                   .partner = grad_gate ? Matrices(branch, batch_rank) : Matrices(),
                   .result = {grad_branch, batch_rank},
                   .scale = {gate, batch_rank},
                   .grad_scale = {grad_gate, batch_rank},
                   .scale_offset = 0});
}

}  // namespace pullback
