#include "pullback/pad.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "acl/operators/data_type_sets.h"
#include "acl/operators/request.h"
#include "acl/runtime/data_types.h"
#include "aclnnop/aclnn_pad2d_backward.h"
#include "aclnnop/aclnn_replication_pad1d.h"
#include "aclnnop/aclnn_replication_pad1d_backward.h"
#include "aclnnop/aclnn_replication_pad2d.h"
#include "aclnnop/aclnn_replication_pad3d.h"
#include "aclnnop/aclnn_replication_pad3d_backward.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

struct Family {
  PadMode mode;
  std::span<const aclDataType> forward_types;
  std::span<const aclDataType> backward_types;
};

constexpr auto kSummableTypes = combine(kFloats, std::array{ACL_DOUBLE, ACL_COMPLEX64, ACL_COMPLEX128});
constexpr auto kMovableTypes = combine(
    kSummableTypes, kIntegers, std::array{ACL_BOOL, ACL_HIFLOAT8, ACL_FLOAT8_E5M2, ACL_FLOAT8_E4M3FN, ACL_FLOAT8_E8M0});
constexpr Family kReplication = {PadMode::Replicate, kMovableTypes, kSummableTypes};

std::vector<int64_t> declare_padding(Request& request, const aclIntArray* padding) {
  request.spell("padding", "pads");
  return int_array(padding, "padding");
}

void check_limits(const Request& request, size_t axes, const TensorArgument& x, const std::vector<int64_t>& pads) {
  request.require_one_plain_format();
  require_rank(x, axes + 1, axes + 2);
  if (pads.size() != 2 * axes) fail("padding has {} entries but must have {}", pads.size(), 2 * axes);
  if (std::ranges::count(std::span(x.shape()).last(axes + 1), 0) != 0) {
    fail("self has shape {}, but only the batch axis of a tensor of rank {} may be empty", x.shape(), axes + 2);
  }
}

Plan plan_forward(Request& request, const Family& family, size_t axes, const aclTensor* self,
                  const aclIntArray* padding, const aclTensor* out) {
  const auto x = request.input(self, "self", "x");
  const auto pads = declare_padding(request, padding);
  request.skip_field();  // The fill value.
  const auto y = request.output(out, "out", "y");
  require_data_type(x, family.forward_types);
  check_limits(request, axes, x, pads);
  return plan_pad({.x = x, .pads = pads, .mode = family.mode, .y = y}, request.spelling());
}

Plan plan_backward(Request& request, const Family& family, size_t axes, const aclTensor* grad_output,
                   const aclTensor* self, const aclIntArray* padding, const aclTensor* grad_input) {
  const auto grad_y = request.input(grad_output, "gradOutput", "grad_y");
  const auto x = request.layout_input(self, "self");
  const auto pads = declare_padding(request, padding);
  const auto grad_x = request.output(grad_input, "gradInput", "grad_x");
  require_data_type(grad_y, family.backward_types);
  if (const int type = x.tensor.layout.data_type; type != grad_y.tensor.layout.data_type) {
    fail("self has dtype {} but gradOutput has {}", data_type_name(type),
         data_type_name(grad_y.tensor.layout.data_type));
  }
  check_limits(request, axes, x, pads);
  if (grad_x.shape() != x.shape()) fail("gradInput has shape {} but self has shape {}", grad_x.shape(), x.shape());
  return plan_pad_backward({grad_y, pads, family.mode, grad_x}, request.spelling());
}

}  // namespace

// Defines both phases of the operator `name` and of its backward.
#define PULLBACK_PAD(name, family, axes)                                                                           \
  aclnnStatus name##GetWorkspaceSize(const aclTensor* self, const aclIntArray* padding, aclTensor* out,            \
                                     uint64_t* workspaceSize, aclOpExecutor** executor) {                          \
    return first_phase(__func__, workspaceSize, executor,                                                          \
                       [&](Request& request) { return plan_forward(request, family, axes, self, padding, out); }); \
  }                                                                                                                \
  PULLBACK_SECOND_PHASE(name)                                                                                      \
  aclnnStatus name##BackwardGetWorkspaceSize(const aclTensor* gradOutput, const aclTensor* self,                   \
                                             const aclIntArray* padding, aclTensor* gradInput,                     \
                                             uint64_t* workspaceSize, aclOpExecutor** executor) {                  \
    return first_phase(__func__, workspaceSize, executor, [&](Request& request) {                                  \
      return plan_backward(request, family, axes, gradOutput, self, padding, gradInput);                           \
    });                                                                                                            \
  }                                                                                                                \
  PULLBACK_SECOND_PHASE(name##Backward)

PULLBACK_PAD(aclnnReplicationPad1d, kReplication, 1)
PULLBACK_PAD(aclnnReplicationPad2d, kReplication, 2)
PULLBACK_PAD(aclnnReplicationPad3d, kReplication, 3)
