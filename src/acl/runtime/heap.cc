#include "acl/runtime/heap.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <mutex>

#include "acl/base/immortal.h"
#include "acl/check/checker.h"
#include "acl/runtime/handles.h"
#include "acl/runtime/region.h"
#include "acl/runtime/status.h"
#include "core/machine.h"
#include "core/memory.h"

namespace pullback::acl {
namespace {

// An NPU rounds a size up to this unit and adds one more.
constexpr size_t kSlackUnit = 32;

// A freed region rests behind this many others of its size, so that a stale pointer does not soon mean a new block.
size_t resting_regions(size_t capacity) { return std::clamp<size_t>((size_t{1} << 20) / capacity, 4, 64); }

struct Entry {
  std::unique_ptr<Region> region;
  Whereabouts tenant;
  uint64_t serial = 0;
};

struct Heap {
  std::mutex mutex;
  // Descending, so that lower_bound finds the region that starts at or before an address. None is ever removed.
  std::map<const void*, Entry, std::greater<>> entries;
  std::map<std::pair<Place, size_t>, std::deque<Entry*>> vacant;
  size_t bytes = 0;
  uint64_t allocations = 0;

  Entry* containing(const void* address) {
    const auto found = entries.lower_bound(address);
    if (found == entries.end()) return nullptr;
    const Region& region = *found->second.region;
    return std::less<const void*>()(address, region.address() + region.capacity()) ? &found->second : nullptr;
  }

  Entry& take_vacant(Place place, size_t capacity) {
    std::unique_lock lock(mutex);
    if (auto& queue = vacant[{place, capacity}]; queue.size() > resting_regions(capacity)) {
      Entry& entry = *queue.front();
      queue.pop_front();
      return entry;
    }
    lock.unlock();
    auto region = std::make_unique<Region>(place, capacity);
    const void* address = region->address();
    lock.lock();
    return entries.emplace(address, Entry{std::move(region), {.place = place, .capacity = capacity}}).first->second;
  }

  // Runs when the block's last owner lets go, which must not happen under the lock.
  void vacate(Entry& entry, const Allocation& block) {
    entry.region->clear(block.size);
    const std::scoped_lock lock(mutex);
    vacant[{block.place, entry.region->capacity()}].push_back(&entry);
  }
};

Whereabouts whereabouts_of(const Entry& entry, const void* address) {
  Whereabouts found = entry.tenant;
  found.offset = static_cast<const std::byte*>(address) - entry.region->address();
  return found;
}

void require_releasable(Place place, const Whereabouts& found, std::string_view name) {
  constexpr int kCode = ACL_ERROR_RT_PARAM_INVALID;
  if (!found.block)
    misuse(kCode, found.mentions(), "{} is a block of {} bytes that was already freed", name, found.requested);
  if (found.place != place) {
    misuse(kCode, found.mentions(), "{} came from {} but must come from {}", name, allocator_of(found.place),
           allocator_of(place));
  }
  if (found.offset != 0) {
    misuse(kCode, found.mentions(), "{} is {} bytes into a block but must be its start", name, found.offset);
  }
}

}  // namespace

std::vector<Mention> Whereabouts::mentions() const {
  return {allocation_mention(requested, allocated_at), {"and freed at", freed_at}};
}

void* allocate(Place place, size_t size) {
  if (const size_t available = free_bytes(); size > available) {
    fail<OutOfMemory>("size is {} but only {} bytes are free", size, available);
  }
  const size_t padded = align_up(size, kSlackUnit) + kSlackUnit;
  Heap& heap = immortal<Heap>();
  Entry& entry = heap.take_vacant(place, Region::capacity_for(padded));
  const Region& region = *entry.region;
  const AllocationPointer block(
      new Allocation{place, size, padded, region.address(), region.storage(), call_site(), new_history(size)},
      [&heap, &entry](const Allocation* ended) {
        heap.vacate(entry, *ended);
        delete ended;
      });
  const std::scoped_lock lock(heap.mutex);
  entry.tenant = {place, 0, size, region.capacity(), block, block->allocated_at};
  entry.serial = ++heap.allocations;
  heap.bytes += padded;
  return block->address;
}

void release(Place place, const void* address, std::string_view name) {
  const CallSite site = call_site();
  AllocationPointer block;
  {
    Heap& heap = immortal<Heap>();
    const std::scoped_lock lock(heap.mutex);
    Entry* entry = heap.containing(address);
    if (entry == nullptr) {
      misuse(ACL_ERROR_RT_PARAM_INVALID, {}, "{} is {}, which did not come from {}", name, address,
             allocator_of(place));
    }
    require_releasable(place, whereabouts_of(*entry, address), name);
    block = std::move(entry->tenant.block);
    entry->tenant.freed_at = site;
    heap.bytes -= block->size;
  }
  check_release(*block, site);
}

std::optional<Whereabouts> locate(const void* address) {
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  const Entry* entry = heap.containing(address);
  return entry == nullptr ? std::nullopt : std::optional(whereabouts_of(*entry, address));
}

AllocationPointer find_allocation(const void* address) {
  const auto found = locate(address);
  return found && found->block && found->offset < found->block->size ? found->block : nullptr;
}

AllocationPointer live_allocation(const void* address, std::string_view name, int code) {
  const auto found = locate(address);
  if (!found) return nullptr;
  if (!found->block) {
    misuse(code, found->mentions(), "{} is in a block of {} bytes that was already freed", name, found->requested);
  }
  if (found->offset >= found->block->size) {
    misuse(code, found->mentions(), "{} is at byte {} of a block of {} bytes", name, found->offset, found->requested);
  }
  return found->block;
}

std::vector<AllocationPointer> live_allocations() {
  std::map<uint64_t, AllocationPointer> by_age;
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  for (const auto& [address, entry] : heap.entries) {
    if (entry.tenant.block) by_age.emplace(entry.serial, entry.tenant.block);
  }
  std::vector<AllocationPointer> blocks;
  blocks.reserve(by_age.size());
  for (const auto& [serial, block] : by_age) blocks.push_back(block);
  return blocks;
}

size_t free_bytes() {
  Heap& heap = immortal<Heap>();
  const std::scoped_lock lock(heap.mutex);
  return physical_memory() - std::min(heap.bytes, physical_memory());
}

}  // namespace pullback::acl
