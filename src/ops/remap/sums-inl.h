// The steps that sum.

#if defined(PULLBACK_OPS_REMAP_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_SUMS_INL_H
#undef PULLBACK_OPS_REMAP_SUMS_INL_H
#else
#define PULLBACK_OPS_REMAP_SUMS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/remap/steps-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE::remap {

/// A narrower stand-in for `Pack`, for short rows.
template <class T, size_t kMaxLanes>
struct Few {
  static constexpr hn::CappedTag<Wide<T>, kMaxLanes> d{};
  static constexpr int64_t kSize = hn::MaxLanes(d);

  hn::Vec<hn::CappedTag<Wide<T>, kMaxLanes>> lanes;

  static HWY_INLINE Few load(const T* from) { return {load_wide(d, from)}; }
  HWY_INLINE void store(T* to) const { store_narrow(d, lanes, to); }
  HWY_INLINE Few plus(Few other) const { return {hn::Add(lanes, other.lanes)}; }
};

/// Adds the sources in their order and rounds once, so the width of the vectors does not show in the result.
/// `kAddends` and `kCount` repeat those of the step, or are zero for any number. Unless `Lanes` is a single lane, the
/// sources' rows must be dense.
template <class T, class Lanes, int64_t kAddends, int64_t kCount>
void sum_rows(const Step& step, const Band& band) {
  struct Reader {
    const std::byte* from;
    int64_t pitch;
    int64_t step;
    int64_t ahead;
  };
  const int64_t addends = kAddends > 0 ? kAddends : std::ssize(step.sources);
  const int64_t count = kCount > 0 ? kCount : step.count;
  // A few can stay in registers.
  Reader readers[kAddends > 0 ? kAddends : kShortSum];
  readers[0] = {};
  PULLBACK_UNROLL for (int64_t addend = 0; addend < addends; ++addend) {
    const Source& source = step.sources[addend];
    readers[addend] = {source.in(band), source.pitch, source.step, source.ahead};
  }
  std::byte* to = band.to + step.offset;
  const int64_t pitch = band.pitch;
  for (int64_t row = 0, rows = band.rows; row < rows; ++row, to += pitch) {
    const auto sum_at = [&](int64_t column, bool is_last) HWY_ATTR {
      const auto load = [&](const Reader& reader) HWY_ATTR {
        constexpr int64_t kBytes = Lanes::kSize * sizeof(T);
        const int64_t along = column * (Lanes::kSize > 1 ? int64_t{sizeof(T)} : reader.step);
        const std::byte* from = reader.from + row * reader.pitch + along;
        if constexpr (Lanes::kSize > 4) {
          prefetch(from, reader.ahead);
          if (kBytes > kCacheLine) prefetch(from, reader.ahead + kCacheLine);
          if (is_last) prefetch(from, reader.ahead + kBytes);
        }
        return Lanes::load(reinterpret_cast<const T*>(from));
      };
      Lanes sum = load(readers[0]);
      for (int64_t addend = 1; addend < addends; ++addend) sum = sum.plus(load(readers[addend]));
      sum.store(reinterpret_cast<T*>(to) + column);
    };
    for (int64_t column = 0; column < count - Lanes::kSize; column += Lanes::kSize) sum_at(column, false);
    sum_at(count - Lanes::kSize, true);
  }
}

template <class T, int64_t kAddends>
HWY_INLINE Loop widest_sum_loop(int64_t count, bool is_dense) {
  if (count == 1) return &sum_rows<T, Few<T, 1>, kAddends, 1>;
  if (!is_dense || count < 4) return &sum_rows<T, Few<T, 1>, kAddends, 0>;
  return count < Pack<T>::kSize ? &sum_rows<T, Few<T, 4>, kAddends, 0> : &sum_rows<T, Pack<T>, kAddends, 0>;
}

template <class T>
Loop sum_loop(std::span<const Source> sources, int64_t count) {
  const bool is_dense = std::ranges::all_of(sources, [](const Source& it) { return it.step == sizeof(T); });
  switch (sources.size()) {
    case 2: return widest_sum_loop<T, 2>(count, is_dense);
    case 3: return widest_sum_loop<T, 3>(count, is_dense);
    case 4: return widest_sum_loop<T, 4>(count, is_dense);
    case 6: return count == 1 ? &sum_rows<T, Few<T, 1>, 6, 1> : widest_sum_loop<T, 0>(count, is_dense);
    case 8: return count == 1 ? &sum_rows<T, Few<T, 1>, 8, 1> : widest_sum_loop<T, 0>(count, is_dense);
    default: return widest_sum_loop<T, 0>(count, is_dense);
  }
}

/// Sums in double, and finds the addends afresh for each row.
template <class T>
void long_sum_rows(const Step& step, const Band& band) {
  constexpr int64_t kPiece = 256;
  const hn::CappedTag<Wide<T>, 1> d;
  double totals[kPiece];
  for (int64_t row = 0; row < band.rows; ++row) {
    auto* to = reinterpret_cast<T*>(band.to + step.offset + row * band.pitch);
    band.places[band.places.size() - 2].index = band.first_row + row;
    for (int64_t first = 0; first < step.count; first += kPiece) {
      const int64_t count = std::min(kPiece, step.count - first);
      band.places.back() = {step.place.span, step.place.index + band.first_element + first};
      std::fill_n(totals, count, 0.0);
      for_each_addend(band.places, 0, [&](int64_t offset, int64_t along) HWY_ATTR {
        for (int64_t i = 0; i < count; ++i)
          totals[i] += hn::GetLane(load_wide(d, reinterpret_cast<const T*>(band.origin + offset + i * along)));
      });
      for (int64_t i = 0; i < count; ++i) store_narrow(d, hn::Set(d, static_cast<Wide<T>>(totals[i])), to + first + i);
    }
  }
}

}  // namespace pullback::HWY_NAMESPACE::remap
HWY_AFTER_NAMESPACE();

#endif
