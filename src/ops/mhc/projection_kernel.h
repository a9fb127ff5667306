#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/common/floats.h"
#include "ops/common/matrices.h"
#include "ops/common/schedule.h"

namespace pullback::mhc {

/// The skinny product `fn . (v * gamma)`, where `v` is a token's streams flattened.
struct Projection {
  Matrices x, fn, gamma;
  DType dtype = {};
  int64_t streams = 0;
  int64_t columns = 0;
  int64_t outputs = 0;

  /// The product goes by in strips of this many bytes of each row, once widened.
  static constexpr int64_t kStripBytes = 2048;
  /// A line more, so that the rows of a strip do not share the sets of a cache.
  static constexpr int64_t kStripPitch = kStripBytes + kCacheLine;

  /// A strip of each token, and a vector for each of its sums.
  int64_t scratch_bytes(int64_t tokens) const { return tokens * (kStripPitch + (outputs + 1) * kCacheLine); }

  /// Gives `totals` the products of each of `count` tokens, followed by `v . v`.
  void run(Addresses addresses, int64_t first, int64_t count, std::byte* scratch, double* totals) const;
};

/// What remains of the backward pass once each token has its *record*: `outputs` factors `m`, a factor `c` of its own
/// streams, N weights `pre`, and if `mixes` the N * N of `h_res`.
///
///     grad_x[i] = (transpose(fn) . m)[i] * gamma[i] + c * x[i] + pre[i] * grad_in + (h_res . residual)[i]
///     products  = sum over tokens of outer(m, v)
///     grad_fn   = products * gamma,  grad_gamma = sum over outputs of products * fn
///
/// A task owns a range of columns, in one stream or in all, so no two tasks add to one element.
struct ProjectionBackward {
  Projection forward;
  Matrices grad_in, residual, grad_x, grad_fn, grad_gamma;
  bool mixes = false;
  bool streams_results = false;
  int64_t task_columns = 0;
  int64_t task_streams = 0;
  bool needs_totals = false;  ///< Whether a run may be longer than `kBlocksInFloat`.

  /// Tokens are added in registers in blocks, the blocks in the wide dtype, and beyond that in double.
  static constexpr int64_t kBlock = 48;
  static constexpr int64_t kBlocksInFloat = 64;

  int64_t record_size() const { return forward.outputs + 1 + forward.streams * (mixes ? forward.streams + 1 : 1); }
  int64_t tasks() const { return divide_up(forward.columns, task_columns) * (forward.streams / task_streams); }

  /// The scratch memory consists of rows of this many bytes.
  int64_t pitch_bytes() const { return task_columns * wide_size(forward.dtype) + kCacheLine; }
  int64_t product_rows() const { return task_streams * forward.outputs; }
  int64_t residual_rows() const { return !residual ? 0 : mixes ? forward.streams : 1; }
  int64_t scratch_bytes() const {
    return pitch_bytes() *
           (product_rows() * (needs_totals ? 4 : 2) + task_streams + kBlock * (2 + residual_rows()) + kSpareRows);
  }
  static constexpr int64_t kSpareRows = 6;

  /// Runs a task on `count` tokens. The gradients of parameters are added to, unless `first` is zero.
  void run(Addresses addresses, int64_t task, int64_t first, int64_t count, const void* records,
           std::byte* scratch) const;
};

}  // namespace pullback::mhc
