#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ops/remap/remap.h"
#include "ops/remap/table.h"

namespace pullback {

/// Sums of up to this many elements are done in `Wide` precision, and longer ones in double.
inline constexpr int64_t kShortSum = 32;

/// Further than other kernels prefetch, since this one spends so little time on each line.
inline constexpr int64_t kRemapPrefetchBytes = 6144;

/// How many tiles share each look at their table.
inline constexpr int kTilesAtOnce = 4;

/// How a step goes through its part of a band. The processor's own prefetching decides which is best.
enum class Order : uint8_t {
  Along,
  Backwards,  ///< Along each row from its end, so that reversed rows are read in their order in memory.
  Down,       ///< All rows for each block of columns. Reading along would fetch the gaps between the rows too.
};

/// The last axis gives the output's columns, the one before it the rows, and the others number sheets of rows.
struct RemapJob {
  /// Each axis is longer than 1 in the input or the output, and neither has more than 2^48 elements.
  static constexpr size_t kMaxAxes = 96;

  std::vector<Axis> axes;
  DType dtype = {};
  int64_t element_size = 0;
  bool streams = false;
  int64_t most_addends = 0;  ///< Of any element, counted up to `kShortSum + 1`.

  /// If there is one, each row is a tile, and the last axis only gives its length.
  std::optional<TileTable> table;

  /// If there is one, it is written under all of a short row, in whole vectors, and then the columns that differ.
  std::optional<Span> underlay;

  /// A task is a window of one row. Only rows longer than a chunk have several.
  int64_t window_columns = 0;
  int64_t windows = 0;

  /// The output is put together in bands, in the first-level cache. A band is `band_rows` rows or, if that is zero,
  /// about `band_elements` of one row.
  int64_t band_rows = 0;
  int64_t band_elements = 0;

  /// How far to prefetch, to the same column of a later row, or zero if rows are long enough to prefetch along them.
  int64_t ahead = 0;
  Order order = Order::Along;
  /// Whether rows are about as long in the input, and as close together, so that the writer can prefetch them too.
  bool writer_prefetches = false;
  /// How far it is in the input to the next sheet, or zero if its edges are not to be prefetched.
  int64_t sheet_pitch = 0;

  const Axis& rows() const { return axes[axes.size() - 2]; }
  const Axis& columns() const { return axes.back(); }
};

struct RemapMemory {
  const std::byte* input;
  std::byte* output;
  const std::byte* fill;  ///< Null for zero.
};

/// The kernel for this machine. A table suits only the kernel that it was made for.
struct RemapKernel {
  /// Runs tasks [first, last), numbered by sheet, then row, then window.
  void (*run)(const RemapJob& job, const RemapMemory& memory, int64_t first, int64_t last);
  int64_t window_bytes;  ///< Of its tables, or zero if it takes none.
};

RemapKernel remap_kernel(int64_t element_size);

}  // namespace pullback
