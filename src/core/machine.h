// The sizes of this machine's memory, in bytes.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace pullback {

inline constexpr int64_t kCacheLine = 64;

/// 4 KiB on x86, and up to 64 KiB on Arm.
inline size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

inline size_t physical_memory() {
  static const size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size();
  return bytes;
}

}  // namespace pullback
