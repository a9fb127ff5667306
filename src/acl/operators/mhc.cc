#include "pullback/mhc.h"

#include <fmt/ranges.h>

#include "acl/operators/request.h"
#include "aclnnop/aclnn_mhc_post.h"
#include "aclnnop/aclnn_mhc_post_backward.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

// The plan ties every other tensor's dtype and shape to those of `streams`.
void check_limits(Request& request, const TensorArgument& streams) {
  request.check_tensor_indices();
  require_data_type(streams, std::array{ACL_FLOAT16, ACL_BF16});
  request.require_nd_format();
  require_rank(streams, 3, 4);
  if (streams.is_empty()) fail("{} has shape {} but must not be empty", streams.name, streams.shape());
  const int64_t count = streams.shape().end()[-2];
  if (count != 4 && count != 6 && count != 8) {
    fail("{} has shape {}, so N is {}, but N must be 4, 6 or 8", streams.name, streams.shape(), count);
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
    return plan_mhc_post({streams, h_res, h_out, h_post, y}, request.spelling());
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
    return plan_mhc_post_backward({grad_y, streams, h_res, h_out, h_post, grad_x, grad_h_res, grad_h_out, grad_h_post},
                                  request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnMhcPostBackward)
