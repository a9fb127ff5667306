#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// `grad_input = grad_output * scale`, as published. That is not the derivative of `aclnnModulate` unless you pass
/// `1 + scale` here. grad_scale and grad_shift are sums over L of `grad_output * input` and of `grad_output`.
/// scale, shift and their gradients are [B, D] or null; the rest are [B, L, D].
ACLNN_API aclnnStatus aclnnModulateBackwardGetWorkspaceSize(const aclTensor* grad_output, const aclTensor* input,
                                                            const aclTensor* scale, const aclTensor* shift,
                                                            const aclTensor* grad_input, const aclTensor* grad_scale,
                                                            const aclTensor* grad_shift, uint64_t* workspaceSize,
                                                            aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnModulateBackward(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                            aclrtStream stream);
}
