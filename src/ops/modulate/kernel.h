#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/common/floats.h"
#include "ops/common/matrices.h"
#include "ops/common/schedule.h"

namespace pullback {

/// Both directions are one pass over the rows of `source`, in which any part may be absent:
///
///     result = source * (scale + scale_offset) + shift
///     sums[0] = sum over rows of source * partner
///     sums[1] = sum over rows of source
///
/// A task is a segment of the rows in one tile of the columns. If there are several segments, their sums wait in the
/// workspace for a second step, which adds them in order.
struct ModulateJob {
  /// Rows that are added up in `Wide` precision before their sum joins a total in double.
  static constexpr int64_t kBlockRows = 128;
  /// Wide enough to keep most rows whole, which prefetches best. The scratch rows still fit the second-level cache.
  static constexpr int64_t kTileColumns = 4096;

  Matrices source, partner, scale, shift, result;
  Matrices sums[2];
  float scale_offset = 1;

  DType dtype = {};
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t segment_rows = 0;  ///< The last segment also takes the remainder.
  int64_t segments = 0;
  int64_t tiles = 0;
  int64_t scratch_columns = 0;  ///< The length of a row in scratch memory, and of a segment's sum.
  bool streams = false;

  /// A worker keeps the factor, the shift and two sums in `Wide` precision, and two totals in double.
  int64_t scratch_bytes() const { return scratch_columns * (4 * wide_size(dtype) + 2 * int64_t{sizeof(double)}); }
  int64_t sum_count() const { return (sums[0] ? 1 : 0) + (sums[1] ? 1 : 0); }
  /// What one task leaves for the second step.
  int64_t partial_bytes() const { return segments > 1 ? sum_count() * scratch_columns * wide_size(dtype) : 0; }
};

struct ModulateMemory {
  Addresses addresses;
  std::byte* scratch;   ///< This worker's.
  std::byte* partials;  ///< Everyone's, in the order of the tasks.
};

/// Runs tasks [first, last), numbered by batch, then tile, then segment.
void modulate_segments(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);

/// The second step, for tiles [first, last), numbered by batch, then tile.
void modulate_totals(const ModulateJob& job, const ModulateMemory& memory, int64_t first, int64_t last);

}  // namespace pullback
