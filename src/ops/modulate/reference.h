#pragma once

#include <cmath>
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

  /// Calls `visit(element, row, column, coefficient)` with the indices into each kind of tensor.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int64_t row = 0; row < batch * rows; ++row) {
      const int64_t first = row / rows * columns;
      for (int64_t column = 0; column < columns; ++column) visit(row * columns + column, row, column, first + column);
    }
  }

  Values forward(const Values& x, const Values& scale, const Values& shift) const {
    Values y(x.size());
    for_each([&](int64_t i, int64_t, int64_t, int64_t k) { y[i] = x[i] * (1 + scale[k]) + shift[k]; });
    return y;
  }

  Gradients backward(const Values& grad_y, const Values& x, const Values& scale) const {
    Gradients grad{Values(x.size()), Values(scale.size()), Values(scale.size())};
    for_each([&](int64_t i, int64_t, int64_t, int64_t k) {
      grad.x[i] = grad_y[i] * (1 + scale[k]);
      grad.scale[k] += grad_y[i] * x[i];
      grad.shift[k] += grad_y[i];
    });
    return grad;
  }
};

struct GatedResidual {
  Modulate shape;

  struct Gradients {
    Values gate, branch;
  };

  Values forward(const Values& x, const Values& gate, const Values& branch) const {
    Values y(x.size());
    shape.for_each([&](int64_t i, int64_t, int64_t, int64_t k) { y[i] = x[i] + gate[k] * branch[i]; });
    return y;
  }

  Gradients backward(const Values& grad_y, const Values& gate, const Values& branch) const {
    Gradients grad{Values(gate.size()), Values(branch.size())};
    shape.for_each([&](int64_t i, int64_t, int64_t, int64_t k) {
      grad.gate[k] += grad_y[i] * branch[i];
      grad.branch[i] = grad_y[i] * gate[k];
    });
    return grad;
  }
};

/// `weight` and `bias` are [columns]; `mean` and `rstd` are [batch, rows].
struct AdaNorm {
  Modulate shape;
  bool is_centred = true;
  double eps = 1e-6;

  struct Coefficients {
    Values scale, shift, weight, bias;
  };
  struct Normalized {
    Values z, mean, rstd;
  };
  struct Gradients {
    Values x;
    Coefficients of;
  };

  template <class Term>
  Values row_means(const Term& term) const {
    Values means(shape.batch * shape.rows);
    for (int64_t row = 0; row < std::ssize(means); ++row) {
      long double sum = 0;  // A running sum in double would be less accurate than the kernel's.
      for (int64_t column = 0; column < shape.columns; ++column) sum += term(row * shape.columns + column);
      means[row] = static_cast<double>(sum / shape.columns);
    }
    return means;
  }

  Normalized normalize(const Values& x) const {
    Normalized it{x, Values(shape.batch * shape.rows), {}};
    // The second round removes what rounding left of the mean.
    for (int round = 0; is_centred && round < 2; ++round) {
      const Values rest = row_means([&](int64_t i) { return it.z[i]; });
      shape.for_each([&](int64_t i, int64_t row, int64_t, int64_t) { it.z[i] -= rest[row]; });
      for (size_t row = 0; row < rest.size(); ++row) it.mean[row] += rest[row];
    }
    it.rstd = row_means([&](int64_t i) { return it.z[i] * it.z[i]; });
    for (double& value : it.rstd) value = 1 / std::sqrt(value + eps);
    shape.for_each([&](int64_t i, int64_t row, int64_t, int64_t) { it.z[i] *= it.rstd[row]; });
    return it;
  }

  Normalized normalize(const Values& x, const Values& mean, const Values& rstd) const {
    Normalized it{x, mean, rstd};
    shape.for_each([&](int64_t i, int64_t row, int64_t, int64_t) { it.z[i] = (x[i] - mean[row]) * rstd[row]; });
    return it;
  }

  Values forward(const Normalized& x, const Coefficients& c) const {
    Values y(x.z.size());
    shape.for_each([&](int64_t i, int64_t, int64_t column, int64_t k) {
      y[i] = (x.z[i] * c.weight[column] + c.bias[column]) * (1 + c.scale[k]) + c.shift[k];
    });
    return y;
  }

  Gradients backward(const Values& grad_y, const Normalized& x, const Coefficients& c) const {
    Gradients grad{Values(grad_y.size()),
                   {Values(c.scale.size()), Values(c.scale.size()), Values(c.weight.size()), Values(c.weight.size())}};
    Values& e = grad.x;
    shape.for_each([&](int64_t i, int64_t, int64_t column, int64_t k) {
      const double q = grad_y[i] * (1 + c.scale[k]);
      grad.of.scale[k] += grad_y[i] * (x.z[i] * c.weight[column] + c.bias[column]);
      grad.of.shift[k] += grad_y[i];
      grad.of.weight[column] += q * x.z[i];
      grad.of.bias[column] += q;
      e[i] = q * c.weight[column];
    });
    const Values mean_e = row_means([&](int64_t i) { return is_centred ? e[i] : 0; });
    const Values mean_ez = row_means([&](int64_t i) { return e[i] * x.z[i]; });
    shape.for_each([&](int64_t i, int64_t row, int64_t, int64_t) {
      grad.x[i] = x.rstd[row] * (e[i] - mean_e[row] - x.z[i] * mean_ez[row]);
    });
    return grad;
  }
};

}  // namespace pullback::reference
