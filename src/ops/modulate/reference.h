#pragma once

#include <cstdint>

#include "ops/testing/values.h"

namespace pullback::reference {

/// Plain loops in double. `x` is [batch, rows, columns]; `scale` and `shift` are [batch, columns].
struct Modulate {
  int64_t batch;
  int64_t rows;
  int64_t columns;

  struct Gradients {
    Values x, scale, shift;
  };

  int64_t per_column(int64_t element) const { return element / (rows * columns) * columns + element % columns; }

  Values forward(const Values& x, const Values& scale, const Values& shift) const {
    Values y(x.size());
    for (int64_t i = 0; i < std::ssize(x); ++i) y[i] = x[i] * (1 + scale[per_column(i)]) + shift[per_column(i)];
    return y;
  }

  Gradients backward(const Values& grad_y, const Values& x, const Values& scale) const {
    Gradients grad{Values(x.size()), Values(scale.size()), Values(scale.size())};
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t column = per_column(i);
      grad.x[i] = grad_y[i] * (1 + scale[column]);
      grad.scale[column] += grad_y[i] * x[i];
      grad.shift[column] += grad_y[i];
    }
    return grad;
  }
};

}  // namespace pullback::reference
