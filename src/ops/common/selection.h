// Which elements of x a slice or a pad reads. The shared library exports these for the aclnn layer's checks; they are
// not part of the public interface.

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
PULLBACK_API std::vector<Selection> read_by_slice(const Shape& shape, const Ranges& ranges);
PULLBACK_API std::vector<Selection> read_by_slice(const Shape& shape, const Slice& slice);
PULLBACK_API std::vector<Selection> read_by_pad(const Shape& shape, const std::vector<int64_t>& pads, PadMode mode);

}  // namespace pullback::detail
