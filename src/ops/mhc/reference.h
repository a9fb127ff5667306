// Plain loops in double.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "ops/testing/values.h"

namespace pullback::reference {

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

struct MhcExpand {
  int64_t tokens;
  int64_t streams;
  int64_t columns;

  Origins origins() const {
    Origins origins(tokens * streams * columns);
    for (int64_t i = 0; i < std::ssize(origins); ++i) origins[i] = i / (streams * columns) * columns + i % columns;
    return origins;
  }
  Values forward(const Values& x) const { return gather(x, origins()); }
  Values backward(const Values& grad_y) const { return scatter_add(grad_y, origins(), tokens * columns); }
};

/// On any number of matrices. Each step is a whole batch: step 0 is the softmax, odd steps divide columns, and even
/// ones rows.
struct Sinkhorn {
  int64_t size;
  int64_t iters = 20;
  double eps = 1e-6;

  struct Step {
    Values matrices, sums;
  };

  std::vector<Step> steps(const Values& logits) const {
    Step step{logits, Values(size == 0 ? 0 : logits.size() / size)};
    Values& p = step.matrices;
    for_each_line(0, logits, [&](int64_t line, const auto& at) {
      const double largest = *std::max_element(&logits[at(0)], &logits[at(0)] + size);
      double sum = 0;
      for (int64_t i = 0; i < size; ++i) sum += p[at(i)] = std::exp(logits[at(i)] - largest);
      for (int64_t i = 0; i < size; ++i) p[at(i)] = p[at(i)] / sum + eps;
      step.sums[line] = sum + eps;
    });
    std::vector<Step> all{step};
    for (int64_t k = 1; k < 2 * iters; ++k) {
      for_each_line(k, logits, [&](int64_t line, const auto& at) {
        double sum = eps;
        for (int64_t i = 0; i < size; ++i) sum += p[at(i)];
        for (int64_t i = 0; i < size; ++i) p[at(i)] /= sum;
        step.sums[line] = sum;
      });
      all.push_back(step);
    }
    return all;
  }

  Values forward(const Values& logits) const { return iters == 0 ? logits : steps(logits).back().matrices; }
  Values backward(const Values& grad_y, const Values& logits) const {
    return iters == 0 ? grad_y : backward_through(steps(logits), grad_y, eps);
  }

  /// `offset` is taken from the matrices of step 0 to give the softmax. The NPU takes nothing.
  Values backward_through(const std::vector<Step>& all, Values g, double offset) const {
    for (int64_t k = std::ssize(all) - 1; k >= 0; --k) {
      for_each_line(k, g, [&](int64_t line, const auto& at) {
        const auto p = [&](int64_t i) { return all[k].matrices[at(i)] - (k == 0 ? offset : 0); };
        double dot = 0;
        for (int64_t i = 0; i < size; ++i) dot += g[at(i)] * p(i);
        for (int64_t i = 0; i < size; ++i) g[at(i)] = (g[at(i)] - dot) * (k == 0 ? p(i) : 1 / all[k].sums[line]);
      });
    }
    return g;
  }

 private:
  // Gives `body` the number of a row or column, and the function from a place on it to an index.
  template <class Body>
  void for_each_line(int64_t step, const Values& batch, const Body& body) const {
    for (int64_t line = 0; line * size < std::ssize(batch); ++line) {
      const int64_t within = line % size;
      body(line, [&](int64_t i) { return step % 2 == 0 ? line * size + i : (line - within + i) * size + within; });
    }
  }
};

/// Pre, or without `has_mixing` the head.
struct MhcPre {
  int64_t tokens;
  int64_t streams;
  int64_t columns;
  bool has_mixing = true;
  int64_t iters = 20;
  double eps = 1e-6;
  double norm_eps = 1e-6;

  /// The inputs, or their gradients.
  struct Inputs {
    Values x, fn, scale, base, gamma;
  };
  /// The outputs, or the gradients of the first three.
  struct Outputs {
    Values h_in, h_post, h_res, h_mix, inv_rms, h_pre, res_logits;
  };

  int64_t outputs() const { return has_mixing ? streams * (streams + 2) : streams; }
  int64_t length() const { return streams * columns; }
  Sinkhorn sinkhorn() const { return {streams, iters, eps}; }

