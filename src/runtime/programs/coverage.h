#pragma once

#include <cstdint>

#include "compiler/analysis/accesses.h"
#include "runtime/storage/box.h"

namespace pullback::runtime {

/// Tells whether an access is sure to touch every cell of its box: always, and at an index of its own along each axis.
class Coverage {
 public:
  Coverage(const compiler::Access& access, const compiler::Task& task);

  bool fills(const Box& box) const;

 private:
  bool always_runs_;
  uint32_t stepping_axes_ = 0;
};

}  // namespace pullback::runtime
