// Storage types in and out of vector registers. Kernels compute in `Wide<T>` and convert only through this file.
//
// Highway 1.0 truncates to bfloat16, and its float16 fallback neither rounds nor knows infinity, so the conversions
// are ours. All of them round to nearest even and keep NaN a NaN, on every target.

#if defined(PULLBACK_OPS_COMMON_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_COMMON_LANES_INL_H
#undef PULLBACK_OPS_COMMON_LANES_INL_H
#else
#define PULLBACK_OPS_COMMON_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "ops/common/floats.h"

#undef PULLBACK_NATIVE_FLOAT16
#if HWY_ARCH_X86
#define PULLBACK_NATIVE_FLOAT16 (HWY_TARGET <= HWY_AVX2)
#else
#define PULLBACK_NATIVE_FLOAT16 (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)
#endif

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using WideTag = hn::ScalableTag<Wide<T>>;
template <class T>
using WideVector = hn::Vec<WideTag<T>>;
template <class T>
inline constexpr int64_t kLanes = hn::MaxLanes(WideTag<T>());

/// The bits of 16-bit elements, one in each 32-bit lane.
template <class D>
HWY_INLINE auto load_bits(D /*d*/, const void* from) {
  return hn::PromoteTo(hn::RebindToSigned<D>(),
                       hn::LoadU(hn::Rebind<uint16_t, D>(), static_cast<const uint16_t*>(from)));
}

template <class D, class V>
HWY_INLINE void store_bits(D /*d*/, V bits, void* to) {
  const hn::Rebind<uint16_t, D> narrow;
  hn::StoreU(hn::DemoteTo(narrow, bits), narrow, static_cast<uint16_t*>(to));
}

/// Drops the low bits of each lane, rounding to nearest even.
template <int kBits, class V>
HWY_INLINE V round_off(V bits) {
  const hn::DFromV<V> d;
  const V is_odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(d, 1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, hn::Set(d, (1 << (kBits - 1)) - 1)), is_odd));
}

/// One vector of elements, in their order in memory. `d` may have any number of lanes.
template <class D>
HWY_INLINE hn::Vec<D> load_wide(D d, const hn::TFromD<D>* from) {
  return hn::LoadU(d, from);
}

template <class D>
HWY_INLINE hn::Vec<D> load_wide(D d, const BFloat16* from) {
  return hn::BitCast(d, hn::ShiftLeft<16>(load_bits(d, from)));
}

template <class D>
HWY_INLINE hn::Vec<D> load_wide(D d, const Float16* from) {
#if PULLBACK_NATIVE_FLOAT16
  return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(from)));
#else
  const hn::RebindToSigned<D> di;
  const auto bits = load_bits(d, from);
  const auto magnitude = hn::And(bits, hn::Set(di, 0x7FFF));
  const auto bias =
      hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x7C00)), hn::Set(di, 112 << 23), hn::Set(di, 224 << 23));
  const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), bias);
  const auto subnormal = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F)));
  const auto value = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)), subnormal, normal);
  return hn::BitCast(d, hn::Or(value, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
#endif
}

template <class D>
HWY_INLINE void store_narrow(D d, hn::Vec<D> value, hn::TFromD<D>* to) {
  hn::StoreU(value, d, to);
}

template <class D>
HWY_INLINE void store_narrow(D d, hn::Vec<D> value, BFloat16* to) {
  const hn::RebindToUnsigned<D> du;
  const auto is_number = hn::RebindMask(du, hn::Eq(value, value));
  const auto bits = hn::IfThenElse(is_number, round_off<16>(hn::BitCast(du, value)), hn::Set(du, 0x7FC0));
  store_bits(d, hn::BitCast(hn::RebindToSigned<D>(), bits), to);
}

template <class D>
HWY_INLINE void store_narrow(D d, hn::Vec<D> value, Float16* to) {
#if PULLBACK_NATIVE_FLOAT16
  const hn::Rebind<hwy::float16_t, D> narrow;
  hn::StoreU(hn::DemoteTo(narrow, value), narrow, reinterpret_cast<hwy::float16_t*>(to));
  (void)d;
#else
  const hn::RebindToSigned<D> di;
  const auto magnitude = hn::BitCast(di, hn::Abs(value));
  const auto normal = hn::Min(round_off<13>(hn::Sub(magnitude, hn::Set(di, 112 << 23))), hn::Set(di, 0x7C00));
  // Floats just above a half are spaced as subnormal float16s are, so adding a half does the rounding.
  const auto half = hn::Set(d, 0.5F);
  const auto subnormal = hn::Sub(hn::BitCast(di, hn::Add(hn::Abs(value), half)), hn::BitCast(di, half));
  auto bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 113 << 23)), subnormal, normal);
  bits = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7F800000)), hn::Set(di, 0x7E00), bits);
  store_bits(d, hn::Or(bits, hn::And(hn::ShiftRight<16>(hn::BitCast(di, value)), hn::Set(di, 0x8000))), to);
#endif
}

/// Two vectors of neighbouring elements, in whichever order converts fastest: for bfloat16 the even and the odd ones,
/// which takes no shuffle. The order cannot matter to code that works lane by lane and stores the type it loaded.
///
/// Leave local packs non-const: GCC keeps a const struct on the stack.
template <class T>
struct Pack {
  static constexpr int64_t kSize = 2 * kLanes<T>;
  static constexpr bool kIsInterleaved = std::is_same_v<T, BFloat16> && kLanes<T> > 1;
  static constexpr WideTag<T> d{};
  static_assert(kSize <= kWidestPack);

