// Picks bytes out of a window of memory that is as long as a vector, in the cheapest way that the target has.

#if defined(PULLBACK_OPS_REMAP_WINDOW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_WINDOW_INL_H
#undef PULLBACK_OPS_REMAP_WINDOW_INL_H
#else
#define PULLBACK_OPS_REMAP_WINDOW_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "ops/common/lanes-inl.h"

#if HWY_TARGET != HWY_SCALAR

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE::remap {

/// Byte shuffles stay within blocks of 16, so a window of two blocks takes one for each.
struct ByteWindow {
  static constexpr hn::CappedTag<uint8_t, 32> d{};
  static constexpr int64_t kBytes = hn::MaxLanes(d);
  using Bytes = hn::Vec<hn::CappedTag<uint8_t, 32>>;

  /// `indices` has a place in the window, or `kNoByte`, for each byte of the result.
  static HWY_INLINE ByteWindow of(const uint8_t* indices) { return {hn::LoadU(d, indices)}; }

  /// `others` gives the bytes that take nothing.
  HWY_INLINE Bytes pick(const std::byte* window, Bytes others) const {
    const hn::RebindToSigned<hn::DFromV<Bytes>> di;
    const auto* from = reinterpret_cast<const uint8_t*>(window);
    const Bytes within = hn::And(indices, hn::Set(d, 15));
    Bytes picked = hn::TableLookupBytes(hn::LoadDup128(d, from), within);
    if constexpr (kBytes > 16) {
      picked = hn::IfThenElse(hn::TestBit(indices, hn::Set(d, 16)),
                              hn::TableLookupBytes(hn::LoadDup128(d, from + 16), within), picked);
    }
    return hn::IfThenElse(hn::RebindMask(d, hn::Lt(hn::BitCast(di, indices), hn::Zero(di))), others, picked);
  }

  Bytes indices;
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

/// For elements of two bytes or more. Highway 1.0 has no lookup of 16-bit lanes across blocks.
struct WordWindow {
  static constexpr hn::Full512<uint8_t> d{};
  static constexpr int64_t kBytes = 64;
  using Bytes = hn::Vec512<uint8_t>;

  static HWY_INLINE WordWindow of(const uint8_t* indices) {
    const __m512i pairs = _mm512_loadu_si512(indices);
    return {_mm512_srli_epi16(pairs, 1), _mm512_cmpge_epi16_mask(pairs, _mm512_setzero_si512())};
  }

  HWY_INLINE Bytes pick(const std::byte* window, Bytes others) const {
    return Bytes{_mm512_mask_permutexvar_epi16(others.raw, takes, words, _mm512_loadu_si512(window))};
  }

  __m512i words;
  __mmask32 takes;
};

#else
using WordWindow = ByteWindow;
#endif

template <int64_t kElementSize>
using Window = std::conditional_t<kElementSize == 1, ByteWindow, WordWindow>;

}  // namespace pullback::HWY_NAMESPACE::remap
HWY_AFTER_NAMESPACE();

#endif
#endif
