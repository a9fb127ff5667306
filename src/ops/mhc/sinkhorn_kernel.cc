// Step 0 is the softmax. Each later step k divides the lines of the matrix P by their sums S: columns if k is odd, and
// rows if it is even.
//
// The backward pass repeats the steps and keeps only their sums, since P[k - 1] = P[k] * S[k]. It carries h = g * P,
// the gradient with respect to log P, for which a step is h -= P * sum(h). That needs no division, and stays bounded
// however small a sum was.

#include "ops/mhc/sinkhorn_kernel.h"

#include <algorithm>
#include <limits>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/mhc/sinkhorn_kernel.cc"
#include <hwy/foreach_target.h>
// Highway's math must follow its core.
#include <hwy/highway.h>

#include "hwy/contrib/math/math-inl.h"
#include "ops/common/lanes-inl.h"
#include "ops/common/schedule.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

using mhc::kGroup;
using mhc::Sinkhorn;

// `kSize` is the size of the matrices, or zero for any. Unrolled lines stay in registers.
template <class W, int kSize>
class Steps {
 public:
  Steps(const Sinkhorn& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch)
      : job_(job),
        addresses_(addresses),
        first_(first),
        count_(count),
        lanes_(round_up(count, kLanes<W>)),
        last_step_(2 * job.iters - 1),
        values_(job.values<W>(scratch)) {}

  void forward() const {
    W* sums = plane(1);
    clear_spare_lanes(values_);
    softmax(values_, sums);
    for (int64_t step = 0; step <= last_step_; ++step) {
      if (step > 0) normalise(step, sums);
      if (job_.trace) save(step, sums);
    }
  }

  void backward() const {
    W* const h = plane(1);
    W* const soft = plane(2);
    clear_spare_lanes(values_);
    clear_spare_lanes(h);
    softmax(soft, sums_of(0));
    for (int64_t step = 1; step <= last_step_; ++step) normalise(step, sums_of(step));

    for_each_element([&](int64_t at) HWY_ATTR { store(hn::Mul(load(h + at), load(values_ + at)), h + at); });
    for (int64_t step = last_step_; step >= 1; --step) undo(step, h);
    if (const auto eps = static_cast<W>(job_.eps); eps > 0) {
      for_each_element([&](int64_t at) HWY_ATTR {
        const V share = hn::Div(load(soft + at), hn::Add(load(soft + at), hn::Set(d, eps)));
        store(hn::Mul(load(h + at), share), h + at);
      });
    }
    undo_softmax(h, soft);
  }

  // The NPU's formula trusts the trace, whether or not a forward pass could have left it.
  void backward_from_trace() const {
    W* const g = plane(1);
    W* const sums = sums_of(0);
    clear_spare_lanes(values_);
    clear_spare_lanes(g);
    std::fill_n(sums, size() * kGroup, W{1});
    for (int64_t step = last_step_; step >= 1; --step) {
      restore(step, sums);
      for_each_line(step, [&](int64_t start, int64_t stride, int64_t line) HWY_ATTR {
        const int64_t end = start + size() * stride;
        V dot = hn::Zero(d);
        for (int64_t at = start; at < end; at += stride) dot = hn::MulAdd(load(g + at), load(values_ + at), dot);
        for (int64_t at = start; at < end; at += stride)
          store(hn::Div(hn::Sub(load(g + at), dot), load(sums + line)), g + at);
      });
    }
    restore(0, sums);
    for_each_element([&](int64_t at) HWY_ATTR { store(hn::Mul(load(g + at), load(values_ + at)), g + at); });
    undo_softmax(g, values_);
  }

 private:
  using V = WideVector<W>;
  static constexpr WideTag<W> d{};

  static HWY_INLINE V load(const W* from) { return hn::Load(d, from); }
  static HWY_INLINE void store(V value, W* to) { hn::Store(value, d, to); }

  HWY_INLINE int64_t size() const { return kSize > 0 ? kSize : job_.size; }
  W* plane(int64_t index) const { return values_ + index * size() * size() * kGroup; }
  W* sums_of(int64_t step) const { return plane(3) + step * size() * kGroup; }

  // Calls `body(start, stride, line)` with the indices of a line's elements in a plane, and of its sum among the sums.
  template <class Body>
  HWY_INLINE void for_each_line(int64_t step, const Body& body) const {
    const int64_t n = size();
    const int64_t lanes = lanes_;
    const int64_t stride = step % 2 == 0 ? kGroup : n * kGroup;
    const int64_t across = step % 2 == 0 ? n * kGroup : kGroup;
    for (int64_t lane = 0; lane < lanes; lane += kLanes<W>) {
      for (int64_t line = 0; line < n; ++line) body(line * across + lane, stride, line * kGroup + lane);
    }
  }

  template <class Body>
  HWY_INLINE void for_each_element(const Body& body) const {
    for (int64_t element = 0; element < size() * size(); ++element) {
      for (int64_t lane = 0; lane < lanes_; lane += kLanes<W>) body(element * kGroup + lane);
    }
  }

