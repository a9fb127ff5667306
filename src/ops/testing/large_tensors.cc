// Runs every operator on tensors of more than 2^31 elements. It needs 11 GB, so it is not among the tests:
//
//     cmake --build build --target pullback_large_tensors && build/src/ops/pullback_large_tensors
//
// The inputs repeat along their first axis, with a period that divides no power of two. So each period of an output
// must be what a call on one period gives, and the tests compare such calls with the references.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include "core/fail.h"
#include "core/memory.h"
#include "ops/common/schedule.h"
#include "ops/testing/values.h"
#include "pullback/pullback.h"

namespace pullback {
namespace {

constexpr int64_t kLarge = (int64_t{1} << 31) + 1000;
constexpr int64_t kPeriod = 37;
constexpr int64_t kArenaBytes = 11'000'000'000;
constexpr int kPoison = 0xFF;
constexpr DType kHalf = DType::BFloat16;
constexpr DType kSingle = DType::Float32;

int64_t bytes_of(const Tensor& tensor) {
  return element_count(tensor.shape) * static_cast<int64_t>(size_of(tensor.dtype));
}

double element(const Tensor& tensor, int64_t index) {
  if (tensor.dtype == kHalf) return static_cast<float>(static_cast<const BFloat16*>(tensor.data)[index]);
  return static_cast<const float*>(tensor.data)[index];
}

/// Hands out the tensors of one call.
class Tensors {
 public:
  Tensors(std::byte* arena, int64_t periods) : arena_(arena), periods_(periods) {}

  /// `shape` leaves out the first axis. Inputs of one shape are one tensor, to save memory.
  Tensor input(const Shape& shape, DType dtype = kHalf) {
    const Shape whole = with_first_axis(shape);
    for (const Tensor& it : inputs_) {
      if (it.shape == whole && it.dtype == dtype) return it;
    }
    return inputs_.emplace_back(randomized(allocate(dtype, whole), periods_));
  }
  Tensor output(const Shape& shape, DType dtype = kHalf) {
    return outputs.emplace_back(poisoned(allocate(dtype, with_first_axis(shape))));
  }
  Tensor parameter(const Shape& shape) { return randomized(allocate(kSingle, shape), 1); }
  /// An output that is a sum over the first axis.
  Tensor total(const Shape& shape) { return totals.emplace_back(poisoned(allocate(kSingle, shape))); }

  std::byte* end() const { return arena_ + used_; }

  std::vector<Tensor> outputs;
  std::vector<Tensor> totals;

 private:
  Shape with_first_axis(Shape shape) const {
    shape.insert(shape.begin(), periods_ * kPeriod);
    return shape;
  }

  Tensor allocate(DType dtype, const Shape& shape) {
    const Tensor tensor(end(), dtype, shape);
    used_ += round_up(bytes_of(tensor), kCacheLine);
    if (used_ > kArenaBytes - kArenaBytes / 100) fail<InternalError>("the tensors take {} bytes", used_);
    return tensor;
  }

  static Tensor poisoned(const Tensor& tensor) {
    std::memset(tensor.data, kPoison, bytes_of(tensor));
    return tensor;
  }

  Tensor randomized(const Tensor& tensor, int64_t periods) {
    for (int64_t i = 0; i < element_count(tensor.shape) / periods; ++i) {
      const float value = static_cast<float>(engine_() % 64) / 32 - 1;
      if (tensor.dtype == kHalf) static_cast<BFloat16*>(tensor.data)[i] = BFloat16(value);
      if (tensor.dtype == kSingle) static_cast<float*>(tensor.data)[i] = value;
    }
    auto* first = static_cast<std::byte*>(tensor.data);
    const int64_t bytes = bytes_of(tensor) / periods;
    for (int64_t period = 1; period < periods; ++period) std::memcpy(first + period * bytes, first, bytes);
    return tensor;
  }

  std::byte* arena_;
  int64_t periods_;
  int64_t used_ = 0;
  std::minstd_rand engine_;
  std::vector<Tensor> inputs_;
};

// The order of a sum may depend on the size of the call, so bits that differ are compared as numbers.
void require_close(const Tensor& large, int64_t first, const Tensor& small, double factor) {
  const int64_t count = element_count(small.shape);
  const auto* bits = static_cast<const std::byte*>(large.data) + first * size_of(large.dtype);
  if (factor == 1 && std::memcmp(bits, small.data, bytes_of(small)) == 0 && !std::isnan(element(small, count - 1)))
    return;
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(factor * element(small, i)));
  for (int64_t i = 0; i < count; ++i) {
    const double expected = factor * element(small, i);
    const double slack = 1e-4 * largest + (small.dtype == kHalf ? 0x1p-7 * std::abs(expected) : 0);
    if (std::abs(element(large, first + i) - expected) <= slack) continue;
    fail<InternalError>("element {} is {} but should be {}", first + i, element(large, first + i), expected);
  }
}

class Checker {
 public:
  /// `elements` counts those of the smallest large tensor, for one position on the first axis.
  void periodic(std::string_view name, int64_t elements, const std::function<void(Tensors&)>& call) const {
    start(name);
    const int64_t periods = divide_up(kLarge, elements * kPeriod);
    Tensors small(arena_.data(), 1);
    call(small);
    Tensors large(small.end(), periods);
    call(large);
    for (size_t i = 0; i < small.outputs.size(); ++i) {
      for (int64_t period = 0; period < periods; ++period)
        require_close(large.outputs[i], period * element_count(small.outputs[i].shape), small.outputs[i], 1);
    }
    for (size_t i = 0; i < small.totals.size(); ++i)
      require_close(large.totals[i], 0, small.totals[i], static_cast<double>(periods));
  }

