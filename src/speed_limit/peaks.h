#pragma once

#include <cstdint>
#include <vector>

#include "core/memory.h"
#include "speed_limit/timing.h"

namespace pullback::bench {

/// Copies of one size, in every form that is the fastest somewhere. The limit is set by the best of them: the C
/// library's `memcpy` alone is far from it on large blocks.
class Copies {
 public:
  explicit Copies(int64_t bytes);

  /// They must not outlive this object.
  std::vector<Action> forms() const;

  /// Throws unless `form` copies every byte.
  void check(const Action& form) const;

 private:
  int64_t bytes_;
  Memory from_;
  Memory to_;
};

/// About `count` float32 multiply-adds, on all threads and at the peak rate. Returns how many exactly.
int64_t multiply_adds(int64_t count);

}  // namespace pullback::bench
