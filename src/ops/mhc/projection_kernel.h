#pragma once

#include <algorithm>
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
  int64_t element_size = 0;
  int64_t token_step = 0;  ///< The usual distance between the streams of two tokens, in bytes.

  /// The product goes by in strips of this many columns.
  static constexpr int64_t kStrip = 512;

  /// A vector for each sum of each token, and a buffer for its strip.
  int64_t scratch_bytes(int64_t tokens) const { return tokens * ((outputs + 1) * kCacheLine + kStrip * element_size); }

  /// Gives `totals` `v . v` and then the products, for each of `count` tokens.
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
  bool needs_totals = false;  ///< Whether a run may be longer than `kLongestSum`.

  /// This many tokens are added in the wide dtype, and beyond that in double.
  static constexpr int64_t kLongestSum = 480;
  static constexpr int64_t kTallestTile = 6;

  int64_t record_size() const { return forward.outputs + 1 + forward.streams * (mixes ? forward.streams + 1 : 1); }
  /// A remainder of less than a pack goes to the last task.
  int64_t column_tasks() const {
    return std::max<int64_t>(divide_up(forward.columns - kWidestPack + 1, task_columns), 1);
  }
  int64_t tasks() const { return column_tasks() * (forward.streams / task_streams); }

  /// The scratch memory consists of rows of this many elements: parameters, their gradients, and buffers.
  int64_t room() const { return task_columns + kWidestPack; }
  int64_t product_rows() const { return task_streams * forward.outputs; }
  int64_t mixed_rows() const { return mixes ? kTallestTile * task_streams : 0; }
  int64_t buffer_rows() const { return 3 * kTallestTile + (mixes ? forward.streams : 0); }
  int64_t scratch_bytes() const {
    const int64_t wide_rows = 2 * product_rows() + task_streams + 1 + mixed_rows();
    return room() * (wide_rows * wide_size(forward.dtype) + (needs_totals ? product_rows() * 8 : 0) +
                     buffer_rows() * forward.element_size);
  }

  /// Runs a task on `count` tokens. The gradients of parameters are added to, unless `first` is zero.
  void run(Addresses addresses, int64_t task, int64_t first, int64_t count, const void* records,
           std::byte* scratch) const;
};

}  // namespace pullback::mhc
