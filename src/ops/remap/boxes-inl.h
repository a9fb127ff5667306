// The ways to write one box of the output: fill it, copy to it, or sum into it. A ragged end is covered by a last
// vector that overlaps its neighbour, so nothing outside the box is touched.

#if defined(PULLBACK_OPS_REMAP_BOXES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_BOXES_INL_H
#undef PULLBACK_OPS_REMAP_BOXES_INL_H
#else
#define PULLBACK_OPS_REMAP_BOXES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "ops/common/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

/// Dense rows of output. Distances are in bytes, here and in `Source`.
struct Box {
  std::byte* to;
  int64_t pitch;
  int64_t rows;
  int64_t columns;
};

/// The input elements that one addend of a box comes from.
struct Source {
  const std::byte* from;
  int64_t pitch;
  int64_t step;
  int64_t ahead;  ///< How far to prefetch.
};

inline constexpr int64_t kBlockBytes = 16;
inline constexpr int64_t kMoveBytes = std::max<int64_t>(hn::MaxLanes(hn::ScalableTag<uint8_t>()), kBlockBytes);

template <int64_t kBytes>
HWY_INLINE void move_bytes(std::byte* to, const std::byte* from) {
  if constexpr (kBytes > kBlockBytes) {
    const hn::CappedTag<uint8_t, kBytes> d;
    hn::StoreU(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from)), d, reinterpret_cast<uint8_t*>(to));
  } else {
    std::memcpy(to, from, kBytes);
  }
}

/// Copies `bytes` to each row, in the widest moves that fit. With `kRepeats`, all moves read the same place.
template <bool kRepeats, int64_t kBytes = kMoveBytes>
HWY_INLINE void copy_rows(const Box box, const Source source, int64_t bytes) {
  if constexpr (kBytes > 1) {
    if (bytes < kBytes) return copy_rows<kRepeats, kBytes / 2>(box, source, bytes);
  }
  std::byte* to = box.to;
  const std::byte* from = source.from;
  for (int64_t row = 0; row < box.rows; ++row) {
    int64_t at = 0;
    if constexpr (kBytes == kMoveBytes) {
      for (; at + kCacheLine < bytes; at += kCacheLine) {
        if (!kRepeats) prefetch(from + at, source.ahead);
        for (int64_t part = 0; part < kCacheLine; part += kBytes)
          move_bytes<kBytes>(to + at + part, from + (kRepeats ? 0 : at + part));
      }
      if (!kRepeats) prefetch(from + at, source.ahead);
      for (; at + kBytes < bytes; at += kBytes) move_bytes<kBytes>(to + at, from + (kRepeats ? 0 : at));
    } else if (bytes > kBytes) {
      move_bytes<kBytes>(to, from);
    }
    move_bytes<kBytes>(to + bytes - kBytes, from + (kRepeats ? 0 : bytes - kBytes));
    if (row + 1 == box.rows) break;
    to += box.pitch;
    from += source.pitch;
  }
}

/// The fill value, repeated to the width of a move.
class Filler {
 public:
  Filler(const std::byte* value, int64_t size) : size_(size) {
    for (int64_t at = 0; value != nullptr && at < kMoveBytes; at += size) std::memcpy(pattern_ + at, value, size);
  }

  HWY_INLINE void fill(const Box box) const { copy_rows<true>(box, {pattern_, 0, 0, 0}, box.columns * size_); }

 private:
  alignas(kMoveBytes) std::byte pattern_[kMoveBytes] = {};
  int64_t size_;
};

/// Takes `count` elements for each row, and leaves the `spacing - 1` places after each untouched.
template <int64_t kSize>
HWY_INLINE void move_each(const Box box, const Source source, int64_t count, int64_t spacing) {
  for (int64_t row = 0; row < box.rows; ++row) {
    std::byte* to = box.to + row * box.pitch;
    const std::byte* from = source.from + row * source.pitch;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) move_bytes<kSize>(to + i * spacing * kSize, from + i * source.step);
  }
}

#if HWY_TARGET != HWY_SCALAR

