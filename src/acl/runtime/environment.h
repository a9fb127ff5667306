// What the ASCEND_* environment variables ask for.
#pragma once

#include <cstdint>

namespace pullback::acl {

bool launches_block();

/// One, unless ASCEND_RT_VISIBLE_DEVICES lists another number of ids. They all share the host's CPUs and memory.
int32_t device_count();

/// Prints the line or appends it to a log file, if either is asked for.
void log_error(const char* line) noexcept;

}  // namespace pullback::acl
