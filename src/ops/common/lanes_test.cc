// The vector conversions against the scalar ones, which are tested against the definition of rounding.

#include <bit>
#include <cmath>
#include <vector>

#include "ops/testing/checks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/common/lanes_test.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "ops/common/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {
namespace {

// The element that each lane of a saved pack holds.
template <class T>
std::vector<int64_t> pack_order() {
  T elements[kWidestPack];
  for (int i = 0; i < kWidestPack; ++i) elements[i] = T(static_cast<float>(i));
  HWY_ALIGN float lanes[kWidestPack];
  Pack<T>::load(elements).save(lanes);
  return {lanes, lanes + Pack<T>::kSize};
}

bool is_same(float left, float right) {
  return std::bit_cast<uint32_t>(left) == std::bit_cast<uint32_t>(right) || (std::isnan(left) && std::isnan(right));
}

// Every 16-bit pattern, by packs and by single vectors.
template <class T>
void check_widening() {
  const std::vector<int64_t> order = pack_order<T>();
  for (int64_t first = 0; first < 0x10000; first += Pack<T>::kSize) {
    T elements[kWidestPack];
    for (int64_t i = 0; i < Pack<T>::kSize; ++i) elements[i].bits = static_cast<uint16_t>(first + i);
    HWY_ALIGN float packed[kWidestPack];
    HWY_ALIGN float plain[kWidestPack];
    Pack<T>::load(elements).save(packed);
    Pack<T>{load_wide(Pack<T>::d, elements), load_wide(Pack<T>::d, elements + kLanes<T>)}.save(plain);
    for (int64_t i = 0; i < Pack<T>::kSize; ++i) {
      ASSERT_TRUE(is_same(packed[i], static_cast<float>(elements[order[i]]))) << first + order[i];
      ASSERT_TRUE(is_same(plain[i], static_cast<float>(elements[i]))) << first + i;
    }
  }
}

// Every pattern of the upper 19 bits, which has every tie of both formats, with its neighbours.
template <class T>
void check_narrowing() {
  const std::vector<int64_t> order = pack_order<T>();
  for (const uint32_t low : {0U, 1U, 0xFFFU, 0x1000U, 0x1001U, 0x1FFFU}) {
    for (uint32_t first = 0; first < 1 << 19; first += Pack<T>::kSize) {
      HWY_ALIGN float values[kWidestPack];
      for (uint32_t i = 0; i < Pack<T>::kSize; ++i) {
        const uint32_t bits = (first + i) << 13 | low;
        values[i] = std::bit_cast<float>(std::isnan(std::bit_cast<float>(bits)) ? bits | 1 << 22 : bits);
      }
      const Pack<T> pack = Pack<T>::restore(values);
      T packed[kWidestPack];
      T plain[kWidestPack];
      pack.store(packed);
      store_narrow(Pack<T>::d, pack.first, plain);
      store_narrow(Pack<T>::d, pack.second, plain + kLanes<T>);
      for (int64_t i = 0; i < Pack<T>::kSize; ++i) {
        const auto expected = static_cast<float>(T(values[i]));
        if (!is_same(static_cast<float>(packed[order[i]]), expected) ||
            !is_same(static_cast<float>(plain[i]), expected)) {
          FAIL() << std::hexfloat << values[i];
        }
      }
    }
  }
}

template <class T>
void check_masking() {
  const std::vector<int64_t> order = pack_order<T>();
  for (int64_t count = 0; count < Pack<T>::kSize; ++count) {
    HWY_ALIGN float lanes[kWidestPack];
    const Pack<T> pack = Pack<T>::all(1).without_first(count);
    pack.save(lanes);
    for (int64_t i = 0; i < Pack<T>::kSize; ++i) EXPECT_EQ(lanes[i], order[i] < count ? 0 : 1);
    EXPECT_EQ(sum_of_lanes(pack.first) + sum_of_lanes(pack.second), Pack<T>::kSize - count);
  }
}

}  // namespace

void check_all_widening() {
  check_widening<Float16>();
  check_widening<BFloat16>();
}

void check_all_narrowing() {
  check_narrowing<Float16>();
  check_narrowing<BFloat16>();
}

void check_all_masking() {
  check_masking<float>();
  check_masking<BFloat16>();
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pullback {

HWY_EXPORT(check_all_widening);
HWY_EXPORT(check_all_narrowing);
HWY_EXPORT(check_all_masking);

PULLBACK_TEST_ON_EVERY_TARGET(Lanes);

TEST_P(Lanes, WidenExactly) { HWY_DYNAMIC_DISPATCH(check_all_widening)(); }
TEST_P(Lanes, NarrowToNearestEven) { HWY_DYNAMIC_DISPATCH(check_all_narrowing)(); }
TEST_P(Lanes, MaskByPlaceInMemory) { HWY_DYNAMIC_DISPATCH(check_all_masking)(); }

}  // namespace pullback
#endif
