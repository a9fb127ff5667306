// The ways to write some columns of a band of rows: fill them, copy to them, or sum into them. Each is a tight loop,
// chosen once and then called for band after band. A ragged end is covered by a last vector that overlaps its
// neighbour, so no other column is touched.

#if defined(PULLBACK_OPS_REMAP_STEPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_STEPS_INL_H
#undef PULLBACK_OPS_REMAP_STEPS_INL_H
#else
#define PULLBACK_OPS_REMAP_STEPS_INL_H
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

/// The input elements of one addend. Distances are in bytes.
struct Source {
  const std::byte* from;  ///< For row 0.
  int64_t pitch;
  int64_t step;
  int64_t ahead;  ///< How far to prefetch.
};

struct Step;

/// Writes `rows` dense rows, `pitch` apart, from the sources' rows that start at `first`.
using Loop = void (*)(const Step& step, std::byte* to, int64_t pitch, int64_t first, int64_t rows);

struct Step {
  Loop loop;
  int64_t offset;   ///< Of its first column in the band, in bytes.
  int64_t count;    ///< Of the elements in each row; of the bytes, for `copy_rows`.
  int64_t spacing;  ///< Of the elements in the output.
  const Source* sources;
  int64_t addends;
};

inline constexpr int64_t kBlockBytes = 16;
inline constexpr int64_t kMoveBytes = std::max<int64_t>(hn::MaxLanes(hn::ScalableTag<uint8_t>()), kBlockBytes);

template <int64_t kBytes>
HWY_INLINE auto load_bytes(const std::byte* from) {
  if constexpr (kBytes > kBlockBytes) {
    return hn::LoadU(hn::CappedTag<uint8_t, kBytes>(), reinterpret_cast<const uint8_t*>(from));
  } else {
    std::array<std::byte, kBytes> bytes;
    std::memcpy(&bytes, from, kBytes);
    return bytes;
  }
}

template <class Bytes>
HWY_INLINE void store_bytes(Bytes bytes, std::byte* to) {
  if constexpr (sizeof(Bytes) > kBlockBytes) {
    hn::StoreU(bytes, hn::DFromV<Bytes>(), reinterpret_cast<uint8_t*>(to));
  } else {
    std::memcpy(to, &bytes, sizeof(Bytes));
  }
}

/// Copies rows in moves of `kBytes`. With `kFills`, the source is a pattern of that size.
template <bool kFills, int64_t kBytes>
void copy_rows(const Step& step, std::byte* to, int64_t pitch, int64_t first, int64_t rows) {
  Source source = *step.sources;
  const int64_t bytes = step.count;
  [[maybe_unused]] const auto pattern = load_bytes<kFills ? kBytes : 1>(source.from);
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* from = source.from + (first + row) * source.pitch;
    const auto move = [&](int64_t at) HWY_ATTR {
      if constexpr (kFills) {
        store_bytes(pattern, to + row * pitch + at);
      } else {
        store_bytes(load_bytes<kBytes>(from + at), to + row * pitch + at);
      }
    };
    if constexpr (kBytes == kMoveBytes) {
      int64_t at = 0;
      for (; at + kCacheLine < bytes; at += kCacheLine) {
        if (!kFills) prefetch(from + at, source.ahead);
        for (int64_t part = 0; part < kCacheLine; part += kBytes) move(at + part);
      }
      if (!kFills) prefetch(from + at, source.ahead);
      if (!kFills) prefetch(from + bytes, source.ahead);
      for (int64_t part = 0; part + kBytes < kCacheLine && at + part + kBytes < bytes; part += kBytes) move(at + part);
    } else if (bytes > kBytes) {
      move(0);
    }
    move(bytes - kBytes);
  }
}

