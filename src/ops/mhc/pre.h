// One mechanism for `mhc_pre`, `mhc_head` and the NPU's forms of them. Each projects a token to logits, and turns the
// first N of them into the weights that fold the streams. The forms differ in what follows those N.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/mhc/layout.h"
#include "ops/mhc/projection_kernel.h"
#include "ops/mhc/sinkhorn_kernel.h"

namespace pullback::mhc {

/// Stands for a tensor that a form does not have.
inline const Operand kAbsent;

/// With its arithmetic, a byte of these operators takes about as long as this many take to move.
inline constexpr int64_t kCostOfAByte = 4;

/// The parts of the logits, each of which has a scale of its own.
struct Parts {
  int64_t pre = 0;
  int64_t post = 0;
  int64_t res_rows = 0;
  int64_t res_columns = 0;

  /// These refuse streams so many or so long that the sizes would overflow.
  static Parts of_layer(const Layout& layout);
  static Parts of_head(const Layout& layout);

  int64_t outputs() const { return pre + post + res_rows * res_columns; }
  int64_t part_of(int64_t output) const { return output < pre ? 0 : output < pre + post ? 1 : 2; }
};

/// The parameters, or their gradients.
struct Parameters {
  const Operand& fn;
  const Operand& scale;
  const Operand& base;
  const Operand& gamma = kAbsent;

  void check(const Layout& layout, const Parts& parts, int64_t scales) const;
  Projection projection(const Layout& layout, const Parts& parts) const;
};

/// Both passes compute a logit from the saved values, so they agree to the bit.
template <class W>
W logit(W scale, W mix, W inv_rms, W base) {
  return static_cast<W>(double{scale} * mix * inv_rms + base);
}

template <class W>
W sigmoid(W z) {
  return 1 / (1 + std::exp(-z));
}

/// Every tensor has been checked, and any output may be absent.
struct Pre {
  Parts parts;
  Matrices h_pre, h_post, h_res, h_mix, inv_rms;
  Sinkhorn sinkhorn = {};  ///< Skipped if it has no iterations. Its eps is also that of the weights.
  double norm_eps = 0;
  double post_eps = 0;
  bool clears_res = false;  ///< For a form without logits for `h_res`.
};

Plan finish_pre(const Layout& layout, const Parameters& parameters, const Operand& h_in, Pre pre);

/// Weights that are given take the place of those that the logits would give.
struct PreBackward {
  Parts parts;
  Matrices grad_h_post, grad_h_res, h_mix, inv_rms;
  Matrices h_pre = {}, h_post = {};
  Matrices residual = {}, h_res = {};
  Matrices grad_x;
  Sinkhorn sinkhorn = {};
};

Plan finish_pre_backward(const Layout& layout, const Parameters& parameters, const Parameters& gradients,
                         const Operand& grad_h_in, PreBackward pre);

}  // namespace pullback::mhc
