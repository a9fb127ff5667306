#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "device/context.h"

namespace pullback::device {

/// Device memory for one stream. A block that is let go of can be taken again at once, since whatever uses it next
/// comes later in that stream. Giving it back to the driver would wait, so only `trim` does that.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  explicit MemoryPool(const Context& context) : context_(context) {}
  ~MemoryPool() { trim(0); }

  /// These give null if they cannot. A block may be let go of on any thread.
  std::shared_ptr<std::byte> reuse(size_t bytes, bool only_if_settled);
  std::shared_ptr<std::byte> allocate(size_t bytes);
  /// No work is under way or still to be sent, so the blocks that are idle now are *settled*.
  void note_settled() noexcept;

  /// Frees idle blocks, the largest first, until they have at most `bytes`. No work that is still to be sent may use
  /// them.
  void trim(size_t bytes) noexcept;
  /// From now on a block is freed as soon as it is let go of.
  void close() noexcept;
  size_t idle_bytes() const;
  /// What the driver says is left on the device.
  size_t free_bytes() const;

 private:
  std::shared_ptr<std::byte> lend(size_t size, Address address);

  const Context& context_;
  mutable std::mutex mutex_;
  /// By size, and then by address, so that a loop gets the same blocks in each round and its graphs need no patches.
  /// Each has the value of `waits_` when it came back.
  std::map<std::pair<size_t, Address>, uint64_t> idle_;
  uint64_t waits_ = 0;
  size_t idle_bytes_ = 0;
  bool is_closed_ = false;
};

}  // namespace pullback::device
