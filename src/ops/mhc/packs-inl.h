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
#include <cstring>

#include "ops/common/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

/// Whether tiles of a matrix product may take 24 registers rather than 12.
inline constexpr bool kHasManyRegisters = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);

/// The height of the next tile of a matrix product, when `left` rows remain.
constexpr int64_t tile_height(int64_t left) { return left >= 6 && left != 8 ? 6 : left >= 4 ? 4 : 1; }

/// For a vector that is used several times, which GCC would sooner load each time.
template <class V>
HWY_INLINE V in_register(V vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

/// Prefetches into the second-level cache, for data that would crowd the first until it is needed.
HWY_INLINE void prefetch_far(const void* address, int64_t ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead), 0, 2);
}

template <class T>
HWY_INLINE void copy_row(Row to, Row from, int64_t count) {
  if (to.stride == sizeof(T) && from.stride == sizeof(T)) {
    std::memcpy(to.data, from.data, count * sizeof(T));
  } else {
    copy_elements(to, from, count, sizeof(T));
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
