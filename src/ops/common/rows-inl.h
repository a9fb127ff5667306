// Dense rows for kernels, whatever the tensors' strides and alignment.
//
// A kernel sees pieces of rows that are dense and at least one pack long, so it needs no code for strides and covers
// a ragged end with one pack that overlaps its neighbour. A piece that is not like that in memory passes through a
// buffer in the first-level cache. So does every streamed output, which lets rows of any length and alignment leave
// as whole cache lines.

#if defined(PULLBACK_OPS_COMMON_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULLBACK_OPS_COMMON_ROWS_INL_H
#undef PULLBACK_OPS_COMMON_ROWS_INL_H
#else
#define PULLBACK_OPS_COMMON_ROWS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "ops/common/lanes-inl.h"
#include "ops/common/matrices.h"
#include "ops/common/schedule.h"

HWY_BEFORE_NAMESPACE();
namespace pullback::HWY_NAMESPACE {

/// An address for prefetching. It may lie outside the tensor, where pointer arithmetic would be undefined.
HWY_INLINE const std::byte* offset_by(const void* address, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const std::byte*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

HWY_INLINE void prefetch(const void* address, int64_t ahead) { __builtin_prefetch(offset_by(address, ahead)); }

/// The length that a kernel sees for a piece of `count` elements.
template <class T>
constexpr int64_t padded_count(int64_t count) {
  return std::max(count, Pack<T>::kSize);
}

/// The first `count` elements of `row`, in place or in `buffer`, and then zeros up to `padded_count`.
template <class T>
HWY_INLINE const T* read_piece(Row row, int64_t count, T* buffer) {
  if (HWY_LIKELY(row.stride == sizeof(T) && count >= Pack<T>::kSize)) return &row.at<T>(0);
  std::memset(static_cast<void*>(buffer), 0, Pack<T>::kSize * sizeof(T));
  copy_elements({reinterpret_cast<std::byte*>(buffer), sizeof(T)}, row, count, sizeof(T));
  return buffer;
}

/// Delivers pieces of an output. Pieces that follow each other in memory should go through the same writer.
class Writer {
 public:
  // Not defaulted, lest the stage be zeroed, which would cost more than a small call does.
  Writer() {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() {
    deliver();
    if (has_streamed_) hwy::FlushStream();
  }

  /// Dense memory for the first `count` elements of `row`, with room for at least `room`. They take `kStageBytes` at
  /// most, and must be written before the next call or the writer's end.
  HWY_INLINE std::byte* open(Row row, int64_t count, int64_t size, bool streams, int64_t room = 0) {
    if (HWY_UNLIKELY(row.stride != size || (!streams && count < room))) return open_scattered(row, count, size);
    if (!streams) return row.data;
    if (row.data != end_) {
      start_run(row.data);
    } else if (filled_ >= kBurstBytes / 2) {
      stream_lines();
    }
    std::byte* piece = stage_ + filled_;
    filled_ += count * size;
    end_ += count * size;
    return piece;
  }

  template <class T>
  HWY_INLINE T* open(Row row, int64_t count, bool streams) {
    return reinterpret_cast<T*>(open(row, count, sizeof(T), streams, Pack<T>::kSize));
  }

  /// Whether a piece is whole lines and packs. The caller may then stream to it without the stage, which spreads the
  /// stores over its arithmetic. Only for one row at a time: alternating between rows can be five times slower.
  template <class T>
  HWY_INLINE bool lets_stream(Row row, int64_t count) {
    constexpr size_t kUnit = std::max<size_t>(kCacheLine, Pack<T>::kSize * sizeof(T));
    if (row.stride != sizeof(T) || reinterpret_cast<uintptr_t>(row.data) % kCacheLine != 0 ||
        count * sizeof(T) % kUnit != 0)
      return false;
    return has_streamed_ = true;
  }

  /// While its next burst leaves, the writer prefetches as many bytes from `address`. Reads then go on during the
  /// writes, which makes up for bursts that are longer than `kBurstBytes`.
  HWY_INLINE void prefetch_during_burst(const void* address, int64_t ahead) { upcoming_ = offset_by(address, ahead); }

 private:
  HWY_NOINLINE std::byte* open_scattered(Row row, int64_t count, int64_t size) {
    deliver();
    scattered_ = {row, count, size};
    return stage_;
  }

  HWY_NOINLINE void start_run(std::byte* to) {
    deliver();
    filled_ = skipped_ = static_cast<int64_t>(reinterpret_cast<uintptr_t>(to) % kCacheLine);
    end_ = to;
  }

  // Sends off the complete lines and moves the incomplete one to the front.
  HWY_INLINE void stream_lines() {
    const hn::ScalableTag<uint32_t> d;
    constexpr int64_t kLineWords = kCacheLine / sizeof(uint32_t);
    const int64_t complete = filled_ & -kCacheLine;
    std::byte* const to = end_ - (filled_ - skipped_);
    const int64_t skipped = skipped_;
    const void* const upcoming = std::exchange(upcoming_, nullptr);
    int64_t done = 0;
    if (HWY_UNLIKELY(skipped != 0)) {
      std::memcpy(to, stage_ + skipped, kCacheLine - skipped);
      done = kCacheLine;
    }
    for (; done < complete; done += kCacheLine) {
      const auto* line = reinterpret_cast<const uint32_t*>(stage_ + done);
      if (upcoming != nullptr) prefetch(upcoming, done);
      auto* target = reinterpret_cast<uint32_t*>(to + (done - skipped));
      for (size_t word = 0; word < kLineWords; word += hn::Lanes(d))
        hn::Stream(hn::Load(d, line + word), d, target + word);
    }
    filled_ -= complete;
    if (filled_ != 0) std::memcpy(stage_, stage_ + complete, kCacheLine);
    skipped_ = 0;
    has_streamed_ = true;
  }

  void deliver() {
    if (scattered_.row) {
      copy_elements(scattered_.row, {stage_, scattered_.size}, scattered_.count, scattered_.size);
      scattered_.row = {};
    }
    if (end_ == nullptr) return;
    if (filled_ >= kCacheLine) stream_lines();
    if (filled_ > skipped_) std::memcpy(end_ - (filled_ - skipped_), stage_ + skipped_, filled_ - skipped_);
    end_ = nullptr;
  }

  // While streaming, bytes [skipped_, filled_) of the stage belong just before `end_`, with the same place in a line.
  std::byte* end_ = nullptr;
  int64_t skipped_ = 0;
  int64_t filled_ = 0;
  bool has_streamed_ = false;
  const void* upcoming_ = nullptr;
  struct {
    Row row;
    int64_t count = 0;
    int64_t size = 0;
  } scattered_;
  alignas(kCacheLine) std::byte stage_[kBurstBytes / 2 + kStageBytes + kCacheLine];
};

}  // namespace pullback::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
