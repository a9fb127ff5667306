// What the environment variables ask for.
#pragma once

#include <cstdint>
#include <string_view>

namespace pullback::acl {

/// Empty if it is not set.
std::string_view variable(const char* name);

/// Whether it is set to anything but nothing or 0.
bool is_switched_on(const char* name);

bool launches_block();

/// One, unless ASCEND_RT_VISIBLE_DEVICES lists another number of ids. They all share the host's CPUs and memory.
int32_t device_count();

/// Prints the line or appends it to a log file, if either is asked for.
void log_error(const char* line) noexcept;

}  // namespace pullback::acl