/// The loop with the widest moves that fit in `bytes`.
template <bool kFills, int64_t kBytes = kMoveBytes>
HWY_INLINE Loop copy_loop(int64_t bytes) {
  if constexpr (kBytes > 1) {
    if (bytes < kBytes) return copy_loop<kFills, kBytes / 2>(bytes);
  }
  return &copy_rows<kFills, kBytes>;
}

/// Moves one element at a time, and leaves the gaps between them alone.
template <int64_t kSize>
void move_rows(const Step& step, std::byte* to, int64_t pitch, int64_t first, int64_t rows) {
  Source source = *step.sources;
  const int64_t count = step.count;
  const int64_t stride = step.spacing * kSize;
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* from = source.from + (first + row) * source.pitch;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i)
      store_bytes(load_bytes<kSize>(from + i * source.step), to + row * pitch + i * stride);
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
  static constexpr int64_t kPairs = kInputs * kSpacing;

  // For each pair of an output block and an input block, where each output byte comes from. 0x80 gives zero.
  static constexpr auto kIndices = [] {
    std::array<uint8_t, kPairs * kBlockBytes> indices{};
    indices.fill(0x80);
    for (int64_t byte = 0; byte < kBlockBytes; ++byte) {
      const int64_t to = byte / kSize * kSpacing * kSize + byte % kSize;
      const int64_t from = byte / kSize * kStep * kSize + byte % kSize - kLowest;
      indices[from / kBlockBytes * kBlockBytes + to] = static_cast<uint8_t>(from % kBlockBytes);
    }
    return indices;
  }();

  // Moves the block of elements that starts at the `index`-th. Neighbouring output blocks share a store if they can.
  static HWY_INLINE void move_block(std::byte* to, const std::byte* from, int64_t index) {
    const hn::CappedTag<uint8_t, kSpacing % 2 == 0 ? 2 * kBlockBytes : kBlockBytes> d;
    const auto* inputs = reinterpret_cast<const uint8_t*>(from + index * kStep * kSize + kLowest);
    auto* outputs = reinterpret_cast<uint8_t*>(to + index * kSpacing * kSize);
    for (size_t output = 0; output < kSpacing * kBlockBytes; output += hn::Lanes(d)) {
      auto bytes = hn::Zero(d);
      for (size_t input = 0; input < kInputs * kBlockBytes; input += kBlockBytes) {
        bytes = hn::Or(
            bytes, hn::TableLookupBytesOr0(hn::LoadDup128(d, inputs + input), hn::LoadU(d, &kIndices[input + output])));
      }
      hn::StoreU(bytes, d, outputs + output);
    }
  }

  /// Takes at least `kCount` elements. The gap after the last is read and written too.
  static void move_rows(const Step& step, std::byte* to, int64_t pitch, int64_t first, int64_t rows) {
    constexpr int64_t kLine = std::max<int64_t>(kCacheLine / kBlockBytes / kInputs, 1) * kCount;
    Source source = *step.sources;
    const int64_t count = step.count;
    for (int64_t row = 0; row < rows; ++row) {
      const std::byte* from = source.from + (first + row) * source.pitch;
      int64_t i = 0;
      for (; i + kLine <= count; i += kLine) {
        prefetch(from + i * kStep * kSize, source.ahead);
        for (int64_t part = 0; part < kLine; part += kCount) move_block(to + row * pitch, from, i + part);
      }
      if (i < count) prefetch(from + i * kStep * kSize, source.ahead);
      for (; i < count; i += kCount) move_block(to + row * pitch, from, std::min(i, count - kCount));
    }
  }
};

#endif

struct MoveLoops {
  Loop by_element;
  Loop by_shuffle;  ///< Null if there is none for this step and spacing.
};

