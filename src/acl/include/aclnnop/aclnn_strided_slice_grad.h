#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// Puts dy where `aclnnStridedSlice` would read a tensor of this shape, and zero in the rest of out.
ACLNN_API aclnnStatus aclnnStridedSliceGradGetWorkspaceSize(const aclIntArray* shape, const aclIntArray* begin,
                                                            const aclIntArray* end, const aclIntArray* strides,
                                                            const aclTensor* dy, int64_t beginMask, int64_t endMask,
                                                            int64_t ellipsisMask, int64_t newAxisMask,
                                                            int64_t shrinkAxisMask, const aclTensor* out,
                                                            uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnStridedSliceGrad(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                            aclrtStream stream);
}
