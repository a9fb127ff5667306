#include "pullback/slice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "acl/operators/copies.h"
#include "acl/operators/data_type_sets.h"
#include "acl/operators/request.h"
#include "aclnnop/aclnn_slice.h"
#include "aclnnop/aclnn_slice_v2.h"
#include "aclnnop/aclnn_strided_slice.h"
#include "aclnnop/aclnn_strided_slice_grad.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

constexpr auto kRangeTypes = combine(kFloats, std::array{ACL_INT8, ACL_UINT8, ACL_INT32, ACL_INT64, ACL_BOOL});
constexpr auto kForwardTypes =
    combine(kFloats, kIntegers,
            std::array{ACL_BOOL, ACL_COMPLEX32, ACL_COMPLEX64, ACL_HIFLOAT8, ACL_FLOAT8_E5M2, ACL_FLOAT8_E4M3FN});
constexpr auto kBackwardTypes = combine(kFloats, kIntegers, std::array{ACL_DOUBLE, ACL_COMPLEX32, ACL_COMPLEX64});

struct Mask {
  std::string_view name;
  std::string_view field;
  int64_t Slice::* bits;
};
constexpr std::array<Mask, 5> kMasks = {{{"beginMask", "begin_mask", &Slice::begin_mask},
                                         {"endMask", "end_mask", &Slice::end_mask},
                                         {"ellipsisMask", "ellipsis_mask", &Slice::ellipsis_mask},
                                         {"newAxisMask", "new_axis_mask", &Slice::new_axis_mask},
                                         {"shrinkAxisMask", "shrink_axis_mask", &Slice::shrink_axis_mask}}};

Slice declare_slice(Request& request, const aclIntArray* begin, const aclIntArray* end, const aclIntArray* strides,
                    const std::array<int64_t, kMasks.size()>& masks) {
  Slice slice = {request.int_array(begin, "begin"), request.int_array(end, "end"),
                 request.int_array(strides, "strides")};
  for (size_t i = 0; i < kMasks.size(); ++i) {
    request.spell(kMasks[i].name, kMasks[i].field);
    request.attribute(masks[i], kMasks[i].name);
    slice.*kMasks[i].bits = masks[i];
  }
  return slice;
}

void check_limits(const Request& request, const TensorArgument& input, std::span<const aclDataType> types,
                  const Slice& slice) {
  require_data_type(input, types);
  request.require_nd_format();
  require_rank(input, 0, kMaxAxes);
  // Upstream counts the bits beyond the last entry too.
  if (std::popcount(static_cast<uint64_t>(slice.ellipsis_mask)) > 1) {
    fail("ellipsisMask is {} but may have at most one bit set", slice.ellipsis_mask);
  }
}

// The gradient's document is stricter than TensorFlow.
void check_gradient_entries(const Shape& shape, const Slice& slice) {
  for (const Mask& mask : kMasks) {
    if (slice.*mask.bits < 0) fail("{} is {} but must not be negative", mask.name, slice.*mask.bits);
  }
  bool has_entry_without_axis = false;
  for (size_t entry = 0; entry < std::min<size_t>(slice.strides.size(), 63); ++entry) {
    const int64_t bit = int64_t{1} << entry;
    if (((slice.ellipsis_mask | slice.new_axis_mask) & bit) != 0) {
      has_entry_without_axis = true;
    } else if ((slice.shrink_axis_mask & bit) != 0 && slice.strides[entry] != 1) {
      fail("strides[{}] is {} but must be 1, because shrinkAxisMask marks that entry", entry, slice.strides[entry]);
    }
  }
  if (slice.begin.size() != shape.size() && !has_entry_without_axis) {
    fail("begin has {} entries but shape has {}; they may differ only with an ellipsis or a new axis",
         slice.begin.size(), shape.size());
  }
}

void check_range_limits(const Request& request, const TensorArgument& x) {
  require_data_type(x, kRangeTypes);
  request.require_nd_format();
  require_rank(x, 1, kMaxAxes);
}

Plan plan_ranges(Request& request, const TensorArgument& x, const Ranges& ranges, const TensorArgument& y) {
  Plan plan = plan_slice({.x = x, .ranges = ranges, .y = y}, request.spelling());
  declare_copy(request, x, pullback::detail::read_by_slice(x.shape(), ranges));
  return plan;
}

}  // namespace

