#pragma once

#include <cstdint>

#include "ops/common/matrices.h"

namespace pullback::mhc {

/// The passes between a token's N streams and its one row, for tokens [first, last).
struct Fold {
  Matrices streams, row;
  DType dtype = {};
  int64_t tokens = 0;
  int64_t count = 0;
  int64_t columns = 0;
  int64_t token_step = 0;  ///< The usual distance between the streams of two tokens, in bytes.
  bool streams_results = false;

  /// `streams[i] = row`.
  void spread(Addresses addresses, int64_t first, int64_t last) const;

  /// `row = sum over i of weights[i] * streams[i]`. `weights` has N of the wide dtype for each token, or is null for
  /// ones. Meanwhile it prefetches the first `prefetched` streams of the token `ahead` later.
  void sum(Addresses addresses, int64_t first, int64_t last, const void* weights, int64_t ahead,
           int64_t prefetched) const;

  /// `results[i] = streams[i] . row`, with N results for each token.
  void dots(Addresses addresses, int64_t first, int64_t last, double* results) const;
};

}  // namespace pullback::mhc
