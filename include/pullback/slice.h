#pragma once

#include <cstdint>
#include <vector>

#include "pullback/plan.h"
#include "pullback/tensor.h"

namespace pullback {

/// Python's `start:end:step` on some axes: entry i of each list is for `axes[i]`, and the other axes stay whole. A
/// negative bound counts from the end, and bounds are clamped, so `INT64_MIN` and `INT64_MAX` stand for none.
///
///     x[:, 1:, ::-2]  is  {.starts = {1, INT64_MAX}, .ends = {INT64_MAX, INT64_MIN}, .axes = {1, 2}, .steps = {1, -2}}
struct Ranges {
  std::vector<int64_t> starts = {};
  std::vector<int64_t> ends = {};
  std::vector<int64_t> axes = {};   ///< Distinct, and negative to count from the last. None at all means 0, 1, 2...
  std::vector<int64_t> steps = {};  ///< Not zero. None at all means 1 for each.
};

/// `y = x[ranges]`, for any dtype.
struct SliceArguments {
  Tensor x;
  Ranges ranges;
  Tensor y;
};

/// `grad_x[ranges] = grad_y`, with zeros elsewhere, for any dtype.
struct SliceBackwardArguments {
  Tensor grad_y;
  Ranges ranges;
  Tensor grad_x;
};

/// A NumPy subscript in TensorFlow's encoding. Entry i of the lists and bit i of the masks describe item i of the
/// subscript, which need not be axis i. Bits beyond the last entry are ignored.
///
///     x[1:, None, ..., -1]  is  {.begin = {1, 0, 0, -1}, .end = {0, 0, 0, 0}, .strides = {1, 1, 1, 1},
///                                .end_mask = 1, .ellipsis_mask = 4, .new_axis_mask = 2, .shrink_axis_mask = 8}
struct Slice {
  std::vector<int64_t> begin = {};
  std::vector<int64_t> end = {};
  std::vector<int64_t> strides = {};
  int64_t begin_mask = 0;        ///< The range has no begin.
  int64_t end_mask = 0;          ///< The range has no end.
  int64_t ellipsis_mask = 0;     ///< The item is `...`. This wins over the other masks.
  int64_t new_axis_mask = 0;     ///< The item is `None`. This wins over `shrink_axis_mask`.
  int64_t shrink_axis_mask = 0;  ///< The item is the single index `begin[i]`.
};

/// `y = x[slice]`, for any dtype.
struct StridedSliceArguments {
  Tensor x;
  Slice slice;
  Tensor y;
};

/// `grad_x[slice] = grad_y`, with zeros elsewhere, for any dtype.
struct StridedSliceBackwardArguments {
  Tensor grad_y;
  Slice slice;
  Tensor grad_x;
};

/// The shape of `y` for an `x` of `shape`. Throws `InvalidArgument` if the ranges or the slice do not fit it.
PULLBACK_API Shape sliced_shape(const Shape& shape, const Ranges& ranges, const Spelling& spelling = {});
PULLBACK_API Shape sliced_shape(const Shape& shape, const Slice& slice, const Spelling& spelling = {});

PULLBACK_API Plan plan_slice(const SliceArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_slice_backward(const SliceBackwardArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_strided_slice(const StridedSliceArguments& arguments, const Spelling& spelling = {});
PULLBACK_API Plan plan_strided_slice_backward(const StridedSliceBackwardArguments& arguments,
                                              const Spelling& spelling = {});

inline void slice(const SliceArguments& arguments) { plan_slice(arguments).run(); }
inline void slice_backward(const SliceBackwardArguments& arguments) { plan_slice_backward(arguments).run(); }
inline void strided_slice(const StridedSliceArguments& arguments) { plan_strided_slice(arguments).run(); }
inline void strided_slice_backward(const StridedSliceBackwardArguments& arguments) {
  plan_strided_slice_backward(arguments).run();
}

}  // namespace pullback
