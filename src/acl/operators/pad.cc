#include "pullback/pad.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "acl/operators/copies.h"
#include "acl/operators/data_type_sets.h"
#include "acl/operators/request.h"
#include "acl/operators/scalar.h"
#include "acl/operators/view.h"
#include "acl/runtime/data_types.h"
#include "aclnnop/aclnn_circular_pad2d.h"
#include "aclnnop/aclnn_circular_pad2d_backward.h"
#include "aclnnop/aclnn_circular_pad3d.h"
#include "aclnnop/aclnn_circular_pad3d_backward.h"
#include "aclnnop/aclnn_constant_pad_nd.h"
#include "aclnnop/aclnn_pad2d_backward.h"
#include "aclnnop/aclnn_reflection_pad1d.h"
#include "aclnnop/aclnn_reflection_pad1d_backward.h"
#include "aclnnop/aclnn_reflection_pad2d.h"
#include "aclnnop/aclnn_reflection_pad3d.h"
#include "aclnnop/aclnn_reflection_pad3d_backward.h"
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
constexpr std::array kByteFloats = {ACL_HIFLOAT8, ACL_FLOAT8_E5M2, ACL_FLOAT8_E4M3FN, ACL_FLOAT8_E8M0};
constexpr auto kMovableTypes = combine(kSummableTypes, kIntegers, std::array{ACL_BOOL}, kByteFloats);
constexpr auto kCircularTypes = combine(kFloats, std::array{ACL_INT8, ACL_INT32});
constexpr auto kConstantTypes = combine(kMovableTypes, std::array{ACL_FLOAT4_E2M1, ACL_FLOAT4_E1M2});

constexpr Family kReplication = {PadMode::Replicate, kMovableTypes, kSummableTypes};
constexpr Family kReflection = {PadMode::Reflect, kMovableTypes, kSummableTypes};
constexpr Family kCircular = {PadMode::Circular, kCircularTypes, kFloats};

constexpr int64_t kWidestBFloat16Gradient = 7;

std::vector<int64_t> declare_padding(Request& request, const aclIntArray* padding) {
  request.spell("padding", "pads");
  return request.int_array(padding, "padding");
}

void check_limits(const Request& request, size_t axes, const TensorArgument& x, const std::vector<int64_t>& pads,
                  bool may_lack_channels = false) {
  request.require_one_plain_format();
  require_rank(x, axes + 1, axes + 2);
  if (pads.size() != 2 * axes) fail("padding has {} entries but must have {}", pads.size(), 2 * axes);
  const size_t filled_axes = may_lack_channels && x.shape().size() == axes + 1 ? axes : axes + 1;
  if (std::ranges::count(std::span(x.shape()).last(filled_axes), 0) != 0) {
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
  Plan plan = plan_pad({.x = x, .pads = pads, .mode = family.mode, .y = y}, request.spelling());
  declare_copy(request, x, pullback::detail::read_by_pad(x.shape(), pads, family.mode));
  return plan;
}

Plan plan_backward(Request& request, const Family& family, size_t axes, const aclTensor* grad_output,
                   const aclTensor* self, const aclIntArray* padding, const aclTensor* grad_input) {
  const auto grad_y = request.input(grad_output, "gradOutput", "grad_y");
  const auto x = request.layout_input(self, "self");
  const auto pads = declare_padding(request, padding);
  const auto grad_x = request.output(grad_input, "gradInput", "grad_x");
  require_data_type(grad_y, family.backward_types);
  require_type_of(grad_y, {x});
  check_limits(request, axes, x, pads, family.mode != PadMode::Replicate && axes < 3);
  if (axes == 2 && family.mode != PadMode::Circular && x.data_type() == ACL_BF16 &&
      std::ranges::max(pads) > kWidestBFloat16Gradient) {
    fail("padding is {} but no amount may exceed {} in ACL_BF16", pads, kWidestBFloat16Gradient);
  }
  if (grad_x.shape() != x.shape()) fail("gradInput has shape {} but self has shape {}", grad_x.shape(), x.shape());
  return plan_pad_backward({.grad_y = grad_y, .pads = pads, .mode = family.mode, .grad_x = grad_x}, request.spelling());
}

void check_constant_limits(const Request& request, const TensorArgument& x, const std::vector<int64_t>& pads,
                           const TensorArgument& y) {
  require_data_type(x, kConstantTypes);
  require_type_of(x, {y});
  request.require_one_plain_format();
  require_rank(x, 0, kMaxAxes);
  const bool is_small_float = is_packed(x.data_type()) || std::ranges::count(kByteFloats, x.data_type()) != 0;
  if (is_small_float && std::ranges::any_of(pads, [](int64_t amount) { return amount < 0; }))
    fail("pad is {} but self has dtype {}, which may not be cropped", pads, data_type_name(x.data_type()));

  const Shape padded = padded_shape(x.shape(), pads, PadMode::Constant, request.spelling());
  if (std::ranges::count(std::span(padded).last(pads.size() / 2), 0) != 0 && std::ranges::max(pads) > 0)
    fail("pad is {}, which gives the shape {}, but no padded axis may end empty if any amount is positive", pads,
         padded);
  // The plan of a packed call sees bytes, so its messages would show other lengths than the caller's.
  if (is_packed(x.data_type()) && y.shape() != padded)
    fail("out has shape {} but must be {}, since self has shape {} and pad is {}", y.shape(), padded, x.shape(), pads);
}

PadArguments packed_arguments(const TensorArgument& x, std::vector<int64_t> pads, const TensorArgument& y) {
  if (!pads.empty() && (pads[0] % 2 != 0 || pads[1] % 2 != 0)) {
    fail("pad is {} but its first two amounts must be even, since {} has two elements in a byte", pads,
         data_type_name(x.data_type()));
  }
  for (size_t side = 0; side < std::min<size_t>(pads.size(), 2); ++side) pads[side] /= 2;
  return {.x = bytes_of_packed(x.tensor, x.name), .pads = std::move(pads), .y = bytes_of_packed(y.tensor, y.name)};
}

}  // namespace

aclnnStatus aclnnConstantPadNdGetWorkspaceSize(const aclTensor* self, const aclIntArray* pad, const aclScalar* value,
                                               aclTensor* out, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto x = request.input(self, "self", "x");
    request.spell("pad", "pads");
    const auto pads = request.int_array(pad, "pad");
    const ScalarObject scalar = request.scalar(value, "value");
    const size_t value_field = request.skip_field();
    const auto y = request.output(out, "out", "y");
    check_constant_limits(request, x, pads, y);
    PadArguments arguments =
        is_packed(x.data_type()) ? packed_arguments(x, pads, y) : PadArguments{.x = x, .pads = pads, .y = y};
    arguments.value =
        request.fill_field(value_field, arguments.x.dtype, convert_scalar(scalar, "value", x.data_type()));
    Plan plan = plan_pad(arguments, request.spelling());
    if (is_packed(x.data_type())) {
      request.only_copies();
    } else {
      declare_copy(request, x, pullback::detail::read_by_pad(x.shape(), pads, PadMode::Constant));
    }
    return plan;
  });
}
PULLBACK_SECOND_PHASE(aclnnConstantPadNd)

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
PULLBACK_PAD(aclnnReflectionPad1d, kReflection, 1)
PULLBACK_PAD(aclnnReflectionPad2d, kReflection, 2)
PULLBACK_PAD(aclnnReflectionPad3d, kReflection, 3)
PULLBACK_PAD(aclnnCircularPad2d, kCircular, 2)
PULLBACK_PAD(aclnnCircularPad3d, kCircular, 3)
