#pragma once

#include "runtime/storage/memory_space.h"

namespace pullback::runtime {

const std::shared_ptr<MemorySpace>& host_space();

/// Adds `count` elements of `source` to `target`, and zeroes them.
void drain_into(Type type, std::byte* source, std::byte* target, int64_t count);

}  // namespace pullback::runtime
