#pragma once

#include <cstdint>
#include <string>

namespace pullback::compiler {

/// Where machine code is kept between processes.
struct CacheOptions {
  /// Empty for `PULLBACK_CACHE_DIR`, or else for pullback/kernels in the user's cache folder.
  std::string folder;
  uint64_t max_bytes = uint64_t{256} << 20;
};

}  // namespace pullback::compiler