  void clear_spare_lanes(W* values) const {
    if (count_ == lanes_) return;
    for (int64_t element = 0; element < size() * size(); ++element)
      std::fill(values + element * kGroup + count_, values + element * kGroup + lanes_, W{0});
  }

  // Leaves the softmax in `soft`, which may be `values_`, and that plus eps in `values_`.
  HWY_NOINLINE void softmax(W* soft, W* sums) const {
    const V eps = hn::Set(d, static_cast<W>(job_.eps));
    for_each_line(0, [&](int64_t start, int64_t stride, int64_t line) HWY_ATTR {
      const int64_t end = start + size() * stride;
      V largest = load(values_ + start);
      for (int64_t at = start + stride; at < end; at += stride) largest = hn::Max(largest, load(values_ + at));
      V sum = hn::Zero(d);
      for (int64_t at = start; at < end; at += stride) {
        V shifted = hn::Sub(load(values_ + at), largest);
        if (!job_.takes_minus_infinity) shifted = hn::MulAdd(load(values_ + at), hn::Zero(d), shifted);
        // Highway's exponential converts its argument to an integer, which is undefined for NaN, and then gives zero.
        const auto is_number = hn::Eq(shifted, shifted);
        const V power = hn::IfThenElse(is_number, hn::Exp(d, hn::IfThenElseZero(is_number, shifted)), shifted);
        store(power, values_ + at);
        sum = hn::Add(sum, power);
      }
      store(hn::Add(sum, eps), sums + line);
      const V factor = hn::Div(hn::Set(d, 1), sum);
      for (int64_t at = start; at < end; at += stride) {
        const V share = hn::Mul(load(values_ + at), factor);
        store(share, soft + at);
        store(hn::Add(share, eps), values_ + at);
      }
    });
  }

  HWY_INLINE void normalise(int64_t step, W* sums) const {
    // With an eps of zero a sum may underflow, and its reciprocal must still be finite.
    const V eps = hn::Set(d, std::max(static_cast<W>(job_.eps), std::numeric_limits<W>::min()));
    W* const values = values_;
    const int64_t n = size();
    for_each_line(step, [=](int64_t start, int64_t stride, int64_t line) HWY_ATTR __attribute__((always_inline)) {
      W* const p = values + start;
      V sum = eps;
#pragma GCC unroll 8
      for (int64_t i = 0; i < n; ++i) sum = hn::Add(sum, load(p + i * stride));
      const V factor = hn::Div(hn::Set(d, 1), sum);
#pragma GCC unroll 8
      for (int64_t i = 0; i < n; ++i) store(hn::Mul(load(p + i * stride), factor), p + i * stride);
      store(sum, sums + line);
    });
  }

  HWY_INLINE void undo(int64_t step, W* gradients) const {
    W* const values = values_;
    const W* const sums = sums_of(step);
    const int64_t n = size();
    for_each_line(step, [=](int64_t start, int64_t stride, int64_t line) HWY_ATTR __attribute__((always_inline)) {
      W* const p = values + start;
      W* const h = gradients + start;
      const V sum = load(sums + line);
      V total = load(h);
#pragma GCC unroll 8
      for (int64_t i = 1; i < n; ++i) total = hn::Add(total, load(h + i * stride));
#pragma GCC unroll 8
      for (int64_t i = 0; i < n; ++i) {
        const V value = load(p + i * stride);
        store(hn::NegMulAdd(value, total, load(h + i * stride)), h + i * stride);
        store(hn::Mul(value, sum), p + i * stride);
      }
    });
  }

  void undo_softmax(W* h, const W* soft) const {
    for_each_line(0, [&](int64_t start, int64_t stride, int64_t /*line*/) HWY_ATTR {
      const int64_t end = start + size() * stride;
      V total = hn::Zero(d);
      for (int64_t at = start; at < end; at += stride) total = hn::Add(total, load(h + at));
      for (int64_t at = start; at < end; at += stride)
        store(hn::NegMulAdd(load(soft + at), total, load(h + at)), h + at);
    });
  }

  // Calls `body(row, values)` for each row that the trace has for a step, with that row's place in the scratch memory.
  template <class Body>
  HWY_INLINE void for_each_traced_row(int64_t step, W* sums, const Body& body) const {
    const mhc::Trace& trace = job_.trace;
    for (int64_t token = 0; token < count_; ++token) {
      Matrix matrix = trace.matrices.at(addresses_, first_ + token);
      Row row = trace.sums.at(addresses_, first_ + token).first;
      matrix.first.data += step * trace.matrix_step;
      row.data += step * trace.sum_step;
      for (int64_t i = 0; matrix && i < size(); ++i) body(matrix.row(i), values_ + i * size() * kGroup + token);
      if (row) body(row, sums + token);
    }
  }

  HWY_NOINLINE void save(int64_t step, W* sums) const {
    for_each_traced_row(step, sums, [&](Row to, const W* from) {
      for (int64_t j = 0; j < job_.trace.width; ++j) to.at<W>(j) = j < size() ? from[j * kGroup] : 0;
    });
  }

