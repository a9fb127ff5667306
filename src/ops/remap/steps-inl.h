// A step writes some columns of a band: it fills them, copies to them, or sums into them. Each is a tight loop, chosen
// once and then called for band after band. A ragged end is covered by a last vector that overlaps its neighbour, so no
// other column is touched.

#if defined(PULLBACK_OPS_REMAP_STEPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_STEPS_INL_H
#undef PULLBACK_OPS_REMAP_STEPS_INL_H
#else
#define PULLBACK_OPS_REMAP_STEPS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "ops/common/rows-inl.h"
#include "ops/remap/kernel.h"

#undef PULLBACK_UNROLL
#define PULLBACK_UNROLL _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE::remap {

/// The `index`-th element that a span takes.
struct Place {
  const Span* span;
  int64_t index;
};

/// Calls `visit(offset, step)` for each addend of `place`, with offsets that count from `start`.
template <class Visit>
HWY_INLINE void for_each_term(Place place, int64_t start, const Visit& visit) {
  for (const Term& term : place.span->terms) {
    for (int64_t repeat = 0; repeat < term.count; ++repeat)
      visit(start + term.first + place.index * term.step + repeat * term.stride, term.step);
  }
}

/// The same for a place on each of several axes. `step` is that of the last.
template <class Visit>
void for_each_addend(std::span<const Place> places, int64_t start, const Visit& visit) {
  if (places.size() == 1) return for_each_term(places.front(), start, visit);
  for_each_term(places.front(), start,
                [&](int64_t offset, int64_t /*step*/) HWY_ATTR { for_each_addend(places.subspan(1), offset, visit); });
}

/// Dense rows of the output, and where their input is.
struct Band {
  std::byte* to;
  int64_t pitch;
  int64_t rows;
  const std::byte* input;  ///< The first of the input's sheets that this sheet sums.
  int64_t first_row;       ///< Among those that its span takes.
  int64_t first_element;   ///< How far along the row it lies beyond the band that the steps were listed for.

  const std::byte* fill;  ///< A vector of fill values.
  const TileTable* table;
  /// For long sums: the input's first element, and a place for each axis, of which the sheet's are set.
  const std::byte* origin;
  std::span<Place> places;
};

/// The input elements of one addend. Distances are in bytes.
struct Source {
  int64_t offset;
  int64_t pitch;
  int64_t step;
  int64_t ahead;  ///< How far to prefetch.

  HWY_INLINE const std::byte* in(const Band& band) const {
    return band.input + (offset + band.first_row * pitch + band.first_element * step);
  }
};

struct Step;
using Loop = void (*)(const Step& step, const Band& band);

struct Step {
  Loop loop = nullptr;
  int64_t offset = 0;   ///< Of its first column in the band, in bytes.
  int64_t count = 0;    ///< Of the elements in each row; of the bytes, for `Copy` and `Fill`.
  int64_t spacing = 1;  ///< Of the elements in the output.
  std::span<const Source> sources = {};
  Order order = Order::Along;
  Place place = {};  ///< Of its first column, for a long sum.
};

}  // namespace pullback::HWY_NAMESPACE::remap
HWY_AFTER_NAMESPACE();

#endif
