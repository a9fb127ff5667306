#pragma once

#include <optional>

#include "program.h"

namespace pullback::random_programs {

/// What a program must give, from plain loops in double that note each operation in a list.
struct Expectation {
  Arrays values;
  Arrays entry_gradients;
  /// For each element, its gradient by the first value read. A load whose value came to nothing may or may not have
  /// been compiled away, and then there are several right answers.
  std::vector<std::vector<std::vector<double>>> retained_gradients;
  double value_scale = 1;
  double gradient_scale = 1;
  /// A digest of the way that every branch, rounding and tie went.
  uint64_t path = 0;
};

/// Nothing if rounding could change the program's path, or its numbers grow too large to compare.
/// Unless `noise` is zero, it seeds extra rounding errors, which show how far a right implementation may stray.
std::optional<Expectation> expect(const Program& program, uint32_t noise = 0);

}  // namespace pullback::random_programs
