#pragma once

#include <cstdint>

#include "ops/testing/values.h"

namespace pullback::reference {

/// Plain loops in double.
struct MhcPost {
  int64_t tokens;
  int64_t streams;
  int64_t columns;

  /// The inputs, or their gradients.
  struct Tensors {
    Values x, h_res, h_out, h_post;
  };

  Values forward(const Tensors& in) const {
    Values y(in.x.size());
    for_each_term([&](int64_t out, int64_t weight, int64_t row) { y[out] += in.h_res[weight] * in.x[row]; },
                  [&](int64_t out, int64_t weight, int64_t row) { y[out] += in.h_post[weight] * in.h_out[row]; });
    return y;
  }

  Tensors backward(const Values& grad_y, const Tensors& in) const {
    Tensors grad{Values(in.x.size()), Values(in.h_res.size()), Values(in.h_out.size()), Values(in.h_post.size())};
    for_each_term(
        [&](int64_t out, int64_t weight, int64_t row) {
          grad.x[row] += in.h_res[weight] * grad_y[out];
          grad.h_res[weight] += in.x[row] * grad_y[out];
        },
        [&](int64_t out, int64_t weight, int64_t row) {
          grad.h_out[row] += in.h_post[weight] * grad_y[out];
          grad.h_post[weight] += in.h_out[row] * grad_y[out];
        });
    return grad;
  }

 private:
  // Gives the indices of y[j, d], h_res[i, j] and x[i, d] to `stream`, and of y[j, d], h_post[j] and h_out[d] to
  // `block`.
  template <class Stream, class Block>
  void for_each_term(const Stream& stream, const Block& block) const {
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t j = t * streams; j < (t + 1) * streams; ++j) {
        for (int64_t i = t * streams; i < (t + 1) * streams; ++i) {
          const int64_t weight = i * streams + j % streams;
          for (int64_t d = 0; d < columns; ++d) stream(j * columns + d, weight, i * columns + d);
        }
        for (int64_t d = 0; d < columns; ++d) block(j * columns + d, j, t * columns + d);
      }
    }
  }
};

}  // namespace pullback::reference
