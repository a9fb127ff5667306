#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/remap/remap.h"

namespace pullback {

/// Sums of up to this many elements are done in `Wide` precision, and longer ones in double.
inline constexpr int64_t kShortSum = 32;

/// The last axis gives the output's columns, the one before it the rows, and the others number sheets of rows.
struct RemapJob {
  /// Each axis is longer than 1 in the input or the output, and neither has more than 2^48 elements.
  static constexpr size_t kMostAxes = 96;

  std::vector<Axis> axes;
  DType dtype = {};
  int64_t element_size = 0;
  bool streams = false;

  /// A task is a window of one row. Only rows longer than a chunk have several.
  int64_t window_columns = 0;
  int64_t windows = 0;

  /// The output is put together in bands of this size, in the first-level cache, one span of columns after another.
  int64_t band_rows = 0;
  int64_t band_columns = 0;

  /// How many rows ahead to prefetch, or zero if rows are long enough to prefetch along them.
  int64_t rows_ahead = 0;

  const Axis& rows() const { return axes[axes.size() - 2]; }
  const Axis& columns() const { return axes.back(); }
};

struct RemapMemory {
  const std::byte* input;
  std::byte* output;
  const std::byte* fill;  ///< Null for zero.
};

/// Runs tasks [first, last), numbered by sheet, then row, then window.
void remap_tasks(const RemapJob& job, const RemapMemory& memory, int64_t first, int64_t last);

}  // namespace pullback
