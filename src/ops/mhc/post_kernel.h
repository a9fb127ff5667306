#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/common/floats.h"
#include "ops/common/matrices.h"
#include "ops/common/schedule.h"

namespace pullback {

/// The rows of the streams, with the block's row below them. Either part may be absent.
struct Stacked {
  Matrices streams;
  Matrices block;
};

/// With `h_out` stacked below `x`, and `h_post` below `h_res`, each token is a product of small matrices:
///
///     forward:   results = transpose(weights) * sources
///     backward:  results = weights * sources,  dots = partners * transpose(sources)
struct MhcPostJob {
  Stacked sources, weights, partners, results, dots;
  bool is_forward = false;

  DType dtype = {};
  int64_t element_size = 0;
  int64_t tokens = 0;
  int64_t streams = 0;
  int64_t source_rows = 0;
  int64_t result_rows = 0;
  int64_t columns = 0;
  int64_t tile_columns = 0;
  bool streams_results = false;

  /// A worker keeps a vector for each dot, a buffer and two pointers for each input, the dots' totals, and the weights.
  int64_t sum_columns() const { return is_forward ? 0 : round_up(streams, 2); }
  int64_t input_rows() const { return source_rows + (is_forward ? 0 : result_rows); }
  int64_t buffers_offset() const { return result_rows * sum_columns() * kCacheLine; }
  int64_t pointers_offset() const { return buffers_offset() + input_rows() * tile_columns * element_size; }
  int64_t totals_offset() const { return pointers_offset() + (2 * input_rows() + 1) * 8; }
  int64_t scratch_bytes() const { return round_up(totals_offset() + result_rows * source_rows * 16, kCacheLine); }
};

/// Runs tokens [first, last).
void mhc_post_tokens(const MhcPostJob& job, Addresses addresses, std::byte* scratch, int64_t first, int64_t last);

}  // namespace pullback
