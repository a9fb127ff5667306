#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/testing/values.h"
#include "pullback/slice.h"

namespace pullback::reference {

/// The positions that Python's `begin:end:step` visits on an axis of length `n`.
inline Origins range_positions(int64_t n, int64_t begin, int64_t end, int64_t step) {
  if (begin < 0) begin += n;
  if (end < 0) end += n;
  Origins positions;
  if (step > 0) {
    for (int64_t i = std::max<int64_t>(begin, 0); i < std::min(end, n); i += step) positions.push_back(i);
  } else {
    for (int64_t i = std::min(begin, n - 1); i > std::max<int64_t>(end, -1); i += step) positions.push_back(i);
  }
  return positions;
}

/// For a slice that is one range for each leading axis, with no masks. The masks are tested against NumPy itself.
/// The forward pass is `gather` with these, and the backward pass `scatter_add`.
inline Origins slice_origins(const Shape& shape, const Slice& slice) {
  Origins origins{0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t n = shape[axis];
    origins = with_axis(origins, n,
                        axis < slice.begin.size()
                            ? range_positions(n, slice.begin[axis], slice.end[axis], slice.strides[axis])
                            : range_positions(n, 0, n, 1));
  }
  return origins;
}

}  // namespace pullback::reference
