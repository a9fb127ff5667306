#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "pullback/tensor.h"

namespace pullback {

/// The elements of a tensor in row-major order, which is what the references compute with.
using Values = std::vector<double>;

inline int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

/// For each element of y, the element of x that it copies, or `kNowhere`.
using Origins = std::vector<int64_t>;
inline constexpr int64_t kNowhere = -1;

/// Extends `origins` by an inner axis, on which x has `length` and y reads `positions`.
inline Origins with_axis(const Origins& origins, int64_t length, const Origins& positions) {
  Origins result;
  result.reserve(origins.size() * positions.size());
  for (const int64_t outer : origins) {
    for (const int64_t inner : positions)
      result.push_back(outer == kNowhere || inner == kNowhere ? kNowhere : outer * length + inner);
  }
  return result;
}

inline Values gather(const Values& x, const Origins& origins, double fill = 0) {
  Values y;
  y.reserve(origins.size());
  for (const int64_t origin : origins) y.push_back(origin == kNowhere ? fill : x[origin]);
  return y;
}

/// The gradient of `gather`, for an x of `count` elements.
inline Values scatter_add(const Values& grad_y, const Origins& origins, int64_t count) {
  Values grad_x(count);
  for (size_t i = 0; i < origins.size(); ++i) {
    if (origins[i] != kNowhere) grad_x[origins[i]] += grad_y[i];
  }
  return grad_x;
}

}  // namespace pullback
