// The blocks that aclrtMalloc and aclrtMallocHost have handed out, found by any address inside them.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "core/memory.h"
#include "pullback/export.h"

namespace pullback::acl {

enum class Place { Device, PinnedHost };

/// Queued work shares ownership of the blocks that it uses, so freeing one too early cannot crash a stream.
struct Allocation {
  Place place;
  size_t requested;
  Memory memory;  ///< Larger than requested, by the slack that programs can count on with an NPU.

  size_t offset_of(const void* address) const { return static_cast<const std::byte*>(address) - memory.data(); }
  size_t bytes_from(const void* address) const { return memory.size() - offset_of(address); }
};

using AllocationPointer = std::shared_ptr<const Allocation>;

void* allocate(Place place, size_t size);

/// Refuses, calling it `name`, an address that is not the start of a live block in that place.
void release(Place place, const void* address, std::string_view name);

/// Null for ordinary host memory.
PULLBACK_API AllocationPointer find_allocation(const void* address);

size_t total_bytes();
size_t free_bytes();

}  // namespace pullback::acl
