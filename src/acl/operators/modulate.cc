#include "pullback/modulate.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>

#include "acl/operators/data_type_sets.h"
#include "acl/operators/request.h"
#include "aclnnop/aclnn_ada_layer_norm.h"
#include "aclnnop/aclnn_ada_layer_norm_backward.h"
#include "aclnnop/aclnn_ada_layer_norm_v2.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"
#include "ops/modulate/npu.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

using Optional = std::optional<TensorArgument>;

// The weight, the bias and their gradients all have the dtype of `x`, or are all FLOAT.
void require_affine_type(const TensorArgument& x, std::initializer_list<Optional> arguments) {
  for (const Optional& first : arguments) {
    if (first) return require_type_of(first->data_type() == ACL_FLOAT ? *first : x, arguments);
  }
}

void check_norm_input(const Request& request, const TensorArgument& x) {
  request.require_nd_format();
  require_rank(x, 2, kMaxAxes);
  if (x.is_empty()) fail("{} has shape {} but must not be empty", x.name, x.shape());
}

// Negative if it overflows.
int64_t product(const Shape& lengths) {
  int64_t count = 1;
  for (const int64_t length : lengths) {
    if (__builtin_mul_overflow(count, length, &count)) return -1;
  }
  return count;
}

// The backward call takes a statistic of any shape that has one element for each row of `x`.
Tensor one_for_each_row(const TensorArgument& statistic, const TensorArgument& x) {
  Tensor tensor = statistic;
  const Shape rows(x.shape().begin(), x.shape().end() - 1);
  Shape upright = rows;
  upright.push_back(1);
  if (tensor.shape == rows || tensor.shape == upright) return tensor;
  const int64_t count = product(rows);
  if (count < 0 || product(tensor.shape) != count ||
      std::ranges::any_of(tensor.shape, [](int64_t it) { return it < 0; })) {
    fail("{} has shape {} but must have as many elements as {}, since {} has shape {}", statistic.name, tensor.shape,
         upright, x.name, x.shape());
  }
  std::optional<int64_t> spacing;
  int64_t inner = 1;
  for (size_t axis = tensor.strides.size(); axis-- > 0; inner *= tensor.shape[axis]) {
    if (tensor.shape[axis] == 1) continue;
    if (!spacing) spacing = tensor.strides[axis];
    if (tensor.strides[axis] == product({*spacing, inner})) continue;
    fail("{} has shape {} and strides {} but must be evenly spaced, or have shape {}", statistic.name, tensor.shape,
         tensor.strides, upright);
  }
  tensor.shape = rows;
  tensor.strides.assign(rows.size(), spacing.value_or(1));
  for (size_t axis = rows.size() - 1; axis-- > 0;) {
    if (!__builtin_mul_overflow(tensor.strides[axis + 1], rows[axis + 1], &tensor.strides[axis])) continue;
    fail("{} has strides {}, which reach across too much memory", statistic.name, statistic.tensor.layout.strides);
  }
  return tensor;
}

Plan plan_norm(Request& request, bool is_v2, const aclTensor* x_handle, const aclTensor* scale_handle,
               const aclTensor* shift_handle, const aclTensor* weight_handle, const aclTensor* bias_handle,
               double epsilon, aclTensor* out, aclTensor* mean_handle, aclTensor* rstd_handle) {
  const auto x = request.input(x_handle, "x", "x");
  const auto scale = request.input(scale_handle, "scale", "scale");
  const auto shift = request.input(shift_handle, "shift", "shift");
  const auto weight = request.optional_input(weight_handle, "weightOptional", "weight");
  const auto bias = request.optional_input(bias_handle, "biasOptional", "bias");
  request.attribute(epsilon, "epsilon");
  request.spell("epsilon", "eps");
  const auto y = request.output(out, "out", "y");
  Optional mean, rstd;
  if (is_v2) {
    mean = request.optional_output(mean_handle, "meanOutOptional", "mean");
    rstd = request.optional_output(rstd_handle, "rstdOutOptional", "rstd");
  } else {
    request.skip_field();
    request.skip_field();
  }
  require_data_type(x, kFloats);
  require_type_of(x, {scale, shift, y, mean, rstd});
  is_v2 ? require_affine_type(x, {weight, bias}) : require_type_of(x, {weight, bias});
  check_norm_input(request, x);
  for (const Optional* statistic : {&mean, &rstd}) {
    if (*statistic) require_rank(**statistic, x.shape().size(), x.shape().size());
  }
  return plan_ada_norm({.x = x,
                        .scale = scale,
                        .shift = shift,
                        .weight = weight,
                        .bias = bias,
                        .y = y,
                        .mean = mean,
                        .rstd = rstd,
                        .eps = epsilon},
                       request.spelling());
}

void check_limits(const Request& request, const TensorArgument& x, const Optional& scale, const Optional& shift) {
  require_data_type(x, kFloats);
  require_type_of(x, {scale, shift});
  request.require_nd_format();
  require_rank(x, 3, 3);
  for (const auto* coefficient : {&scale, &shift}) {
    if (x.is_empty() && *coefficient && !(*coefficient)->is_empty()) {
      fail("{} is empty, with shape {}, so {} must be empty too", x.name, x.shape(), (*coefficient)->name);
    }
  }
}

}  // namespace

