#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/common/floats.h"
#include "ops/common/matrices.h"

namespace pullback::mhc {

/// Tokens lie in the lanes of vectors, this many at a time. Two vectors side by side hide the latency of a division.
inline constexpr int64_t kGroup = 32;

/// With more, the sizes of scratch memory could overflow, and `fn` would be too large to be a tensor.
inline constexpr int64_t kMaxStreams = 1 << 16;

/// The matrix and the sums of every step, as the NPU saves them for its backward pass.
struct Trace {
  Matrices matrices, sums;  ///< Those of step 0.
  int64_t matrix_step = 0;  ///< In bytes, like `sum_step`.
  int64_t sum_step = 0;
  int64_t width = 0;  ///< Rows are padded to this length with zeros.

  explicit operator bool() const { return matrices || sums; }
};

/// Sinkhorn's iteration on a group of tokens. Callers put their values into *planes* at the start of the scratch
/// memory, and find the results there.
struct Sinkhorn {
  DType dtype = {};  ///< float32 or float64.
  int64_t size = 0;
  int64_t iters = 0;
  double eps = 0;
  /// Forward, the trace is written. Backward, it takes the place of the logits, under the NPU's published formula.
  Trace trace = {};
  bool takes_minus_infinity = true;

  int64_t plane_bytes() const { return size * size * kGroup * wide_size(dtype); }
  int64_t forward_bytes() const { return plane_bytes() + size * kGroup * wide_size(dtype); }
  int64_t backward_bytes() const { return 3 * plane_bytes() + 2 * iters * size * kGroup * wide_size(dtype); }

  /// Element `i * size + j` of token `t` is at index `(i * size + j) * kGroup + t`.
  template <class W>
  W* values(std::byte* scratch) const {
    return reinterpret_cast<W*>(scratch);
  }
  template <class W>
  W* gradients(std::byte* scratch) const {
    return reinterpret_cast<W*>(scratch + plane_bytes());
  }

  /// Replaces the logits in `values` by the result, for `count` tokens from token `first`.
  void forward(Addresses addresses, int64_t first, int64_t count, std::byte* scratch) const;
  /// Replaces the gradient of the result by that of the logits, and spoils `values`.
  void backward(Addresses addresses, int64_t first, int64_t count, std::byte* scratch) const;
};

/// Sinkhorn from `logits` to `result`, or with `grad_y` from those two to the gradient.
struct SinkhornTensors {
  Sinkhorn sinkhorn;
  DType dtype = {};
  Matrices logits, grad_y, result;

  void run(Addresses addresses, int64_t first, int64_t count, std::byte* scratch) const;
};

}  // namespace pullback::mhc
