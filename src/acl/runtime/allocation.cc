#include "acl/runtime/allocation.h"

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "acl/runtime/handles.h"
#include "acl/runtime/status.h"

namespace pullback::acl {
namespace {

// An NPU rounds a size up to this unit and adds one more.
constexpr size_t kSlackUnit = 32;

struct Heap {
  std::mutex mutex;
  // Descending, so that lower_bound finds the block that starts at or before an address.
  std::map<const void*, AllocationPointer, std::greater<>> blocks;
  size_t bytes = 0;

  AllocationPointer containing(const void* address) const {
    const auto entry = blocks.lower_bound(address);
    const bool inside = entry != blocks.end() && entry->second->offset_of(address) < entry->second->memory.size();
    return inside ? entry->second : nullptr;
  }
};

const char* allocator_of(Place place) { return place == Place::Device ? "aclrtMalloc" : "aclrtMallocHost"; }

}  // namespace

void* allocate(Place place, size_t size) {
  if (const size_t available = free_bytes(); size > available) {
    fail<OutOfMemory>("size is {} but only {} bytes are free", size, available);
  }
  const size_t padded = (size + kSlackUnit - 1) / kSlackUnit * kSlackUnit + kSlackUnit;
  const auto block = std::make_shared<Allocation>(Allocation{place, size, Memory(padded)});
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  heap.blocks.emplace(block->memory.data(), block);
  heap.bytes += padded;
  return block->memory.data();
}

void release(Place place, const void* address, std::string_view name) {
  AllocationPointer block;  // Outlives the lock, so that other threads do not wait for the unmapping.
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  block = heap.containing(address);
  if (!block) {
    refuse(ACL_ERROR_RT_PARAM_INVALID, "{} is {}, which was already freed or did not come from {}", name, address,
           allocator_of(place));
  }
  if (block->place != place) {
    refuse(ACL_ERROR_RT_PARAM_INVALID, "{} came from {} but must come from {}", name, allocator_of(block->place),
           allocator_of(place));
  }
  if (const size_t offset = block->offset_of(address); offset != 0) {
    refuse(ACL_ERROR_RT_PARAM_INVALID, "{} is {} bytes into a block but must be its start", name, offset);
  }
  heap.blocks.erase(address);
  heap.bytes -= block->memory.size();
}

AllocationPointer find_allocation(const void* address) {
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  return heap.containing(address);
}

size_t total_bytes() {
  static const size_t total = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return total;
}

size_t free_bytes() {
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  return total_bytes() - std::min(heap.bytes, total_bytes());
}

}  // namespace pullback::acl