aclnnStatus aclnnModulateGetWorkspaceSize(const aclTensor* self, const aclTensor* scaleOptional,
                                          const aclTensor* shiftOptional, aclTensor* out, uint64_t* workspaceSize,
                                          aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto x = request.input(self, "self", "x");
    const auto scale = request.optional_input(scaleOptional, "scaleOptional", "scale");
    const auto shift = request.optional_input(shiftOptional, "shiftOptional", "shift");
    const auto y = request.output(out, "out", "y");
    check_limits(request, x, scale, shift);
    return plan_modulate({.x = x, .scale = scale, .shift = shift, .y = y}, request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnModulate)

aclnnStatus aclnnModulateBackwardGetWorkspaceSize(const aclTensor* grad_output, const aclTensor* input,
                                                  const aclTensor* scale, const aclTensor* shift,
                                                  const aclTensor* grad_input, const aclTensor* grad_scale,
                                                  const aclTensor* grad_shift, uint64_t* workspaceSize,
                                                  aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto grad_y = request.input(grad_output, "grad_output", "grad_y");
    const auto x = request.input(input, "input", "x");
    const auto factor = request.optional_input(scale, "scale", "scale");
    const auto addend = request.optional_input(shift, "shift", "shift");
    const auto grad_x = request.output(grad_input, "grad_input", "grad_x");
    const auto grad_factor = request.optional_output(grad_scale, "grad_scale", "grad_scale");
    const auto grad_addend = request.optional_output(grad_shift, "grad_shift", "grad_shift");
    require_data_type(grad_y, kFloats);
    require_type_of(grad_y, {x, grad_factor, grad_addend});
    check_limits(request, x, factor, addend);
    // Only the forward takes [B, 1, D].
    for (const auto* argument : {&factor, &addend, &grad_factor, &grad_addend}) {
      if (*argument) require_rank(**argument, 2, 2);
    }
    request.leaves_alone("shift");
    if (!grad_factor) request.leaves_alone("input");
    return plan_npu_modulate_backward({.grad_y = grad_y,
                                       .x = x,
                                       .scale = factor,
                                       .shift = addend,
                                       .grad_x = grad_x,
                                       .grad_scale = grad_factor,
                                       .grad_shift = grad_addend},
                                      request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnModulateBackward)

aclnnStatus aclnnAdaLayerNormGetWorkspaceSize(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                              const aclTensor* weightOptional, const aclTensor* biasOptional,
                                              double epsilon, aclTensor* out, uint64_t* workspaceSize,
                                              aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    return plan_norm(request, false, x, scale, shift, weightOptional, biasOptional, epsilon, out, nullptr, nullptr);
  });
}
PULLBACK_SECOND_PHASE(aclnnAdaLayerNorm)

aclnnStatus aclnnAdaLayerNormV2GetWorkspaceSize(const aclTensor* x, const aclTensor* scale, const aclTensor* shift,
                                                const aclTensor* weightOptional, const aclTensor* biasOptional,
                                                double epsilon, aclTensor* out, aclTensor* meanOutOptional,
                                                aclTensor* rstdOutOptional, uint64_t* workspaceSize,
                                                aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    return plan_norm(request, true, x, scale, shift, weightOptional, biasOptional, epsilon, out, meanOutOptional,
                     rstdOutOptional);
  });
}
PULLBACK_SECOND_PHASE(aclnnAdaLayerNormV2)

aclnnStatus aclnnAdaLayerNormBackwardGetWorkspaceSize(
    const aclTensor* gradOut, const aclTensor* input, const aclIntArray* normalizedShape, const aclTensor* rstd,
    const aclTensor* mean, const aclTensor* scale, const aclTensor* shift, const aclTensor* weightOptional,
    const aclTensor* biasOptional, aclTensor* gradInputOut, aclTensor* gradScaleOut, aclTensor* gradShiftOut,
    aclTensor* gradWeightOut, aclTensor* gradBiasOut, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto grad_y = request.input(gradOut, "gradOut", "grad_y");
    const auto x = request.input(input, "input", "x");
    const Shape normalized = request.int_array(normalizedShape, "normalizedShape");
    const auto saved_rstd = request.input(rstd, "rstd", "rstd");
    const auto saved_mean = request.input(mean, "mean", "mean");
    const auto factor = request.input(scale, "scale", "scale");
    const auto addend = request.input(shift, "shift", "shift");
    const auto weight = request.optional_input(weightOptional, "weightOptional", "weight");
    const auto bias = request.optional_input(biasOptional, "biasOptional", "bias");
    request.skip_field();  // grad_residual
    const auto grad_x = request.optional_output(gradInputOut, "gradInputOut", "grad_x");
    const auto grad_scale = request.optional_output(gradScaleOut, "gradScaleOut", "grad_scale");
    const auto grad_shift = request.optional_output(gradShiftOut, "gradShiftOut", "grad_shift");
    const auto grad_weight = request.optional_output(gradWeightOut, "gradWeightOut", "grad_weight");
    const auto grad_bias = request.optional_output(gradBiasOut, "gradBiasOut", "grad_bias");
    require_data_type(x, kFloats);
    require_type_of(x, {grad_y, saved_rstd, saved_mean, factor, addend, grad_x, grad_scale, grad_shift});
    require_affine_type(x, {weight, bias, grad_weight, grad_bias});
    check_norm_input(request, x);
    if (normalized != Shape{x.shape().back()}) {
      fail("normalizedShape is {} but must be [{}], since input has shape {}", normalized, x.shape().back(), x.shape());
    }
    request.leaves_alone("shift");
    if (!grad_scale) request.leaves_alone("biasOptional");
    return plan_ada_norm_backward({.grad_y = grad_y,
                                   .x = x,
                                   .rstd = one_for_each_row(saved_rstd, x),
                                   .mean = one_for_each_row(saved_mean, x),
                                   .scale = factor,
                                   .shift = addend,
                                   .weight = weight,
                                   .bias = bias,
                                   .grad_x = grad_x,
                                   .grad_scale = grad_scale,
                                   .grad_shift = grad_shift,
                                   .grad_weight = grad_weight,
                                   .grad_bias = grad_bias},
                                  request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnAdaLayerNormBackward)
