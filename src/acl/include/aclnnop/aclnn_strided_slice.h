#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// `out = self[...]`, by TensorFlow's rules: bit i of each mask belongs to entry i of begin, end and strides.
ACLNN_API aclnnStatus aclnnStridedSliceGetWorkspaceSize(const aclTensor* self, const aclIntArray* begin,
                                                        const aclIntArray* end, const aclIntArray* strides,
                                                        int64_t beginMask, int64_t endMask, int64_t ellipsisMask,
                                                        int64_t newAxisMask, int64_t shrinkAxisMask, aclTensor* out,
                                                        uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnStridedSlice(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                        aclrtStream stream);
}