aclnnStatus aclnnSliceGetWorkspaceSize(const aclTensor* self, int64_t dim, int64_t start, int64_t end, int64_t step,
                                       aclTensor* out, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto x = request.input(self, "self", "x");
    request.spell("dim", "axes");
    request.attribute(dim, "dim");
    request.attribute(start, "start");
    request.attribute(end, "end");
    request.attribute(step, "step");
    const auto y = request.output(out, "out", "y");
    check_range_limits(request, x);
    if (step <= 0) fail("step is {} but must be positive", step);
    return plan_ranges(request, x, {{start}, {end}, {dim}, {step}}, y);
  });
}
PULLBACK_SECOND_PHASE(aclnnSlice)

aclnnStatus aclnnSliceV2GetWorkspaceSize(const aclTensor* self, const aclIntArray* starts, const aclIntArray* ends,
                                         const aclIntArray* axes, const aclIntArray* steps, aclTensor* out,
                                         uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto x = request.input(self, "self", "x");
    const Ranges ranges = {request.int_array(starts, "starts"), request.int_array(ends, "ends"),
                           request.int_array(axes, "axes"), request.int_array(steps, "steps")};
    const auto y = request.output(out, "out", "y");
    check_range_limits(request, x);
    // The C++ operator has defaults for these two.
    if (ranges.axes.size() != ranges.starts.size() || ranges.steps.size() != ranges.starts.size()) {
      fail("starts, axes and steps have lengths {}, {} and {} but must be equally long", ranges.starts.size(),
           ranges.axes.size(), ranges.steps.size());
    }
    if (std::ranges::any_of(ranges.steps, [](int64_t step) { return step <= 0; }))
      fail("steps is {} but each must be positive", ranges.steps);
    return plan_ranges(request, x, ranges, y);
  });
}
PULLBACK_SECOND_PHASE(aclnnSliceV2)

aclnnStatus aclnnStridedSliceGetWorkspaceSize(const aclTensor* self, const aclIntArray* begin, const aclIntArray* end,
                                              const aclIntArray* strides, int64_t beginMask, int64_t endMask,
                                              int64_t ellipsisMask, int64_t newAxisMask, int64_t shrinkAxisMask,
                                              aclTensor* out, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const auto x = request.input(self, "self", "x");
    const Slice slice =
        declare_slice(request, begin, end, strides, {beginMask, endMask, ellipsisMask, newAxisMask, shrinkAxisMask});
    const auto y = request.output(out, "out", "y");
    check_limits(request, x, kForwardTypes, slice);
    require_rank(y, 0, kMaxAxes);
    StridedSliceArguments arguments = {x, slice, y};
    // Upstream does not look at the shape of out when there is nothing to copy.
    if (x.is_empty() && y.is_empty()) arguments.y = Tensor(nullptr, arguments.y.dtype, sliced_shape(x.shape(), slice));
    Plan plan = plan_strided_slice(arguments, request.spelling());
    declare_copy(request, x, pullback::detail::read_by_slice(x.shape(), slice));
    return plan;
  });
}
PULLBACK_SECOND_PHASE(aclnnStridedSlice)

aclnnStatus aclnnStridedSliceGradGetWorkspaceSize(const aclIntArray* shape, const aclIntArray* begin,
                                                  const aclIntArray* end, const aclIntArray* strides,
                                                  const aclTensor* dy, int64_t beginMask, int64_t endMask,
                                                  int64_t ellipsisMask, int64_t newAxisMask, int64_t shrinkAxisMask,
                                                  const aclTensor* out, uint64_t* workspaceSize,
                                                  aclOpExecutor** executor) {
  return first_phase(__func__, workspaceSize, executor, [&](Request& request) {
    const Shape lengths = request.int_array(shape, "shape");
    const Slice slice =
        declare_slice(request, begin, end, strides, {beginMask, endMask, ellipsisMask, newAxisMask, shrinkAxisMask});
    const auto grad_y = request.input(dy, "dy", "grad_y");
    const auto grad_x = request.output(out, "out", "grad_x");
    check_limits(request, grad_y, kBackwardTypes, slice);
    if (lengths.size() - std::ranges::count(lengths, 1) > kMaxAxes) {
      fail("shape is {} but may have at most {} entries other than 1", lengths, kMaxAxes);
    }
    if (grad_x.shape() != lengths) fail("out has shape {} but shape is {}", grad_x.shape(), lengths);
    check_gradient_entries(lengths, slice);
    request.only_copies();
    return plan_strided_slice_backward({.grad_y = grad_y, .slice = slice, .grad_x = grad_x}, request.spelling());
  });
}
PULLBACK_SECOND_PHASE(aclnnStridedSliceGrad)
