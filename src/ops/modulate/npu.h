// The form that the aclnn entry point gives to modulate's backward pass. This header is not installed.
#pragma once

#include "pullback/modulate.h"

namespace pullback {

/// The published formula, `grad_x = grad_y * scale`: the gradient of `x * scale + shift`, and so not that of
/// `modulate`. Without a scale the factor is 1.
Plan plan_npu_modulate_backward(const ModulateBackwardArguments& arguments, const Spelling& spelling = {});

}  // namespace pullback
