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
  int64_t streams = 0;
  int64_t source_rows = 0;
  int64_t result_rows = 0;
  int64_t columns = 0;
  int64_t tile_columns = 0;
  bool streams_results = false;

  /// A worker keeps a tile of the sources in `Wide` precision, then the totals of the dots, then the weights.
  int64_t tile_bytes() const { return source_rows * tile_columns * wide_size(dtype); }
  int64_t scratch_bytes() const {
    return round_up(tile_bytes() + result_rows * source_rows * (int64_t{sizeof(double)} + wide_size(dtype)),
                    kCacheLine);
  }
};

/// Runs tokens [first, last).
void mhc_post_tokens(const MhcPostJob& job, Addresses addresses, std::byte* scratch, int64_t first, int64_t last);

}  // namespace pullback