  WideVector<T> first;
  WideVector<T> second;

  static HWY_INLINE Pack all(Wide<T> value) { return {hn::Set(d, value), hn::Set(d, value)}; }

  static HWY_INLINE Pack load(const T* from) {
    if constexpr (kIsInterleaved) {
      const hn::RebindToUnsigned<WideTag<T>> du;
      const hn::Repartition<uint16_t, WideTag<T>> halves;
      const auto pairs = hn::BitCast(du, hn::LoadU(halves, &from->bits));
      return {hn::BitCast(d, hn::ShiftLeft<16>(pairs)), hn::BitCast(d, hn::And(pairs, hn::Set(du, 0xFFFF0000U)))};
    } else {
      return {load_wide(d, from), load_wide(d, from + kLanes<T>)};
    }
  }

  /// A NaN must be quiet, as arithmetic leaves it.
  HWY_INLINE void store(T* to) const {
    if constexpr (kIsInterleaved) {
      store_interleaved(to);
    } else {
      store_narrow(d, first, to);
      store_narrow(d, second, to + kLanes<T>);
    }
  }

  /// Stores past the cache, to an address that is a multiple of the pack's size.
  HWY_INLINE void stream(T* to) const {
    // The compiler keeps `narrow` in registers, since it is read back in the pieces that it was written in.
    HWY_ALIGN T narrow[kSize];
    store(narrow);
    if constexpr (kLanes<T> == 1) {
      std::copy_n(narrow, kSize, to);
    } else {
      // Nothing under 16 bytes can be streamed.
      constexpr size_t kWords = std::max<size_t>((kIsInterleaved ? kSize : kLanes<T>)*sizeof(T), 16) / sizeof(uint32_t);
      const hn::CappedTag<uint32_t, kWords> words;
      for (size_t word = 0; word < kSize * sizeof(T) / sizeof(uint32_t); word += kWords) {
        hn::Stream(hn::Load(words, reinterpret_cast<const uint32_t*>(narrow) + word), words,
                   reinterpret_cast<uint32_t*>(to) + word);
      }
    }
  }

  /// `save` and `restore` keep a pack unconverted, in aligned scratch memory.
  static HWY_INLINE Pack restore(const Wide<T>* from) { return {hn::Load(d, from), hn::Load(d, from + kLanes<T>)}; }
  HWY_INLINE void save(Wide<T>* to) const {
    hn::Store(first, d, to);
    hn::Store(second, d, to + kLanes<T>);
  }

  /// For a pack that is used twice. GCC would sooner load it twice, and loads are the scarcer resource.
  HWY_INLINE Pack in_registers() const {
    Pack pack = *this;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    asm("" : "+v"(pack.first.raw), "+v"(pack.second.raw));
#endif
    return pack;
  }

  /// Zeroes the first `count` elements.
  HWY_INLINE Pack without_first(int64_t count) const {
    if constexpr (kIsInterleaved) {
      return {drop(first, (count + 1) / 2), drop(second, count / 2)};
    } else {
      return {drop(first, std::min(count, kLanes<T>)), drop(second, std::max<int64_t>(count - kLanes<T>, 0))};
    }
  }

  HWY_INLINE Pack plus(Pack other) const { return {hn::Add(first, other.first), hn::Add(second, other.second)}; }
  HWY_INLINE Pack minus(Pack other) const { return {hn::Sub(first, other.first), hn::Sub(second, other.second)}; }
  HWY_INLINE Pack times(Pack other) const { return {hn::Mul(first, other.first), hn::Mul(second, other.second)}; }
  HWY_INLINE Pack plus_product(Pack left, Pack right) const {
    return {hn::MulAdd(left.first, right.first, first), hn::MulAdd(left.second, right.second, second)};
  }

 private:
  static HWY_INLINE WideVector<T> drop(WideVector<T> vector, int64_t count) {
    return hn::IfThenZeroElse(hn::FirstN(d, static_cast<size_t>(count)), vector);
  }

  // Rounds both vectors at once, in 16-bit lanes.
  HWY_INLINE void store_interleaved([[maybe_unused]] T* to) const {
#if HWY_TARGET != HWY_SCALAR
    const hn::RebindToUnsigned<WideTag<T>> du;
    const hn::Repartition<uint16_t, WideTag<T>> du16;
    const hn::Repartition<int16_t, WideTag<T>> di16;
    const auto even = hn::BitCast(du, first);
    const auto odd = hn::BitCast(du, second);
    const auto kept = hn::OddEven(hn::BitCast(du16, odd), hn::BitCast(du16, hn::ShiftRight<16>(even)));
    const auto dropped = hn::OddEven(hn::BitCast(du16, hn::ShiftLeft<16>(odd)), hn::BitCast(du16, even));
    const auto bias = hn::Or(hn::And(kept, hn::Set(du16, 1)), hn::Set(du16, 0x7FFE));
    const auto carry = hn::ShiftRight<15>(hn::AverageRound(dropped, bias));
    // Only the NaNs 0x7FFF and 0xFFFF could carry over into a number. Saturation holds one, the maximum the other.
    const auto rounded = hn::BitCast(du16, hn::SaturatedAdd(hn::BitCast(di16, kept), hn::BitCast(di16, carry)));
    hn::StoreU(hn::Max(rounded, kept), du16, &to->bits);
#endif
  }
};

template <class V>
HWY_INLINE auto sum_of_lanes(V vector) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<V>(), vector));
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
