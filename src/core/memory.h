#pragma once

#include <cstddef>
#include <memory>

namespace pullback {

constexpr size_t align_up(size_t bytes, size_t alignment) { return (bytes + alignment - 1) / alignment * alignment; }

/// An owned block of zeroed memory, aligned to a cache line. Large blocks come from the system a page at a time, as
/// they are touched.
class Memory {
 public:
  enum class Use {
    Dense,   ///< Most of it will be touched: ask for huge pages.
    Sparse,  ///< Little of it will be touched: reserve addresses only.
  };

  Memory() = default;
  /// Throws `OutOfMemory`.
  explicit Memory(size_t bytes, Use use = Use::Dense);

  std::byte* data() const { return block_.get(); }
  size_t size() const { return block_ ? block_.get_deleter().bytes : 0; }

 private:
  struct Release {
    size_t bytes;
    void operator()(std::byte* block) const;
  };
  std::unique_ptr<std::byte, Release> block_;
};

}  // namespace pullback
