// The steps that fill and copy.

#if defined(PULLBACK_OPS_REMAP_MOVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_REMAP_MOVES_INL_H
#undef PULLBACK_OPS_REMAP_MOVES_INL_H
#else
#define PULLBACK_OPS_REMAP_MOVES_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "ops/remap/steps-inl.h"
#include "ops/remap/window-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE::remap {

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

/// Covers rows of at least `Block::kCount` elements with blocks. Elements lie `kInputStep` bytes apart in the input and
/// `kOutputStep` in the output.
template <class Block>
void move_blocks(const Step& step, const Band& band) {
  constexpr int64_t kReach = Block::kCount * Block::kInputStep;
  constexpr int64_t kLines = divide_up(kReach < 0 ? -kReach : kReach, kCacheLine);
  Source source = Block::kReads ? step.sources.front() : Source{};
  Block block(band.fill);
  const std::byte* const from = source.in(band);
  std::byte* const to = band.to + step.offset;
  const int64_t pitch = band.pitch;
  const int64_t rows = band.rows;
  const int64_t last = step.count - Block::kCount;
  const auto move = [&](int64_t row, int64_t element, bool is_last) HWY_ATTR {
    const std::byte* input = from + row * source.pitch + element * Block::kInputStep;
    PULLBACK_UNROLL for (int64_t line = 0; line < kLines; ++line) prefetch(input, source.ahead + line * kCacheLine);
    if (is_last && kLines > 0) prefetch(input, source.ahead + kReach - Block::kInputStep);
    block.move(to + row * pitch + element * Block::kOutputStep, input);
  };
  if (kLines > 0 && step.order == Order::Down) {
    for (int64_t element = 0; element < last; element += Block::kCount) {
      for (int64_t row = 0; row < rows; ++row) move(row, element, false);
    }
    for (int64_t row = 0; row < rows; ++row) move(row, last, true);
  } else if (kReach < 0 && step.order == Order::Backwards) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t element = last; element > 0; element -= Block::kCount) move(row, element, element == last);
      move(row, 0, false);
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t element = 0; element < last; element += Block::kCount) move(row, element, false);
      move(row, last, true);
    }
  }
}

template <int64_t kBytes>
struct Copy {
  static constexpr int64_t kCount = kBytes;
  static constexpr bool kReads = true;
  static constexpr int64_t kInputStep = 1;
  static constexpr int64_t kOutputStep = 1;
  static constexpr int64_t kPart = std::min(kBytes, kMoveBytes);

  HWY_INLINE explicit Copy(const std::byte* /*fill*/) {}
  HWY_INLINE void move(std::byte* to, const std::byte* from) const {
    PULLBACK_UNROLL for (int64_t at = 0; at < kBytes; at += kPart) store_bytes(load_bytes<kPart>(from + at), to + at);
  }
};

template <int64_t kBytes>
struct Fill {
  static constexpr int64_t kCount = kBytes;
  static constexpr bool kReads = false;
  static constexpr int64_t kInputStep = 0;
  static constexpr int64_t kOutputStep = 1;
  static constexpr int64_t kPart = std::min(kBytes, kMoveBytes);

  HWY_INLINE explicit Fill(const std::byte* fill) : pattern(load_bytes<kPart>(fill)) {}
  HWY_INLINE void move(std::byte* to, const std::byte* /*from*/) const {
    PULLBACK_UNROLL for (int64_t at = 0; at < kBytes; at += kPart) store_bytes(pattern, to + at);
  }

  decltype(load_bytes<kPart>(nullptr)) pattern;
};

/// The loop with the widest blocks that fit in `bytes`.
template <template <int64_t> class Block, int64_t kBytes = kCacheLine>
HWY_INLINE Loop widest_loop(int64_t bytes) {
  if constexpr (kBytes > 1) {
    if (bytes < kBytes) return widest_loop<Block, kBytes / 2>(bytes);
  }
  return &move_blocks<Block<kBytes>>;
}

HWY_INLINE void fill_bytes(std::byte* to, int64_t bytes, const std::byte* pattern) {
  Fill<kMoveBytes> fill(pattern);
  if (bytes < kMoveBytes) return static_cast<void>(std::memcpy(to, pattern, bytes));
  for (int64_t at = 0; at < bytes - kMoveBytes; at += kMoveBytes) fill.move(to + at, nullptr);
  fill.move(to + bytes - kMoveBytes, nullptr);
}

/// Moves one element at a time, and leaves the gaps between them alone.
template <int64_t kSize>
void move_elements(const Step& step, const Band& band) {
  Source source = step.sources.front();
  const std::byte* from = source.in(band);
  std::byte* to = band.to + step.offset;
  const int64_t count = step.count;
  const int64_t stride = step.spacing * kSize;
  for (int64_t rows = band.rows; rows > 0; --rows, from += source.pitch, to += band.pitch) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) store_bytes(load_bytes<kSize>(from + i * source.step), to + i * stride);
  }
}

#if HWY_TARGET != HWY_SCALAR

