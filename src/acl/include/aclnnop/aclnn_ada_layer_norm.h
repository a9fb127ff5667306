#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// `out = (z * weight + bias) * (1 + scale) + shift`, where z is x with each row of H elements normalised.
/// x and out are [B..., S, H], scale and shift [B..., H] or [B..., 1, H], and the optional two [H] or null.
ACLNN_API aclnnStatus aclnnAdaLayerNormGetWorkspaceSize(const aclTensor* x, const aclTensor* scale,
                                                        const aclTensor* shift, const aclTensor* weightOptional,
                                                        const aclTensor* biasOptional, double epsilon, aclTensor* out,
                                                        uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnAdaLayerNorm(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                        aclrtStream stream);
}