template <int64_t kSize>
MoveLoops move_loops([[maybe_unused]] int64_t step, [[maybe_unused]] int64_t spacing) {
  Loop shuffle = nullptr;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kSize < kBlockBytes) {
    if (spacing == 1 && step == -kSize) shuffle = &Shuffle<kSize, -1, 1>::move_rows;
    if (spacing == 1 && step == 2 * kSize) shuffle = &Shuffle<kSize, 2, 1>::move_rows;
    if (spacing == 1 && step == 3 * kSize) shuffle = &Shuffle<kSize, 3, 1>::move_rows;
    if (spacing == 1 && step == 4 * kSize) shuffle = &Shuffle<kSize, 4, 1>::move_rows;
    if (spacing == 2 && step == kSize) shuffle = &Shuffle<kSize, 1, 2>::move_rows;
    if (spacing == 3 && step == kSize) shuffle = &Shuffle<kSize, 1, 3>::move_rows;
    if (spacing == 4 && step == kSize) shuffle = &Shuffle<kSize, 1, 4>::move_rows;
  }
#endif
  return {&move_rows<kSize>, shuffle};
}

HWY_INLINE MoveLoops move_loops(int64_t size, int64_t step, int64_t spacing) {
  switch (size) {
    case 1: return move_loops<1>(step, spacing);
    case 2: return move_loops<2>(step, spacing);
    case 4: return move_loops<4>(step, spacing);
    case 8: return move_loops<8>(step, spacing);
    default: return move_loops<16>(step, spacing);
  }
}

/// A narrower stand-in for `Pack`, for short rows.
template <class T, size_t kMostLanes>
struct Few {
  static constexpr hn::CappedTag<Wide<T>, kMostLanes> d{};
  static constexpr int64_t kSize = hn::MaxLanes(d);

  hn::Vec<hn::CappedTag<Wide<T>, kMostLanes>> lanes;

  static HWY_INLINE Few load(const T* from) { return {load_wide(d, from)}; }
  HWY_INLINE void store(T* to) const { store_narrow(d, lanes, to); }
  HWY_INLINE Few plus(Few other) const { return {hn::Add(lanes, other.lanes)}; }
};

/// Adds the sources in their order and rounds once, so the width of the vectors does not show in the result.
/// `kAddends` and `kCount` repeat those of the step, or are zero for any number. Unless `Lanes` is a single lane, the
/// sources' rows must be dense.
template <class T, class Lanes, int64_t kAddends, int64_t kCount>
void sum_rows(const Step& step, std::byte* to, int64_t pitch, int64_t first, int64_t rows) {
  const int64_t addends = kAddends > 0 ? kAddends : step.addends;
  const int64_t count = kCount > 0 ? kCount : step.count;
  // Private copies can stay in registers, since no store can reach them.
  Source few[std::max<int64_t>(kAddends, 1)];
#pragma GCC unroll 8
  for (int64_t addend = 0; addend < kAddends; ++addend) {
    const Source& source = step.sources[addend];
    few[addend] = {source.from, source.pitch, source.step, source.ahead};
  }
  const Source* sources = kAddends > 0 ? few : step.sources;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t slot = 0; slot < count; slot += Lanes::kSize) {
      const int64_t column = std::min(slot, count - Lanes::kSize);
      const auto load = [&](const Source& source) HWY_ATTR {
        const int64_t along = column * (Lanes::kSize > 1 ? int64_t{sizeof(T)} : source.step);
        const std::byte* from = source.from + (first + row) * source.pitch + along;
        if (Lanes::kSize > 4) prefetch(from, source.ahead);
        return Lanes::load(reinterpret_cast<const T*>(from));
      };
      Lanes sum = load(sources[0]);
      for (int64_t addend = 1; addend < addends; ++addend) sum = sum.plus(load(sources[addend]));
      sum.store(reinterpret_cast<T*>(to + row * pitch) + column);
    }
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
    case 4: return widest_sum_loop<T, 4>(count, is_dense);
    case 8: return count == 1 ? &sum_rows<T, Few<T, 1>, 8, 1> : widest_sum_loop<T, 0>(count, is_dense);
    default: return widest_sum_loop<T, 0>(count, is_dense);
  }
}

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
