#pragma once

#include <cstddef>

#include "acl/base/allocation.h"
#include "core/memory.h"

namespace pullback::acl {

/// Addresses that belong to the runtime for good and hold one block after another, so that a stale pointer is never
/// taken for ordinary host memory.
///
/// With PULLBACK_CHECK the program's addresses are not those of the bytes. For device memory they are pages that nobody
/// may touch, and for pinned memory a second mapping, which can be protected while a stream uses the first.
class Region {
 public:
  /// Throws `OutOfMemory`.
  Region(Place place, size_t capacity);
  Region(const Region&) = delete;

  /// The capacity of the regions that serve blocks of this size.
  static size_t capacity_for(size_t size);

  std::byte* address() const { return address_; }
  std::byte* storage() const { return storage_; }
  size_t capacity() const { return capacity_; }

  /// Zeroes the first `size` bytes, and gives a large region's pages back to the system.
  void clear(size_t size);

 private:
  size_t capacity_;
  Memory memory_;  ///< Empty if the region is mapped twice.
  std::byte* address_;
  std::byte* storage_;
};

}  // namespace pullback::acl
