#pragma once

#include "compiler/backends/llvm/math_real.h"

namespace pullback::compiler::llvm_backend::math {

/// `Sin`, `Cos` or `Tan`.
Real trigonometric(Op op, Real x);

}  // namespace pullback::compiler::llvm_backend::math
