#include "pullback/mhc.h"

#include <fmt/ranges.h>

#include "acl/operators/request.h"
#include "acl/operators/view.h"
#include "aclnnop/aclnn_mhc_post.h"
#include "aclnnop/aclnn_mhc_post_backward.h"
#include "aclnnop/aclnn_mhc_pre.h"
#include "aclnnop/aclnn_mhc_pre_backward.h"
#include "aclnnop/aclnn_mhc_pre_sinkhorn.h"
#include "aclnnop/aclnn_mhc_pre_sinkhorn_backward.h"
#include "aclnnop/aclnn_mhc_sinkhorn.h"
#include "aclnnop/aclnn_mhc_sinkhorn_backward.h"
#include "ops/mhc/npu.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

constexpr std::array kHalves = {ACL_FLOAT16, ACL_BF16};

// The plan ties every other tensor's dtype and shape to those of `streams`.
void check_form(Request& request, const TensorArgument& streams, std::span<const aclDataType> types) {
  request.check_tensor_indices();
  require_data_type(streams, types);
  request.require_nd_format();
  require_rank(streams, 3, 4);
}

void check_limits(Request& request, const TensorArgument& streams, std::span<const aclDataType> types = kHalves) {
  check_form(request, streams, types);
  if (streams.is_empty()) fail("{} has shape {} but must not be empty", streams.name, streams.shape());
  const int64_t count = streams.shape().end()[-2];
  if (count != 4 && count != 6 && count != 8) {
    fail("{} has shape {}, so N is {}, but N must be 4, 6 or 8", streams.name, streams.shape(), count);
  }
}

constexpr int64_t kFusedStreams = 4;
constexpr int64_t kFusedIterations = 20;

void check_fused_limits(Request& request, const TensorArgument& streams) {
  check_form(request, streams, kHalves);
  if (const int64_t count = streams.shape().end()[-2]; count != kFusedStreams) {
    fail("{} has shape {}, so N is {}, but N must be {}", streams.name, streams.shape(), count, kFusedStreams);
  }
}

// Call it after the plan, which has checked that the sizes cannot overflow.
void require_dense(std::initializer_list<std::optional<TensorArgument>> arguments) {
  for (const auto& argument : arguments) {
    if (!argument || argument->is_empty() || is_dense(argument->tensor.layout)) continue;
    fail("{} has shape {} and strides {} but must be dense", argument->name, argument->shape(),
         argument->tensor.layout.strides);
  }
}

}  // namespace

