#pragma once

#include "aclnn/aclnn_base.h"
#include "aclnn_util.h"

extern "C" {

/// Projects each token's streams to the weights of a layer, and folds them into `hIn`. `hRes` is not yet normalised.
/// `invRms`, `hMix` and `hPre` are written only if all three are given.
ACLNN_API aclnnStatus aclnnMhcPreGetWorkspaceSize(const aclTensor* x, const aclTensor* phi, const aclTensor* alpha,
                                                  const aclTensor* bias, const aclTensor* gammaOptional, double normEps,
                                                  double hcEps, aclTensor* hIn, aclTensor* hPost, aclTensor* hRes,
                                                  aclTensor* invRmsOptional, aclTensor* hMixOptional,
                                                  aclTensor* hPreOptional, uint64_t* workspaceSize,
                                                  aclOpExecutor** executor);
ACLNN_API aclnnStatus aclnnMhcPre(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream);
}
