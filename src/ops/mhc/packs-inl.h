// Rows of any stride and length, a pack at a time. Whole packs of dense rows are used where they lie; the others pass
// through a buffer, padded with zeros.

#if defined(PULLBACK_OPS_MHC_PACKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_MHC_PACKS_INL_H
#undef PULLBACK_OPS_MHC_PACKS_INL_H
#else
#define PULLBACK_OPS_MHC_PACKS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "ops/common/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

/// Whether tiles of a matrix product may take 24 registers rather than 12.
inline constexpr bool kHasManyRegisters = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);

/// For a vector that is used several times, which GCC would sooner load each time.
template <class V>
HWY_INLINE V in_register(V vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

/// Whether streaming stores may alternate between rows. That takes stores of whole lines: with narrower vectors it was
/// up to five times slower than bursts of one row.
inline constexpr bool kStreamsRowsInTurn = kLanes<float> * sizeof(float) == kCacheLine;

/// Prefetches each line of `kCount` elements, from `column`.
template <class T, int64_t kCount = Pack<T>::kSize>
HWY_INLINE void prefetch_pack(const void* row, int64_t column) {
  constexpr int64_t kSize = sizeof(T);
  for (int64_t line = 0; line < kCount * kSize; line += kCacheLine) prefetch(row, column * kSize + line);
}

/// Pieces of rows that a later loop will read, which this one prefetches as it crosses its own columns. They lie far
/// apart, where the hardware cannot foresee them.
struct Upcoming {
  const std::byte* const* rows = nullptr;
  int64_t count = 0;

  template <class T, int64_t kCount = Pack<T>::kSize>
  HWY_INLINE void prefetch(int64_t column) const {
#pragma GCC unroll 1
    for (int64_t row = 0; row < count; ++row) prefetch_pack<T, kCount>(rows[row], column);
  }
};

/// Deals rows out evenly to a number of loops, so that memory is busy during all of them.
class Shares {
 public:
  Shares(const std::byte* const* rows, int64_t count, int64_t loops)
      : rows_(rows), count_(count), loops_(loops), credit_(loops - 1) {}

  HWY_INLINE Upcoming next() {
    Upcoming share{rows_};
    for (credit_ += count_; credit_ >= loops_; credit_ -= loops_) ++share.count;
    rows_ += share.count;
    return share;
  }

 private:
  const std::byte* const* rows_;
  int64_t count_, loops_, credit_;
};

/// Not `memcpy`, which GCC turns into a slow string instruction when it knows a bound on the length.
template <class T>
HWY_INLINE void copy_row(Row to, Row from, int64_t count) {
  const hn::ScalableTag<uint8_t> d;
  const auto step = static_cast<int64_t>(hn::Lanes(d));
  const int64_t last = count * int64_t{sizeof(T)} - step;
  if (to.stride != sizeof(T) || from.stride != sizeof(T) || last < 0) return copy_elements(to, from, count, sizeof(T));
  for (int64_t start = 0; start < last + step; start += step) {
    const int64_t at = std::min(start, last);
    hn::StoreU(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from.data) + at), d,
               reinterpret_cast<uint8_t*>(to.data) + at);
  }
}

template <class T>
HWY_INLINE Row dense_row(T* data) {
  return {reinterpret_cast<std::byte*>(data), sizeof(T)};
}

/// How many of a row's `count` elements can be used where they lie.
template <class T>
HWY_INLINE int64_t direct_count(Row row, int64_t count) {
  return row.stride == sizeof(T) ? count & -Pack<T>::kSize : 0;
}

/// The pack at `column` of any row of `count` elements.
template <class T>
HWY_INLINE Pack<T> gather_pack(Row row, int64_t column, int64_t count) {
  HWY_ALIGN T buffer[Pack<T>::kSize] = {};
  copy_elements(dense_row(buffer), row.from(column), std::min(count - column, Pack<T>::kSize), sizeof(T));
  return Pack<T>::load(buffer);
}

/// Writes `compute(column)` to a row, for the packs in [first, last). They must be below `direct_count`. After
/// streaming, the caller must flush.
template <class T, class Compute>
HWY_INLINE void write_direct(Row row, int64_t first, int64_t last, bool streams, const Compute& compute) {
  T* const to = &row.at<T>(0);
  if (streams && reinterpret_cast<uintptr_t>(to) % kCacheLine == 0) {
    for (int64_t column = first; column < last; column += Pack<T>::kSize) compute(column).stream(to + column);
  } else {
    for (int64_t column = first; column < last; column += Pack<T>::kSize) compute(column).store(to + column);
  }
}

/// The same for any row, from `first` to its end.
template <class T, class Compute>
HWY_INLINE void write_rest(Row row, int64_t first, int64_t count, const Compute& compute) {
  for (int64_t column = first; column < count; column += Pack<T>::kSize) {
    HWY_ALIGN T buffer[Pack<T>::kSize];
    compute(column).store(buffer);
    copy_elements(row.from(column), dense_row(buffer), std::min(count - column, Pack<T>::kSize), sizeof(T));
  }
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
