#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// `aclnnMhcPre` and then `aclnnMhcSinkhorn`. The last five outputs are written only if `needBackward`.
ACLNN_API aclnnStatus aclnnMhcPreSinkhornGetWorkspaceSize(const aclTensor* x, const aclTensor* phi,
                                                          const aclTensor* alpha, const aclTensor* bias, int64_t hcMult,
                                                          int64_t numIters, double hcEps, double normEps,
                                                          bool needBackward, aclTensor* hin, aclTensor* hPost,
                                                          aclTensor* hRes, aclTensor* hPre, aclTensor* hcBeforeNorm,
                                                          aclTensor* invRms, aclTensor* sumOut, aclTensor* normOut,
                                                          uint64_t* workspaceSize, aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnMhcPreSinkhorn(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                          aclrtStream stream);
}