/// Moves a block's worth of elements that lie `kStep` apart in the input to places `kSpacing` apart in the output,
/// with zeros between them. At most one of the two differs from 1.
template <int64_t kSize, int64_t kStep, int64_t kSpacing>
struct Shuffle {
  static constexpr int64_t kCount = kBlockBytes / kSize;
  static constexpr int64_t kInputs = kStep < 0 ? 1 : kStep;
  static constexpr int64_t kLowest = kStep < 0 ? kSize - kBlockBytes : 0;

  // For each pair of an output block and an input block, where each output byte comes from. 0x80 gives zero.
  static constexpr auto kIndices = [] {
    std::array<uint8_t, kSpacing * kInputs * kBlockBytes> indices{};
    indices.fill(0x80);
    for (int64_t byte = 0; byte < kBlockBytes; ++byte) {
      const int64_t to = byte / kSize * kSpacing * kSize + byte % kSize;
      const int64_t from = byte / kSize * kStep * kSize + byte % kSize - kLowest;
      indices[from / kBlockBytes * kBlockBytes + to] = static_cast<uint8_t>(from % kBlockBytes);
    }
    return indices;
  }();

  static HWY_INLINE void block(std::byte* to, const std::byte* from) {
    const hn::Full128<uint8_t> d;
    hn::Vec<decltype(d)> inputs[kInputs];
    for (int64_t input = 0; input < kInputs; ++input) {
      inputs[input] = hn::LoadU(d, reinterpret_cast<const uint8_t*>(from + kLowest + input * kBlockBytes));
    }
    for (int64_t output = 0; output < kSpacing; ++output) {
      auto bytes = hn::Zero(d);
      for (int64_t input = 0; input < kInputs; ++input) {
        bytes = hn::Or(bytes,
                       hn::TableLookupBytesOr0(inputs[input], hn::LoadU(d, &kIndices[(input + output) * kBlockBytes])));
      }
      hn::StoreU(bytes, d, reinterpret_cast<uint8_t*>(to + output * kBlockBytes));
    }
  }

  /// `count` is at least `kCount`. The gap after the last element is read and written too.
  static HWY_NOINLINE void rows(const Box box, const Source source, int64_t count) {
    constexpr int64_t kToStep = kSpacing * kSize;
    constexpr int64_t kFromStep = kStep * kSize;
    constexpr int64_t kUnrolled = std::max<int64_t>(kCacheLine / kBlockBytes / kInputs, 1) * kCount;
    for (int64_t row = 0; row < box.rows; ++row) {
      std::byte* to = box.to + row * box.pitch;
      const std::byte* from = source.from + row * source.pitch;
      int64_t i = 0;
      for (; i + kUnrolled < count; i += kUnrolled) {
        prefetch(from + i * kFromStep, source.ahead);
        for (int64_t part = 0; part < kUnrolled; part += kCount)
          block(to + (i + part) * kToStep, from + (i + part) * kFromStep);
      }
      prefetch(from + i * kFromStep, source.ahead);
      for (; i + kCount < count; i += kCount) block(to + i * kToStep, from + i * kFromStep);
      block(to + (count - kCount) * kToStep, from + (count - kCount) * kFromStep);
    }
  }
};

/// Moves as many of each row's first elements as shuffles can, and returns their number.
template <int64_t kSize>
HWY_INLINE int64_t shuffle_rows(const Box box, const Source source, int64_t spacing) {
  const auto run = [&](auto shuffle, int64_t count) HWY_ATTR -> int64_t {
    if (count < shuffle.kCount) return 0;
    shuffle.rows(box, source, count);
    return count;
  };
  if (spacing == 1) {
    switch (source.step) {
      case -kSize: return run(Shuffle<kSize, -1, 1>(), box.columns);
      case 2 * kSize: return run(Shuffle<kSize, 2, 1>(), box.columns - 1);
      case 3 * kSize: return run(Shuffle<kSize, 3, 1>(), box.columns - 1);
      case 4 * kSize: return run(Shuffle<kSize, 4, 1>(), box.columns - 1);
      default: return 0;
    }
  }
  switch (source.step == kSize ? spacing : 0) {
    case 2: return run(Shuffle<kSize, 1, 2>(), box.columns / 2);
    case 3: return run(Shuffle<kSize, 1, 3>(), box.columns / 3);
    case 4: return run(Shuffle<kSize, 1, 4>(), box.columns / 4);
    default: return 0;
  }
}

