#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "core/testing.h"
#include "ops/testing/array.h"
#include "pullback/pullback.h"

namespace pullback {

inline constexpr DType kFloats[] = {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64};

/// A fixture that runs each test on every vector target that this machine has.
class OnEveryTarget : public ::testing::TestWithParam<int64_t> {
 public:
  static std::vector<int64_t> targets();
  static std::string name(const ::testing::TestParamInfo<int64_t>& target);

 protected:
  void SetUp() override;
  void TearDown() override;
};

#define PULLBACK_TEST_ON_EVERY_TARGET(Suite) \
  typedef OnEveryTarget Suite;               \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(OnEveryTarget::targets()), OnEveryTarget::name)

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  /// Both ends included.
  int64_t between(int64_t lowest, int64_t highest) {
    return lowest + static_cast<int64_t>(engine_() % (highest - lowest + 1));
  }
  bool one_in(int64_t cases) { return between(1, cases) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  DType float_dtype() { return kFloats[between(0, std::ssize(kFloats) - 1)]; }
  DType any_dtype() { return static_cast<DType>(between(0, static_cast<int64_t>(DType::HiFloat8))); }
  /// Up to `longest`, often next to a power of two, and sometimes zero.
  int64_t length(int64_t longest);
  Shape shape(int64_t rank, int64_t longest);
  Values values(int64_t count);

  /// Poisoned, and dense or else with permuted axes, gaps and negative strides.
  Array output(DType dtype, const Shape& shape);
  /// Random bits, and now and then an expanded axis too.
  Array bits(DType dtype, const Shape& shape);
  /// The same with floats between -2 and 2.
  Array input(DType dtype, const Shape& shape);

 private:
  Array layout(DType dtype, const Shape& shape, bool may_expand);

  std::mt19937_64 engine_;
};

/// Calls `trial` with the seeds below `count`, and stops at the first that fails.
void for_each_seed(int count, const std::function<void(Random&)>& trial);

inline std::optional<Tensor> given_if(bool is_given, const Array& array) {
  return is_given ? std::optional(array.tensor()) : std::nullopt;
}

/// Runs a call as a small one runs, then as a large one does: in many chunks, streaming, and often on several threads.
/// Expects the same bits both times, and no write outside the outputs or the workspace.
void run_both_ways(Random& random, const std::function<Plan()>& plan, const std::vector<Array*>& outputs);

Values absolute(Values values);

/// Expects the error of one rounding to the array's dtype, plus that of `roundings` in the precision of the arithmetic
/// on terms whose absolute values add up to `magnitudes`.
void expect_close(const Array& actual, const Values& expected, const Values& magnitudes, int64_t roundings);

/// Expects each element of `actual` to have the bits of its origin in `source`, or those of `fill`, or none set.
void expect_copies(const Array& actual, const Array& source, const Origins& origins, const Array* fill = nullptr);

/// Expects `gradient` to be that of `grad_y . forward()` with respect to `input`, by central differences.
void expect_gradient(const Values& gradient, Values& input, const Values& grad_y,
                     const std::function<Values()>& forward);

/// 1, 2, 3 and so on.
Values counting(int64_t count);

/// A float32 layout without data, for calls that are to be refused.
inline Tensor floats(const Shape& shape) { return {nullptr, DType::Float32, shape}; }

}  // namespace pullback