  Outputs forward(const Inputs& in) const {
    Outputs out{Values(tokens * columns)};
    for (int64_t t = 0; t < tokens; ++t) {
      const double* v = in.x.data() + t * length();
      double mean_square = 0;
      for (int64_t k = 0; k < length(); ++k) mean_square += v[k] * v[k] / static_cast<double>(length());
      const double inv_rms = out.inv_rms.emplace_back(1 / std::sqrt(mean_square + norm_eps));
      for (int64_t q = 0; q < outputs(); ++q) {
        double mix = 0;
        for (int64_t k = 0; k < length(); ++k) mix += in.fn[q * length() + k] * v[k] * in.gamma[k];
        out.h_mix.push_back(mix);
        const double z = in.scale[part(q)] * mix * inv_rms + in.base[q];
        if (part(q) == 0) out.h_pre.push_back(1 / (1 + std::exp(-z)) + eps);
        if (part(q) == 1) out.h_post.push_back(2 / (1 + std::exp(-z)));
        if (part(q) == 2) out.res_logits.push_back(z);
      }
      for (int64_t k = 0; k < length(); ++k)
        out.h_in[t * columns + k % columns] += out.h_pre[t * streams + k / columns] * v[k];
    }
    out.h_res = sinkhorn().forward(out.res_logits);
    return out;
  }

  Inputs backward(const Outputs& grad_out, const Inputs& in) const {
    const Outputs out = forward(in);
    const Values grad_logits = has_mixing ? sinkhorn().backward(grad_out.h_res, out.res_logits) : Values();
    return backward_given(out, {grad_out.h_in, grad_out.h_post, grad_logits}, in);
  }

  /// From the values that the forward pass saved, with `grad_out.h_res` as the gradient of the logits.
  Inputs backward_given(const Outputs& out, const Outputs& grad_out, const Inputs& in) const {
    Inputs grad{Values(in.x.size()), Values(in.fn.size()), Values(in.scale.size()), Values(outputs()),
                Values(length())};
    for (int64_t t = 0; t < tokens; ++t) {
      const double* v = in.x.data() + t * length();
      double* grad_v = grad.x.data() + t * length();
      Values grad_z(outputs());
      for (int64_t k = 0; k < length(); ++k) {
        const double pre = out.h_pre[t * streams + k / columns];
        const double grad_in = grad_out.h_in[t * columns + k % columns];
        grad_v[k] = pre * grad_in;
        grad_z[k / columns] += grad_in * v[k] * (pre - eps) * (1 - (pre - eps));
      }
      for (int64_t i = 0; has_mixing && i < streams; ++i) {
        const int64_t at = t * streams + i;
        grad_z[streams + i] = grad_out.h_post[at] * out.h_post[at] * (1 - out.h_post[at] / 2);
        for (int64_t j = 0; j < streams; ++j) grad_z[(2 + i) * streams + j] = grad_out.h_res[at * streams + j];
      }
      const double inv_rms = out.inv_rms[t];
      double grad_inv_rms = 0;
      for (int64_t q = 0; q < outputs(); ++q) {
        const double mix = out.h_mix[t * outputs() + q];
        const double grad_mix = grad_z[q] * in.scale[part(q)] * inv_rms;
        grad.base[q] += grad_z[q];
        grad.scale[part(q)] += grad_z[q] * mix * inv_rms;
        grad_inv_rms += grad_z[q] * in.scale[part(q)] * mix;
        for (int64_t k = 0; k < length(); ++k) {
          grad.fn[q * length() + k] += grad_mix * v[k] * in.gamma[k];
          grad.gamma[k] += grad_mix * in.fn[q * length() + k] * v[k];
          grad_v[k] += grad_mix * in.fn[q * length() + k] * in.gamma[k];
        }
      }
      const double grad_mean_square = -grad_inv_rms * std::pow(inv_rms, 3) / 2;
      for (int64_t k = 0; k < length(); ++k) grad_v[k] += grad_mean_square * 2 * v[k] / static_cast<double>(length());
    }
    return grad;
  }

 private:
  int64_t part(int64_t output) const { return std::min<int64_t>(output / streams, 2); }
};

}  // namespace pullback::reference
