#pragma once

#include "compiler/backends/llvm/math_real.h"

namespace pullback::compiler::llvm_backend::math {

Real exp(Real x);
Real log(Real x);
Real tanh(Real x);
Real pow(Real x, Real y);

}  // namespace pullback::compiler::llvm_backend::math
