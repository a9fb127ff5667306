#include "pullback/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/testing.h"

namespace pullback {
namespace {

template <class T>
double value_of(int bits) {
  T number{};
  number.bits = static_cast<uint16_t>(bits);
  return static_cast<float>(number);
}

// Between each two neighbours, the last of which is the first number to overflow.
template <class T>
void expect_nearest_even(int infinity) {
  for (int low = 0; low < infinity; ++low) {
    const double value = value_of<T>(low);
    const double gap = low + 1 < infinity ? value_of<T>(low + 1) - value : value - value_of<T>(low - 1);
    const double tie = value + gap / 2;
    ASSERT_EQ(T(value).bits, low);
    ASSERT_EQ(T(-value).bits, low | 0x8000);
    ASSERT_EQ(T(std::nextafter(tie, 0)).bits, low);
    ASSERT_EQ(T(tie).bits, low + low % 2);
    ASSERT_EQ(T(std::nextafter(tie, HUGE_VAL)).bits, low + 1);
  }
  EXPECT_EQ(T(1e300).bits, infinity);
  EXPECT_EQ(T(1e-300).bits, 0);
  EXPECT_EQ(static_cast<float>(T(-HUGE_VAL)), -HUGE_VALF);
  EXPECT_TRUE(std::isnan(static_cast<float>(T(std::nan("")))));
}

TEST(DType, Float16RoundsOnceToNearestEven) {
  EXPECT_EQ(value_of<Float16>(0x0001), 0x1p-24);
  EXPECT_EQ(value_of<Float16>(0x3C00), 1);
  EXPECT_EQ(value_of<Float16>(0x7BFF), 65504);
  expect_nearest_even<Float16>(0x7C00);
}

TEST(DType, BFloat16RoundsOnceToNearestEven) {
  EXPECT_EQ(value_of<BFloat16>(0x3F80), 1);
  expect_nearest_even<BFloat16>(0x7F80);
}

TEST(DType, HasASizeAndAName) {
  EXPECT_EQ(size_of(dtype_of<const std::complex<double>>), 16);
  EXPECT_EQ(name_of(dtype_of<BFloat16>), "bfloat16");
  EXPECT_EQ(name_of(DType::HiFloat8), "hifloat8");
  EXPECT_REFUSAL(size_of(static_cast<DType>(200)), "dtype is 200 but must be from 0 to 19");
}

}  // namespace
}  // namespace pullback
