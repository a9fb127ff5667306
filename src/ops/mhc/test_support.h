#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "ops/common/floats.h"
#include "ops/mhc/reference.h"
#include "ops/testing/checks.h"

namespace pullback {

inline Shape followed_by(Shape shape, std::initializer_list<int64_t> last) {
  shape.insert(shape.end(), last);
  return shape;
}

/// For results of many steps, whose error follows the largest of them rather than each one's own terms. That counts as
/// at least `floor`.
inline void expect_near_largest(const Array& actual, const Values& expected, int64_t roundings, double floor = 1) {
  for (const double value : expected) floor = std::max(floor, std::abs(value));
  expect_close(actual, expected, Values(expected.size(), floor), roundings);
}

}  // namespace pullback
