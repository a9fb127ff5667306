#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// Extends the last axis by mirroring about the edges. padding holds (left, right) pairs, last axis first.
/// A negative amount crops, and a positive one must be below the length of its axis.
ACLNN_API aclnnStatus aclnnReflectionPad1dGetWorkspaceSize(const aclTensor* self, const aclIntArray* padding,
                                                           aclTensor* out, uint64_t* workspaceSize,
                                                           aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnReflectionPad1d(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                           aclrtStream stream);
}
