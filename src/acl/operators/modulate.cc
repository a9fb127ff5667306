#include "pullback/modulate.h"

#include <fmt/ranges.h>

#include "acl/operators/data_type_sets.h"
#include "acl/operators/request.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

void check_limits(const Request& request, const TensorArgument& x, const std::optional<TensorArgument>& scale,
                  const std::optional<TensorArgument>& shift) {
  require_data_type(x, kFloats);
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
    return plan_modulate({x, scale, shift, y}, request.spelling());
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
    check_limits(request, x, factor, addend);
    // Only the forward takes [B, 1, D].
    for (const auto* argument : {&factor, &addend, &grad_factor, &grad_addend}) {
      if (*argument) require_rank(**argument, 2, 2);
    }
    return plan_modulate_backward({grad_y, x, factor, addend, grad_x, grad_factor, grad_addend, ModulateFactor::Scale},
                                  request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnModulateBackward)
