#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// `aclnnAdaLayerNorm`, which can also write each row's mean and `1 / sqrt(variance + epsilon)`, as [B..., S, 1].
/// The weight and the bias may both be FLOAT beside a 16-bit x.
ACLNN_API aclnnStatus aclnnAdaLayerNormV2GetWorkspaceSize(const aclTensor* x, const aclTensor* scale,
                                                          const aclTensor* shift, const aclTensor* weightOptional,
                                                          const aclTensor* biasOptional, double epsilon, aclTensor* out,
                                                          aclTensor* meanOutOptional, aclTensor* rstdOutOptional,
                                                          uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnAdaLayerNormV2(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                          aclrtStream stream);
}
