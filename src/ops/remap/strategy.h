#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/remap/kernel.h"

namespace pullback {

inline int64_t most_addends(const Axis& axis) {
  return std::ranges::max_element(axis.spans, {}, &Span::addends)->addends;
}

inline bool is_spaced(const Axis& axis) {
  return std::ranges::any_of(axis.spans, [](const Span& span) { return span.spacing > 1; });
}

inline bool is_one_copy(const Axis& axis) {
  return axis.spans.size() == 1 && axis.spans[0].addends == 1 && !is_spaced(axis);
}

/// Decides how the kernel goes through the axes of `job`: tiles, bands, order and prefetching. None of it changes a
/// result. Leaves at least two axes.
void choose_strategy(RemapJob& job, int64_t output_bytes, int64_t window_bytes);

}  // namespace pullback
