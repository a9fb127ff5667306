#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "acl/check/footprint.h"

namespace pullback::acl {

/// Which bytes of a block hold a value. It keeps a bit for each byte, but only while some do and some do not.
class WrittenBytes {
 public:
  explicit WrittenBytes(size_t size) : size_(size) {}

  /// Bytes beyond the size are passed over, here and below: the slack has a report of its own.
  void set(const Footprint& footprint, bool is_written);
  /// Follows a copy of `count` bytes. `source` may be this.
  void copy(size_t to, const WrittenBytes& source, size_t from, size_t count);
  std::optional<size_t> find_unwritten(const Footprint& footprint) const;

 private:
  void set(size_t begin, size_t end, bool is_written);
  /// The first byte in that state, or `end`.
  size_t find(size_t begin, size_t end, bool is_written) const;

  size_t size_;
  size_t count_ = 0;
  std::vector<uint64_t> words_;
};

}  // namespace pullback::acl
