#pragma once

#include "compiler/backends/llvm/math_real.h"

namespace pullback::compiler::llvm_backend::math {

/// Python's `a % b` and `a // b`, with the same bits as `evaluate` gives.
Real remainder(Real a, Real b);
Real floor_quotient(Real a, Real b);

}  // namespace pullback::compiler::llvm_backend::math
