#include "device/memory_pool.h"

#include <algorithm>
#include <bit>

#include "core/memory.h"

namespace pullback::device {
namespace {

// A longer search for a settled block would cost more than a new one.
constexpr int kMaxTries = 256;

// Eight sizes for each power of two, in steps no larger than the driver's pages. The smallest step also leaves room for
// an atomic on a byte, which touches its whole word.
size_t size_class(size_t bytes) {
  return align_up(bytes, std::clamp<size_t>(std::bit_floor(bytes) / 8, 256, size_t{2} << 20));
}

}  // namespace

std::shared_ptr<std::byte> MemoryPool::lend(size_t size, Address address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<std::byte*>(address), [pool = shared_from_this(), size, address](std::byte*) {
            if (Context::is_forked()) return;
            std::unique_lock lock(pool->mutex_);
            pool->idle_.emplace(std::pair(size, address), pool->waits_);
            pool->idle_bytes_ += size;
            if (!pool->is_closed_) return;
            lock.unlock();
            pool->trim(0);
          }};
}

std::shared_ptr<std::byte> MemoryPool::reuse(size_t bytes, bool only_if_settled) {
  const size_t wanted = size_class(bytes);
  std::unique_lock lock(mutex_);
  auto found = idle_.lower_bound({wanted, 0});
  const auto is_barred = [&] { return only_if_settled && found != idle_.end() && found->second == waits_; };
  for (int tries = 0; tries < kMaxTries && is_barred(); ++tries) ++found;
  if (found == idle_.end() || is_barred() || found->first.first > wanted + wanted / 4) return nullptr;
  const auto [size, address] = idle_.extract(found).key();
  idle_bytes_ -= size;
  lock.unlock();
  return lend(size, address);
}

std::shared_ptr<std::byte> MemoryPool::allocate(size_t bytes) {
  if (bytes > context_.memory_bytes) return nullptr;
  const Context::Scope cuda(context_);
  Address address = 0;
  const Result result = cuda->cuMemAlloc_v2(&address, size_class(bytes));
  if (result == kOutOfMemory) return nullptr;
  cuda.check(result, "allocate memory");
  return lend(size_class(bytes), address);
}

void MemoryPool::note_settled() noexcept {
  const std::scoped_lock lock(mutex_);
  ++waits_;
}

void MemoryPool::trim(size_t bytes) noexcept {
  if (Context::is_forked()) return;
  const std::scoped_lock lock(mutex_);
  if (idle_bytes_ <= bytes) return;
  context_.clean_up([&](const Driver& cuda) {
    while (idle_bytes_ > bytes) {
      const auto [size, address] = idle_.extract(std::prev(idle_.end())).key();
      cuda.cuMemFree_v2(address);
      idle_bytes_ -= size;
    }
  });
}

void MemoryPool::close() noexcept {
  if (Context::is_forked()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
  }
  trim(0);
}

size_t MemoryPool::idle_bytes() const {
  const std::scoped_lock lock(mutex_);
  return idle_bytes_;
}

size_t MemoryPool::free_bytes() const {
  size_t available = 0;
  size_t total = 0;
  context_.clean_up([&](const Driver& cuda) { cuda.cuMemGetInfo_v2(&available, &total); });
  return available;
}

}  // namespace pullback::device