  /// A call on one axis of bytes, whose output `i` is to be input `origin(i)`, or zero for `kNowhere`.
  template <class Origin>
  void one_axis(std::string_view name, int64_t from, int64_t to,
                const std::function<void(const Tensor&, const Tensor&)>& call, const Origin& origin) const {
    start(name);
    const auto value = [](int64_t i) { return static_cast<uint8_t>(i == kNowhere ? 0 : 1 + i % 251); };
    auto* input = reinterpret_cast<uint8_t*>(arena_.data());
    uint8_t* output = input + from;
    for (int64_t i = 0; i < from; ++i) input[i] = value(i);
    std::memset(output, kPoison, to);
    call({input, {from}}, {output, {to}});
    for (int64_t i = 0; i < to; ++i) {
      if (output[i] != value(origin(i)))
        fail<InternalError>("element {} is {} but should be {}", i, output[i], value(origin(i)));
    }
  }

  static void start(std::string_view name) {
    fmt::print("{}\n", name);
    std::fflush(stdout);
  }

 private:
  Memory arena_{kArenaBytes};
};

void check_pads(const Checker& check) {
  const std::vector<int64_t> pads{1, 1, -1, 2};
  for (const PadMode mode : {PadMode::Constant, PadMode::Replicate, PadMode::Reflect, PadMode::Circular}) {
    // Narrow rows go by a table, and wide ones by steps.
    const Shape shape{14, mode == PadMode::Reflect ? 14 : 200};
    const Shape padded = padded_shape(shape, pads, mode);
    check.periodic(fmt::format("pad, mode {}", static_cast<int>(mode)), element_count(shape),
                   [&](Tensors& t) { pad({.x = t.input(shape), .pads = pads, .mode = mode, .y = t.output(padded)}); });
    check.periodic(fmt::format("pad_backward, mode {}", static_cast<int>(mode)), element_count(shape),
                   [&](Tensors& t) { pad_backward({t.input(padded), pads, mode, t.output(shape)}); });
  }
  check.one_axis(
      "pad of one axis", kLarge, kLarge + 300,
      [](const Tensor& x, const Tensor& y) { pad({.x = x, .pads = {-5, 305}, .mode = PadMode::Reflect, .y = y}); },
      [](int64_t i) { return kLarge - 1 - std::abs(kLarge - 1 - (i + 5)); });

  Checker::start("pad_backward into one element");
  const float one = 1;
  float sum = 0;
  pad_backward({{&one, {kLarge}, {0}}, {0, kLarge - 1}, PadMode::Replicate, {&sum, {1}}});
  if (sum != static_cast<float>(kLarge)) fail<InternalError>("the sum of {} ones is {}", kLarge, sum);
}

void check_slices(const Checker& check) {
  const Ranges ranges{.starts = {1, -1}, .ends = {40, 0}, .axes = {1, 2}, .steps = {1, -1}};
  check.periodic("slice", int64_t{39} * 99,
                 [&](Tensors& t) { slice({t.input({40, 100}), ranges, t.output({39, 99})}); });
  check.periodic("slice_backward", int64_t{39} * 99,
                 [&](Tensors& t) { slice_backward({t.input({39, 99}), ranges, t.output({40, 100})}); });
  check.one_axis(
      "strided_slice of one axis", kLarge, kLarge,
      [](const Tensor& x, const Tensor& y) { strided_slice({x, {{-1}, {INT64_MIN}, {-1}}, y}); },
      [](int64_t i) { return kLarge - 1 - i; });
  check.one_axis(
      "strided_slice_backward of one axis", kLarge, 2 * kLarge,
      [](const Tensor& grad_y, const Tensor& grad_x) {
        strided_slice_backward({grad_y, {{1}, {INT64_MAX}, {2}}, grad_x});
      },
      [](int64_t i) { return i % 2 == 1 ? i / 2 : kNowhere; });
}

// Forward calls have many batches, and backward calls one batch of many rows.
void check_modulation(const Checker& check) {
  constexpr int64_t kD = 1000;
  const Shape rows{6, kD};
  check.periodic("modulate", 6 * kD,
                 [&](Tensors& t) { modulate({t.input(rows), t.input({kD}), t.input({kD}), t.output(rows)}); });
  check.periodic("modulate_backward", kD, [&](Tensors& t) {
    modulate_backward({.grad_y = t.input({kD}),
                       .x = t.input({kD}),
                       .scale = t.parameter({kD}),
                       .grad_x = t.output({kD}),
                       .grad_scale = t.total({kD}),
                       .grad_shift = t.total({kD})});
  });
  check.periodic("gated_residual", 6 * kD,
                 [&](Tensors& t) { gated_residual({t.input(rows), t.input({kD}), t.input(rows), t.output(rows)}); });
  check.periodic("gated_residual_backward", kD, [&](Tensors& t) {
    gated_residual_backward({t.input({kD}), t.parameter({kD}), t.input({kD}), t.total({kD}), t.output({kD})});
  });
  check.periodic("ada_norm", 6 * kD, [&](Tensors& t) {
    ada_norm({.x = t.input(rows),
              .scale = t.input({kD}),
              .weight = t.parameter({kD}),
              .y = t.output(rows),
              .rstd = t.output({6}, kSingle)});
  });
  check.periodic("ada_norm_backward", kD, [&](Tensors& t) {
    ada_norm_backward({.grad_y = t.input({kD}),
                       .x = t.input({kD}),
                       .scale = t.parameter({kD}),
                       .weight = t.parameter({kD}),
                       .grad_x = t.output({kD}),
                       .grad_scale = t.total({kD}),
                       .grad_weight = t.total({kD})});
  });
}

void check_mhc(const Checker& check) {
  constexpr int64_t kN = 4;
  constexpr int64_t kD = 1000;
  constexpr int64_t kQ = kN * (kN + 2);
  constexpr int64_t kToken = kN * kD;
  const Shape x{kN, kD};
  const Shape matrix{kN, kN};
  check.periodic("mhc_expand", kToken, [&](Tensors& t) { mhc_expand({t.input({kD}), t.output(x)}); });
  check.periodic("mhc_expand_backward", kToken, [&](Tensors& t) { mhc_expand_backward({t.input(x), t.output({kD})}); });
  check.periodic("sinkhorn", kN * kN, [&](Tensors& t) { sinkhorn({t.input(matrix), t.output(matrix), 2}); });
  check.periodic("sinkhorn_backward", kN * kN,
                 [&](Tensors& t) { sinkhorn_backward({t.input(matrix), t.input(matrix), t.output(matrix), 2}); });
  check.periodic("mhc_post", kToken, [&](Tensors& t) {
    mhc_post({t.input(x), t.input(matrix, kSingle), t.input({kD}), t.input({kN}, kSingle), t.output(x)});
  });
  check.periodic("mhc_post_backward", kToken, [&](Tensors& t) {
    mhc_post_backward({.grad_y = t.input(x),
                       .x = t.input(x),
                       .h_res = t.input(matrix, kSingle),
                       .h_post = t.input({kN}, kSingle),
                       .grad_x = t.output(x),
                       .grad_h_res = t.output(matrix, kSingle),
                       .grad_h_out = t.output({kD})});
  });
  check.periodic("mhc_pre", kToken, [&](Tensors& t) {
    mhc_pre({.x = t.input(x),
             .fn = t.parameter({kQ, kToken}),
             .scale = t.parameter({3}),
             .base = t.parameter({kQ}),
             .h_in = t.output({kD}),
             .h_post = t.output({kN}, kSingle),
             .h_res = t.output(matrix, kSingle)});
  });
  check.periodic("mhc_pre_backward", kToken, [&](Tensors& t) {
    mhc_pre_backward({.grad_h_in = t.input({kD}),
                      .grad_h_res = t.input(matrix, kSingle),
                      .x = t.input(x),
                      .fn = t.parameter({kQ, kToken}),
                      .scale = t.parameter({3}),
                      .base = t.parameter({kQ}),
                      .h_mix = t.input({kQ}, kSingle),
                      .inv_rms = t.input({}, kSingle),
                      .grad_x = t.output(x),
                      .grad_fn = t.total({kQ, kToken}),
                      .grad_base = t.total({kQ})});
  });
  check.periodic("mhc_head", kToken, [&](Tensors& t) {
    mhc_head({t.input(x), t.parameter({kN, kToken}), t.parameter({1}), t.parameter({kN}), t.output({kD})});
  });
  check.periodic("mhc_head_backward", kToken, [&](Tensors& t) {
    mhc_head_backward({t.input({kD}), t.input(x), t.parameter({kN, kToken}), t.parameter({1}), t.parameter({kN}),
                       t.input({kN}, kSingle), t.input({}, kSingle), t.output(x), t.total({kN, kToken})});
  });
}

}  // namespace
}  // namespace pullback

int main() {
  using namespace pullback;
  try {
    const Checker check;
    for (const auto family : {check_pads, check_slices, check_modulation, check_mhc}) family(check);
    fmt::print("All agree.\n");
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "pullback_large_tensors: %s\n", error.what());
    return 1;
  }
}