aclnnStatus aclnnMhcPostGetWorkspaceSize(const aclTensor* x, const aclTensor* hRes, const aclTensor* hOut,
                                         const aclTensor* hPost, aclTensor* out, uint64_t* workspaceSize,
                                         aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto streams = request.input(x, "x", "x");
    const auto h_res = request.input(hRes, "hRes", "h_res");
    const auto h_out = request.input(hOut, "hOut", "h_out");
    const auto h_post = request.input(hPost, "hPost", "h_post");
    const auto y = request.output(out, "out", "y");
    check_limits(request, streams);
    return plan_mhc_post({.x = streams, .h_res = h_res, .h_out = h_out, .h_post = h_post, .y = y}, request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPost)

aclnnStatus aclnnMhcPostBackwardGetWorkspaceSize(const aclTensor* gradOutput, const aclTensor* x, const aclTensor* hRes,
                                                 const aclTensor* hOut, const aclTensor* hPost, aclTensor* gradX,
                                                 aclTensor* gradHres, aclTensor* gradHout, aclTensor* gradHpost,
                                                 uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto grad_y = request.input(gradOutput, "gradOutput", "grad_y");
    const auto streams = request.input(x, "x", "x");
    const auto h_res = request.input(hRes, "hRes", "h_res");
    const auto h_out = request.input(hOut, "hOut", "h_out");
    const auto h_post = request.input(hPost, "hPost", "h_post");
    const auto grad_x = request.output(gradX, "gradX", "grad_x");
    const auto grad_h_res = request.output(gradHres, "gradHres", "grad_h_res");
    const auto grad_h_out = request.output(gradHout, "gradHout", "grad_h_out");
    const auto grad_h_post = request.output(gradHpost, "gradHpost", "grad_h_post");
    check_limits(request, grad_y);
    return plan_mhc_post_backward({.grad_y = grad_y,
                                   .x = streams,
                                   .h_res = h_res,
                                   .h_out = h_out,
                                   .h_post = h_post,
                                   .grad_x = grad_x,
                                   .grad_h_res = grad_h_res,
                                   .grad_h_out = grad_h_out,
                                   .grad_h_post = grad_h_post},
                                  request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPostBackward)

aclnnStatus aclnnMhcPreGetWorkspaceSize(const aclTensor* x, const aclTensor* phi, const aclTensor* alpha,
                                        const aclTensor* bias, const aclTensor* gammaOptional, double normEps,
                                        double hcEps, aclTensor* hIn, aclTensor* hPost, aclTensor* hRes,
                                        aclTensor* invRmsOptional, aclTensor* hMixOptional, aclTensor* hPreOptional,
                                        uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto streams = request.input(x, "x", "x");
    const auto fn = request.input(phi, "phi", "fn");
    const auto scale = request.input(alpha, "alpha", "scale");
    const auto base = request.input(bias, "bias", "base");
    const auto gamma = request.optional_input(gammaOptional, "gammaOptional", "gamma");
    request.attribute(normEps, "normEps");
    request.spell("normEps", "norm_eps");
    request.attribute(hcEps, "hcEps");
    request.spell("hcEps", "eps");
    const auto h_in = request.output(hIn, "hIn", "h_in");
    const auto h_post = request.output(hPost, "hPost", "h_post");
    // Two scales leave no logits for hRes.
    const std::optional h_res = scale.shape() == Shape{2} ? request.optional_output(hRes, "hRes", "h_res")
                                                          : std::optional(request.output(hRes, "hRes", "h_res"));
    const auto inv_rms = request.optional_output(invRmsOptional, "invRmsOptional", "inv_rms");
    const auto h_mix = request.optional_output(hMixOptional, "hMixOptional", "h_mix");
    const auto h_pre = request.optional_output(hPreOptional, "hPreOptional", "h_pre");
    check_limits(request, streams);
    if (!inv_rms || !h_mix || !h_pre) {
      for (const char* name : {"invRmsOptional", "hMixOptional", "hPreOptional"}) request.leaves_alone(name);
    }
    Plan plan = mhc::npu::plan_pre(
        {streams, fn, scale, base, gamma, h_in, h_post, h_res, inv_rms, h_mix, h_pre, hcEps, normEps},
        request.spelling());
    require_dense({scale, h_in, h_post, h_res, inv_rms, h_mix, h_pre});
    return plan;
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPre)

aclnnStatus aclnnMhcPreBackwardGetWorkspaceSize(
    const aclTensor* x, const aclTensor* phi, const aclTensor* alpha, const aclTensor* gradHIn,
    const aclTensor* gradHPost, const aclTensor* gradHRes, const aclTensor* invRms, const aclTensor* hMix,
    const aclTensor* hPre, const aclTensor* hPost, const aclTensor* gammaOptional, const aclTensor* gradXPostOptional,
    float hcEps, const aclTensor* gradX, const aclTensor* gradPhi, const aclTensor* gradAlpha,
    const aclTensor* gradBias, const aclTensor* gradGamma, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto streams = request.input(x, "x", "x");
    const auto fn = request.input(phi, "phi", "fn");
    const auto scale = request.input(alpha, "alpha", "scale");
    const auto grad_h_in = request.input(gradHIn, "gradHIn", "grad_h_in");
    const auto grad_h_post = request.input(gradHPost, "gradHPost", "grad_h_post");
    const auto grad_h_res = request.input(gradHRes, "gradHRes", "grad_h_res");
    const auto inv_rms = request.input(invRms, "invRms", "inv_rms");
    const auto h_mix = request.input(hMix, "hMix", "h_mix");
    const auto h_pre = request.input(hPre, "hPre", "h_pre");
    const auto h_post = request.input(hPost, "hPost", "h_post");
    const auto gamma = request.optional_input(gammaOptional, "gammaOptional", "gamma");
    const auto grad_residual = request.optional_input(gradXPostOptional, "gradXPostOptional", "grad_residual");
    request.attribute(hcEps, "hcEps");
    request.spell("hcEps", "eps");
    const auto grad_x = request.output(gradX, "gradX", "grad_x");
    const auto grad_fn = request.output(gradPhi, "gradPhi", "grad_fn");
    const auto grad_scale = request.output(gradAlpha, "gradAlpha", "grad_scale");
    const auto grad_base = request.output(gradBias, "gradBias", "grad_base");
    const auto grad_gamma = request.optional_output(gradGamma, "gradGamma", "grad_gamma");
    check_limits(request, streams);
    if (!gamma) request.leaves_alone("gradGamma");
    return mhc::npu::plan_pre_backward(
        {streams, fn, scale, grad_h_in, grad_h_post, grad_h_res, inv_rms, h_mix, h_pre, h_post, gamma, grad_residual,
         grad_x, grad_fn, grad_scale, grad_base, gamma ? grad_gamma : std::nullopt, hcEps},
        request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPreBackward)

aclnnStatus aclnnMhcSinkhornGetWorkspaceSize(const aclTensor* x, float eps, int64_t numIters, aclTensor* output,
                                             aclTensor* normOut, aclTensor* sumOut, uint64_t* workspaceSize,
                                             aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto logits = request.input(x, "x", "logits");
    request.attribute(eps, "eps");
    request.attribute(numIters, "numIters");
    const auto y = request.output(output, "output", "y");
    const auto matrices = request.optional_output(normOut, "normOut", "matrices");
    const auto sums = request.optional_output(sumOut, "sumOut", "sums");
    check_limits(request, logits, std::array{ACL_FLOAT});
    if (numIters < 1 || numIters > mhc::npu::kMaxIterations) {
      fail("numIters is {} but must be from 1 to {}", numIters, mhc::npu::kMaxIterations);
    }
    return mhc::npu::plan_sinkhorn({logits, y, matrices, sums, numIters, eps}, request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcSinkhorn)

aclnnStatus aclnnMhcSinkhornBackwardGetWorkspaceSize(const aclTensor* gradOutput, const aclTensor* normOut,
                                                     const aclTensor* sumOut, aclTensor* out, uint64_t* workspaceSize,
                                                     aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto grad_y = request.input(gradOutput, "gradOutput", "grad_y");
    const auto matrices = request.input(normOut, "normOut", "matrices");
    const auto sums = request.input(sumOut, "sumOut", "sums");
    const auto grad_logits = request.output(out, "out", "grad_logits");
    check_limits(request, grad_y, std::array{ACL_FLOAT});
    return mhc::npu::plan_sinkhorn_backward({grad_y, matrices, sums, grad_logits}, request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcSinkhornBackward)

aclnnStatus aclnnMhcPreSinkhornGetWorkspaceSize(const aclTensor* x, const aclTensor* phi, const aclTensor* alpha,
                                                const aclTensor* bias, int64_t hcMult, int64_t numIters, double hcEps,
                                                double normEps, bool needBackward, aclTensor* hin, aclTensor* hPost,
                                                aclTensor* hRes, aclTensor* hPre, aclTensor* hcBeforeNorm,
                                                aclTensor* invRms, aclTensor* sumOut, aclTensor* normOut,
                                                uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto streams = request.input(x, "x", "x");
    const auto fn = request.input(phi, "phi", "fn");
    const auto scale = request.input(alpha, "alpha", "scale");
    const auto base = request.input(bias, "bias", "base");
    request.attribute(hcMult, "hcMult");
    request.attribute(numIters, "numIters");
    request.attribute(hcEps, "hcEps");
    request.spell("hcEps", "eps");
    request.attribute(normEps, "normEps");
    request.spell("normEps", "norm_eps");
    request.attribute(needBackward, "needBackward");
    const auto h_in = request.output(hin, "hin", "h_in");
    const auto h_post = request.output(hPost, "hPost", "h_post");
    const auto h_res = request.output(hRes, "hRes", "h_res");
    const auto saved = [&](aclTensor* handle, std::string_view name,
                           std::string_view field) -> std::optional<TensorArgument> {
      if (needBackward) return request.output(handle, name, field);
      request.optional_output(handle, name, field);
      request.leaves_alone(name);
      return std::nullopt;
    };
    const auto h_pre = saved(hPre, "hPre", "h_pre");
    const auto h_mix = saved(hcBeforeNorm, "hcBeforeNorm", "h_mix");
    const auto inv_rms = saved(invRms, "invRms", "inv_rms");
    const auto sums = saved(sumOut, "sumOut", "sums");
    const auto matrices = saved(normOut, "normOut", "matrices");
    check_fused_limits(request, streams);
    if (hcMult != kFusedStreams) fail("hcMult is {} but must be {}", hcMult, kFusedStreams);
    if (numIters != kFusedIterations) fail("numIters is {} but must be {}", numIters, kFusedIterations);
    Plan plan = mhc::npu::plan_pre_sinkhorn({streams, fn, scale, base, h_in, h_post, h_res, h_pre, h_mix, inv_rms, sums,
                                             matrices, numIters, hcEps, normEps},
                                            request.spelling());
    require_dense({h_in, h_post, h_res, h_pre, h_mix, inv_rms, sums, matrices});
    return plan;
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPreSinkhorn)

aclnnStatus aclnnMhcPreSinkhornBackwardGetWorkspaceSize(
    const aclTensor* gradHin, const aclTensor* gradHPost, const aclTensor* gradHRes, const aclTensor* x,
    const aclTensor* phi, const aclTensor* alpha, const aclTensor* bias, const aclTensor* hPre,
    const aclTensor* hcBeforeNorm, const aclTensor* invRms, const aclTensor* sumOut, const aclTensor* normOut,
    double hcEps, const aclTensor* gradX, const aclTensor* gradPhi, const aclTensor* gradAlpha,
    const aclTensor* gradBias, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto grad_h_in = request.input(gradHin, "gradHin", "grad_h_in");
    const auto grad_h_post = request.input(gradHPost, "gradHPost", "grad_h_post");
    const auto grad_h_res = request.input(gradHRes, "gradHRes", "grad_h_res");
    const auto streams = request.input(x, "x", "x");
    const auto fn = request.input(phi, "phi", "fn");
    const auto scale = request.input(alpha, "alpha", "scale");
    const auto base = request.input(bias, "bias", "base");
    const auto h_pre = request.input(hPre, "hPre", "h_pre");
    const auto h_mix = request.input(hcBeforeNorm, "hcBeforeNorm", "h_mix");
    const auto inv_rms = request.input(invRms, "invRms", "inv_rms");
    const auto sums = request.input(sumOut, "sumOut", "sums");
    const auto matrices = request.input(normOut, "normOut", "matrices");
    request.attribute(hcEps, "hcEps");
    request.spell("hcEps", "eps");
    const auto grad_x = request.output(gradX, "gradX", "grad_x");
    const auto grad_fn = request.output(gradPhi, "gradPhi", "grad_fn");
    const auto grad_scale = request.output(gradAlpha, "gradAlpha", "grad_scale");
    const auto grad_base = request.output(gradBias, "gradBias", "grad_base");
    check_fused_limits(request, streams);
    return mhc::npu::plan_pre_sinkhorn_backward(
        {grad_h_in, grad_h_post, grad_h_res, streams, fn, scale, base, h_pre, h_mix, inv_rms, sums, matrices, grad_x,
         grad_fn, grad_scale, grad_base, kFusedIterations, hcEps},
        request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPreSinkhornBackward)
