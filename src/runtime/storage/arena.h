#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "runtime/storage/host_space.h"

namespace pullback::runtime {

/// Memory that is handed out in order and freed all at once. What it has handed out never moves.
class Arena {
 public:
  explicit Arena(MemorySpace& space = *host_space()) : space_(&space) {}

  /// Makes `room()` at least `bytes`, in a new block if need be.
  void reserve(size_t bytes) {
    if (room().size() >= bytes) return;
    // Blocks grow with the total, so that little is wasted and few are needed.
    const size_t size =
        std::clamp(std::max(total_ / 8, kRequestsPerBlock * bytes), kSmallestBlock, std::max(bytes, kLargestBlock));
    blocks_.push_back(space_->allocate(size, MemorySpace::Contents::Unset));
    total_ += size;
    room_ = {blocks_.back().data(), size};
  }
  std::span<std::byte> room() const { return room_; }
  void take(size_t bytes) {
    room_ = room_.subspan(bytes);
    used_ += bytes;
  }
  /// Takes everything back, and keeps the newest block for reuse.
  void rewind() {
    used_ = 0;
    if (blocks_.empty()) return;
    blocks_.erase(blocks_.begin(), blocks_.end() - 1);
    total_ = blocks_.back().size;
    room_ = {blocks_.back().data(), total_};
  }

  static size_t padded(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  template <class T>
  T* allocate(size_t count) {
    static_assert(alignof(T) <= kAlignment);
    if (count == 0) return nullptr;
    const size_t bytes = padded(count * sizeof(T));
    reserve(bytes);
    std::byte* start = room_.data();
    take(bytes);
    return reinterpret_cast<T*>(start);
  }

  /// Only on the host.
  template <class T>
  T* copy(std::span<const T> values) {
    T* start = allocate<T>(values.size());
    std::uninitialized_copy(values.begin(), values.end(), start);
    return start;
  }

  size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 8;
  static constexpr size_t kRequestsPerBlock = 8;
  static constexpr size_t kSmallestBlock = size_t{4} << 10;
  static constexpr size_t kLargestBlock = size_t{32} << 20;

  MemorySpace* space_;
  std::vector<Block> blocks_;
  std::span<std::byte> room_;
  size_t total_ = 0;
  size_t used_ = 0;
};

}  // namespace pullback::runtime