/// Moves a window's worth of elements that lie `kStep` apart in the input to places `kSpacing` apart in the output,
/// each followed by zeros. At most one of the two differs from 1. Nothing is read beyond the first and last elements.
template <int64_t kSize, int64_t kStep, int64_t kSpacing>
struct Shuffle {
  using Picker = Window<kSize>;
  static constexpr int64_t kBytes = Picker::kBytes;
  static constexpr int64_t kCount = kBytes / kSize;
  static constexpr bool kReads = true;
  static constexpr int64_t kInputStep = kStep * kSize;
  static constexpr int64_t kOutputStep = kSpacing * kSize;
  static constexpr int64_t kInputs = kStep < 0 ? -kStep : kStep;
  static constexpr int64_t kLowest = std::min<int64_t>((kCount - 1) * kInputStep, 0);

  static constexpr int64_t start_of(int64_t input) {
    return kLowest + std::min(input * kBytes, (kCount - 1) * kInputs * kSize + kSize - kBytes);
  }

  // One list for each input window, or for each output vector.
  static constexpr auto kIndices = [] {
    std::array<uint8_t, kInputs * kSpacing * kBytes> indices{};
    indices.fill(kNoByte);
    for (int64_t byte = 0; byte < kBytes; ++byte) {
      const int64_t from = byte / kSize * kInputStep + byte % kSize;
      const int64_t input = (from - kLowest) / kBytes;
      indices[input * kBytes + byte / kSize * kOutputStep + byte % kSize] =
          static_cast<uint8_t>(from - start_of(input));
    }
    return indices;
  }();

  HWY_INLINE explicit Shuffle(const std::byte* /*fill*/) {
    PULLBACK_UNROLL for (int64_t list = 0; list < kInputs * kSpacing; ++list) pickers[list] =
        Picker::of(&kIndices[list * kBytes]);
  }

  HWY_INLINE void move(std::byte* to, const std::byte* from) const {
    typename Picker::Bytes outputs[kSpacing];
    PULLBACK_UNROLL for (int64_t output = 0; output < kSpacing; ++output) {
      outputs[output] = hn::Zero(Picker::d);
      PULLBACK_UNROLL for (int64_t input = 0; input < kInputs; ++input) outputs[output] =
          pickers[input + output].pick(from + start_of(input), outputs[output]);
    }
    PULLBACK_UNROLL for (int64_t output = 0; output < kSpacing; ++output)
        hn::StoreU(outputs[output], Picker::d, reinterpret_cast<uint8_t*>(to + output * kBytes));
  }

  Picker pickers[kInputs * kSpacing];
};

/// Copies one element to a vector's worth of places.
template <int64_t kSize>
struct Repeat {
  using Element = hwy::UnsignedFromSize<kSize>;
  static constexpr int64_t kCount = Window<kSize>::kBytes / kSize;
  static constexpr bool kReads = true;
  static constexpr int64_t kInputStep = 0;
  static constexpr int64_t kOutputStep = kSize;

  HWY_INLINE explicit Repeat(const std::byte* /*fill*/) {}
  HWY_INLINE void move(std::byte* to, const std::byte* from) const {
    const hn::CappedTag<Element, kCount> d;
    Element element;
    std::memcpy(&element, from, kSize);
    store_bytes(hn::BitCast(Window<kSize>::d, hn::Set(d, element)), to);
  }
};

#endif

struct MoveLoops {
  Loop by_element;
  Loop by_block = nullptr;  ///< Null if there is none for this step and spacing.
  int64_t block_count = 0;
};

template <int64_t kSize>
MoveLoops move_loops([[maybe_unused]] int64_t step, [[maybe_unused]] int64_t spacing) {
  MoveLoops loops{&move_elements<kSize>};
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kSize < kBlockBytes) {
    loops.block_count = Window<kSize>::kBytes / kSize;
    if (spacing == 1 && step == 0) loops.by_block = &move_blocks<Repeat<kSize>>;
    if (spacing == 1 && step == -kSize) loops.by_block = &move_blocks<Shuffle<kSize, -1, 1>>;
    if (spacing == 1 && step == 2 * kSize) loops.by_block = &move_blocks<Shuffle<kSize, 2, 1>>;
    if (spacing == 1 && step == 3 * kSize) loops.by_block = &move_blocks<Shuffle<kSize, 3, 1>>;
    if (spacing == 1 && step == 4 * kSize) loops.by_block = &move_blocks<Shuffle<kSize, 4, 1>>;
    if (spacing == 2 && step == kSize) loops.by_block = &move_blocks<Shuffle<kSize, 1, 2>>;
    if (spacing == 3 && step == kSize) loops.by_block = &move_blocks<Shuffle<kSize, 1, 3>>;
    if (spacing == 4 && step == kSize) loops.by_block = &move_blocks<Shuffle<kSize, 1, 4>>;
  }
#endif
  return loops;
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

}  // namespace pullback::HWY_NAMESPACE::remap
HWY_AFTER_NAMESPACE();

#endif