  HWY_NOINLINE void restore(int64_t step, W* sums) const {
    for_each_traced_row(step, sums, [&](Row from, W* to) {
      for (int64_t j = 0; j < size(); ++j) to[j * kGroup] = from.at<W>(j);
    });
  }

  const Sinkhorn& job_;
  const Addresses addresses_;
  const int64_t first_, count_, lanes_, last_step_;
  W* const values_;
};

template <class W, int kSize>
void run_steps(const Sinkhorn& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch,
               bool is_forward) {
  const Steps<W, kSize> steps(job, addresses, first, count, scratch);
  if (is_forward) return steps.forward();
  if (!job.trace) return steps.backward();
  Steps<W, 0>(job, addresses, first, count, scratch).backward_from_trace();
}

void run_sinkhorn(const Sinkhorn& job, Addresses addresses, int64_t first, int64_t count, std::byte* scratch,
                  bool is_forward) {
  const auto run = job.dtype == DType::Float64 ? run_steps<double, 0>
                   : job.size == 4             ? run_steps<float, 4>
                   : job.size == 8             ? run_steps<float, 8>
                                               : run_steps<float, 0>;
  run(job, addresses, first, count, scratch, is_forward);
}

// Calls `body(element, place)` for each element of a group's matrices, with its place in a plane of `T`.
template <class T, class Body>
HWY_INLINE void for_each_place(const Matrices& matrices, Addresses addresses, int64_t first, int64_t count, int64_t n,
                               T* plane, const Body& body) {
  for (int64_t token = 0; token < count; ++token) {
    const Matrix matrix = matrices.at(addresses, first + token);
    const bool is_flat = matrix.pitch == n * matrix.first.stride;
    T* place = plane + token;
    for (int64_t i = 0; i < (is_flat ? 1 : n); ++i) {
      const Row row = matrix.row(i);
#pragma GCC unroll 8
      for (int64_t j = 0, length = is_flat ? n * n : n; j < length; ++j, place += kGroup) body(row.at<T>(j), *place);
    }
  }
}

// A 16-bit plane is converted in place: it arrives in the second half of its wide one, and leaves in the first.
template <class T>
void run_tensors(const mhc::SinkhornTensors& job, Addresses addresses, int64_t first, int64_t count,
                 std::byte* scratch) {
  using W = Wide<T>;
  const WideTag<T> d;
  const Sinkhorn& sinkhorn = job.sinkhorn;
  const int64_t size = sinkhorn.size * sinkhorn.size * kGroup;
  const auto read = [&](const Matrices& from, W* plane) HWY_ATTR {
    T* const narrow = reinterpret_cast<T*>(plane + size) - size;
    for_each_place(from, addresses, first, count, sinkhorn.size, narrow,
                   [](const T& element, T& place) { place = element; });
    for (int64_t at = 0; !std::is_same_v<T, W> && at < size; at += kLanes<T>)
      hn::Store(load_wide(d, narrow + at), d, plane + at);
  };
  if (job.logits) read(job.logits, sinkhorn.values<W>(scratch));
  if (job.grad_y) read(job.grad_y, sinkhorn.gradients<W>(scratch));
  run_sinkhorn(sinkhorn, addresses, first, count, scratch, !job.grad_y);
  W* const plane = job.grad_y ? sinkhorn.gradients<W>(scratch) : sinkhorn.values<W>(scratch);
  T* const narrow = reinterpret_cast<T*>(plane);
  for (int64_t at = 0; !std::is_same_v<T, W> && at < size; at += kLanes<T>)
    store_narrow(d, hn::Load(d, plane + at), narrow + at);
  for_each_place(job.result, addresses, first, count, sinkhorn.size, narrow,
                 [](T& element, const T& place) { element = place; });
}

}  // namespace

void run_sinkhorn_tensors(const mhc::SinkhornTensors& job, Addresses addresses, int64_t first, int64_t count,
                          std::byte* scratch) {
  PULLBACK_FOR_FLOAT(job.dtype, run_tensors)(job, addresses, first, count, scratch);
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(run_sinkhorn);
HWY_EXPORT(run_sinkhorn_tensors);

void mhc::SinkhornTensors::run(Addresses addresses, int64_t first, int64_t count, std::byte* scratch) const {
  HWY_DYNAMIC_DISPATCH(run_sinkhorn_tensors)(*this, addresses, first, count, scratch);
}

void mhc::Sinkhorn::forward(Addresses addresses, int64_t first, int64_t count, std::byte* scratch) const {
  HWY_DYNAMIC_DISPATCH(run_sinkhorn)(*this, addresses, first, count, scratch, true);
}

void mhc::Sinkhorn::backward(Addresses addresses, int64_t first, int64_t count, std::byte* scratch) const {
  HWY_DYNAMIC_DISPATCH(run_sinkhorn)(*this, addresses, first, count, scratch, false);
}

}  // namespace pullback
#endif
