// The blocks that aclrtMalloc and aclrtMallocHost have handed out, found by any address inside them.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "acl/base/allocation.h"
#include "acl/base/report.h"

namespace pullback::acl {

/// An address of the runtime's, and the block that is there or was there last.
struct Whereabouts {
  Place place;
  size_t offset;
  size_t requested;
  size_t capacity;
  AllocationPointer block;  ///< Null once it is freed.
  CallSite allocated_at;
  CallSite freed_at;

  std::vector<Mention> mentions() const;
};

void* allocate(Place place, size_t size);

/// Refuses, calling it `name`, an address that is not the start of a live block in that place.
void release(Place place, const void* address, std::string_view name);

/// Nothing for ordinary host memory.
std::optional<Whereabouts> locate(const void* address);

/// Null unless the address is in a live block.
AllocationPointer find_allocation(const void* address);

/// Null for ordinary host memory. Refuses with `code`, calling it `name`, an address that is freed or past its block.
AllocationPointer live_allocation(const void* address, std::string_view name, int code);

/// The oldest first.
std::vector<AllocationPointer> live_allocations();

size_t free_bytes();

}  // namespace pullback::acl
