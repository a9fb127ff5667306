#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// The gradients of all four inputs of `aclnnMhcPost`.
ACLNN_API aclnnStatus aclnnMhcPostBackwardGetWorkspaceSize(const aclTensor* gradOutput, const aclTensor* x,
                                                           const aclTensor* hRes, const aclTensor* hOut,
                                                           const aclTensor* hPost, aclTensor* gradX,
                                                           aclTensor* gradHres, aclTensor* gradHout,
                                                           aclTensor* gradHpost, uint64_t* workspaceSize,
                                                           aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnMhcPostBackward(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                           aclrtStream stream);
}
