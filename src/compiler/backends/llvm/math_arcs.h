#pragma once

#include "compiler/backends/llvm/math_real.h"

namespace pullback::compiler::llvm_backend::math {

Real asin(Real x);
Real acos(Real x);
Real atan2(Real y, Real x);

}  // namespace pullback::compiler::llvm_backend::math
