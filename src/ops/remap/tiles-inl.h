// The step that writes whole rows by their table. Four rows share each look at the table.

#if defined(PULLBACK_OPS_REMAP_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_TILES_INL_H
#undef PULLBACK_OPS_REMAP_TILES_INL_H
#else
#define PULLBACK_OPS_REMAP_TILES_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "ops/remap/kernel.h"
#include "ops/remap/sums-inl.h"
#include "ops/remap/table.h"
#include "ops/remap/window-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE::remap {

#if HWY_TARGET != HWY_SCALAR

/// The windows of one vector, for `kRows` rows.
template <class Picker, int kRows>
struct Windows {
  /// Calls `use(row, picker, window)` for each window of each row.
  template <class Use>
  HWY_INLINE void for_each(const std::byte* from, Source source, const Use& use) const {
    for (int64_t window = 0; window < count; ++window) {
      Picker picker = Picker::of(indices[window].bytes);
      const std::byte* start = from + offsets[window];
      PULLBACK_UNROLL for (int row = 0; row < kRows; ++row, start += source.pitch) {
        prefetch(start, source.ahead);
        use(row, picker, start);
      }
    }
  }

  const int64_t* offsets;
  const TileTable::Bytes* indices;
  int64_t count;
};

template <class T, class Lanes, class Bytes>
HWY_INLINE Lanes widen(Bytes bytes) {
  if constexpr (std::is_same_v<T, Float16> && PULLBACK_NATIVE_FLOAT16) {
    const hn::Half<hn::DFromV<Bytes>> half;
    const hn::Rebind<hwy::float16_t, WideTag<T>> narrow;
    return {hn::PromoteTo(Lanes::d, hn::BitCast(narrow, hn::LowerHalf(half, bytes))),
            hn::PromoteTo(Lanes::d, hn::BitCast(narrow, hn::UpperHalf(half, bytes)))};
  } else {
    // The compiler keeps this in a register, if it is read back in one piece.
    HWY_ALIGN T elements[Lanes::kSize];
    hn::Store(bytes, hn::DFromV<Bytes>(), reinterpret_cast<uint8_t*>(elements));
    return Lanes::load(elements);
  }
}

template <class Picker, int kRows>
HWY_INLINE void copy_vector(Windows<Picker, kRows> windows, const std::byte* from, Source source,
                            typename Picker::Bytes fill, std::byte* to, int64_t pitch) {
  typename Picker::Bytes rows[kRows];
  PULLBACK_UNROLL for (int row = 0; row < kRows; ++row) rows[row] = fill;
  windows.for_each(from, source, [&](int row, Picker picker, const std::byte* window) HWY_ATTR {
    rows[row] = picker.pick(window, rows[row]);
  });
  PULLBACK_UNROLL for (int row = 0; row < kRows; ++row, to += pitch)
      hn::StoreU(rows[row], Picker::d, reinterpret_cast<uint8_t*>(to));
}

// An element gets -0 from each window that has nothing for it.
template <class T, class Picker, int kRows>
HWY_INLINE void sum_vector(Windows<Picker, kRows> windows, const TileTable::Bytes& zeros,
                           std::span<const Source> sources, const std::byte* input, int64_t first_row, std::byte* to,
                           int64_t pitch) {
  using Lanes = std::conditional_t<sizeof(T) == 2, Pack<T>, Few<T, kLanes<T>>>;
  static_assert(Lanes::kSize * sizeof(T) == Picker::kBytes);
  const hn::Repartition<hwy::UnsignedFromSize<sizeof(T)>, hn::DFromV<typename Picker::Bytes>> du;
  const auto nothing = hn::BitCast(Picker::d, hn::ShiftLeft<8 * sizeof(T) - 1>(hn::Set(du, 1)));
  Lanes sums[kRows];
  PULLBACK_UNROLL for (int row = 0; row < kRows; ++row) sums[row] =
      Lanes::load(reinterpret_cast<const T*>(zeros.bytes));
  for (const Source& source : sources) {
    const std::byte* from = input + source.offset + first_row * source.pitch;
    windows.for_each(from, source, [&](int row, Picker picker, const std::byte* window) HWY_ATTR {
      sums[row] = sums[row].plus(widen<T, Lanes>(picker.pick(window, nothing)));
    });
  }
  PULLBACK_UNROLL for (int row = 0; row < kRows; ++row, to += pitch) sums[row].store(reinterpret_cast<T*>(to));
}

/// `T` is a float if anything is summed, and otherwise only tells bytes from larger elements.
template <class T, int kRows>
void write_tiles(const Step& step, const Band& band, int64_t row) {
  using Picker = Window<sizeof(T)>;
  Source source = step.sources.front();
  const std::byte* const from = source.in(band) + row * source.pitch;
  const int64_t pitch = band.pitch;
  std::byte* const to = band.to + row * pitch;
  const auto fill = hn::LoadU(Picker::d, reinterpret_cast<const uint8_t*>(band.fill));
  Windows<Picker, kRows> windows{band.table->windows.data(), band.table->indices.data(), 0};
  for (const TileTable::Vector& vector : band.table->vectors) {
    windows = {windows.offsets + windows.count, windows.indices + windows.count, vector.windows};
    if constexpr (!std::is_integral_v<T>) {
      if (vector.sums || step.sources.size() > 1) {
        const TileTable::Bytes& zeros = band.table->zeros[&vector - band.table->vectors.data()];
        sum_vector<T>(windows, zeros, step.sources, band.input, band.first_row + row, to + vector.offset, pitch);
        continue;
      }
    }
    copy_vector(windows, from, source, fill, to + vector.offset, pitch);
  }
}

template <class T>
void tile_rows(const Step& step, const Band& band) {
  int64_t row = 0;
  for (; row + kTilesAtOnce <= band.rows; row += kTilesAtOnce) write_tiles<T, kTilesAtOnce>(step, band, row);
  for (; row < band.rows; ++row) write_tiles<T, 1>(step, band, row);
}

// NOLINTNEXTLINE(misc-redundant-expression): the two differ on some targets.
inline int64_t window_bytes(int64_t element_size) { return element_size == 1 ? Window<1>::kBytes : Window<2>::kBytes; }

inline Loop tile_loop(const RemapJob& job) {
  if (job.most_addends > 1) return PULLBACK_FOR_FLOAT(job.dtype, tile_rows);
  return job.element_size == 1 ? &tile_rows<uint8_t> : &tile_rows<uint16_t>;
}

#else

inline int64_t window_bytes(int64_t /*element_size*/) { return 0; }
inline Loop tile_loop(const RemapJob& /*job*/) { return nullptr; }

#endif

}  // namespace pullback::HWY_NAMESPACE::remap
HWY_AFTER_NAMESPACE();

#endif
