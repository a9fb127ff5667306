// A block from aclrtMalloc or aclrtMallocHost.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <memory>

#include "acl/base/report.h"

namespace pullback::acl {

enum class Place { Device, PinnedHost };

constexpr const char* allocator_of(Place place) { return place == Place::Device ? "aclrtMalloc" : "aclrtMallocHost"; }

struct History;  // The checker's record of a block.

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

inline Mention allocation_mention(size_t requested, const CallSite& site) {
  return {site ? fmt::format("the block of {} bytes was allocated at", requested) : "", site};
}

inline Mention mention_of(const Allocation& block) { return allocation_mention(block.requested, block.allocated_at); }

}  // namespace pullback::acl
