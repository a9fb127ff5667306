// Which elements of x a slice or a pad reads. The aclnn layer tells its checker, which would otherwise assume
// that they read all of it.

#pragma once

#include <cstdint>
#include <vector>

#include "pullback/pad.h"
#include "pullback/slice.h"

namespace pullback::detail {

/// The positions `first + k * step`, for k below `count`, on one axis of x.
struct Selection {
  int64_t first;
  int64_t step;
  int64_t count;
};

// One selection for each axis of `shape`. The arguments must be ones that a plan has accepted.
std::vector<Selection> read_by_slice(const Shape& shape, const Ranges& ranges);
std::vector<Selection> read_by_slice(const Shape& shape, const Slice& slice);
std::vector<Selection> read_by_pad(const Shape& shape, const std::vector<int64_t>& pads, PadMode mode);

}  // namespace pullback::detail
