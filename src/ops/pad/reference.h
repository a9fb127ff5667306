#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ops/testing/values.h"
#include "pullback/pad.h"

namespace pullback::reference {

/// The position in x, of length `n`, that position `j + left` of y copies.
inline int64_t pad_origin(int64_t j, int64_t n, int64_t left, int64_t right, PadMode mode) {
  switch (mode) {
    case PadMode::Constant: return j >= 0 && j < n ? j : kNowhere;
    case PadMode::Replicate: return std::clamp<int64_t>(j, 0, n - 1);
    case PadMode::Reflect: return j < 0 ? -j : j >= n ? 2 * (n - 1) - j : j;
    case PadMode::Circular: break;
  }
  const int64_t kept = n + std::min<int64_t>(left, 0) + std::min<int64_t>(right, 0);
  const int64_t start = std::max<int64_t>(-left, 0);
  return start + ((j - start) % kept + kept) % kept;
}

/// For valid pads. The forward pass is `gather` with these, and the backward pass `scatter_add`.
inline Origins pad_origins(const Shape& shape, std::vector<int64_t> pads, PadMode mode) {
  pads.resize(2 * shape.size());
  Origins origins{0};
  for (const int64_t length : shape) {
    const int64_t left = pads[pads.size() - 2];
    const int64_t right = pads.back();
    pads.resize(pads.size() - 2);
    Origins positions;
    for (int64_t j = -left; j < length + right; ++j) positions.push_back(pad_origin(j, length, left, right, mode));
    origins = with_axis(origins, length, positions);
  }
  return origins;
}

}  // namespace pullback::reference