#endif

/// Copies to the first column and every `spacing`-th after it. The columns between them become zero.
template <int64_t kSize>
void move_box(const Box& whole, const Source& origin, int64_t spacing) {
  Box box = whole;
  Source source = origin;
  if (spacing == 1 && (source.step == kSize || box.columns == 1))
    return copy_rows<false>(box, source, box.columns * kSize);
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kSize < kBlockBytes) {
    const int64_t done = shuffle_rows<kSize>(box, source, spacing);
    box.columns -= done * spacing;
    if (box.columns == 0) return;
    box.to += done * spacing * kSize;
    source.from += done * source.step;
  }
#endif
  if (spacing == 1 || box.columns == 1) return move_each<kSize>(box, source, box.columns, 1);
  Filler(nullptr, kSize).fill(box);
  move_each<kSize>(box, source, divide_up(box.columns, spacing), spacing);
}

/// Adds `kAddends` sources, or any number if that is zero. With more than one lane, their rows must be dense.
template <class T, size_t kAddends, class D>
HWY_INLINE void sum_rows(D d, const Box box, std::span<const Source> sources) {
  constexpr auto kWidth = static_cast<int64_t>(hn::MaxLanes(D()));
  // A private copy can live in registers, since no store can reach it.
  std::array<Source, kAddends> few;
  std::copy_n(sources.begin(), kAddends, few.begin());
  const size_t addends = kAddends > 0 ? kAddends : sources.size();
  for (int64_t row = 0; row < box.rows; ++row) {
    for (int64_t slot = 0; slot < box.columns; slot += kWidth) {
      const int64_t column = std::min(slot, box.columns - kWidth);
      const auto load = [&](size_t addend) HWY_ATTR {
        const Source& source = kAddends > 0 ? few[addend] : sources[addend];
        const std::byte* from =
            source.from + row * source.pitch + column * (kWidth > 1 ? int64_t{sizeof(T)} : source.step);
        if (kWidth > 4) prefetch(from, source.ahead);
        return load_wide(d, reinterpret_cast<const T*>(from));
      };
      auto sum = load(0);
      for (size_t addend = 1; addend < addends; ++addend) sum = hn::Add(sum, load(addend));
      store_narrow(d, sum, reinterpret_cast<T*>(box.to + row * box.pitch) + column);
    }
  }
}

template <class T, size_t kAddends>
HWY_INLINE void sum_widest(const Box& box, std::span<const Source> sources) {
  const bool is_dense =
      box.columns > 1 && std::ranges::all_of(sources, [](const Source& it) { return it.step == sizeof(T); });
  if (is_dense && box.columns >= kLanes<T>) {
    sum_rows<T, kAddends>(WideTag<T>(), box, sources);
  } else if (is_dense && box.columns >= 4) {
    sum_rows<T, kAddends>(hn::CappedTag<Wide<T>, 4>(), box, sources);
  } else if (box.columns > 1) {
    sum_rows<T, kAddends>(hn::CappedTag<Wide<T>, 1>(), box, sources);
  } else {
    // An edge of a replicated row. The constant removes the loop over columns.
    sum_rows<T, kAddends>(hn::CappedTag<Wide<T>, 1>(), {box.to, box.pitch, box.rows, 1}, sources);
  }
}

/// Adds the sources in their order and rounds once, so the width of the vectors does not show in the result.
template <class T>
void sum_box(const Box& box, std::span<const Source> sources) {
  switch (sources.size()) {
    case 2: return sum_widest<T, 2>(box, sources);
    case 4: return sum_widest<T, 4>(box, sources);
    default: return sum_widest<T, 0>(box, sources);
  }
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
