// The blocks that aclrtMalloc and aclrtMallocHost have handed out, found by any address inside them.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "acl/check/report.h"
#include "acl/runtime/region.h"

namespace pullback::acl {

struct History;

/// Queued work shares ownership of the blocks that it uses, so freeing one too early cannot crash a stream.
struct Allocation {
  Place place;
  size_t requested;
  size_t size;         ///< Larger than requested, by the slack that programs can count on with an NPU.
  std::byte* address;  ///< What the program has. Only `translate` gives an address that is safe to use.
  std::byte* storage;
  CallSite allocated_at;
  std::shared_ptr<History> history;

  size_t offset_of(const void* inside) const { return static_cast<const std::byte*>(inside) - address; }
  size_t bytes_from(const void* inside) const { return size - offset_of(inside); }
  std::byte* translate(const void* inside) const { return storage + offset_of(inside); }
};

using AllocationPointer = std::shared_ptr<const Allocation>;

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

const char* allocator_of(Place place);
Mention mention_of(const Allocation& block);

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
