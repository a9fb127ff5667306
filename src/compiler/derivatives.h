// Derivatives of a function inside a kernel. A front end calls `Builder::begin_subroutine` with the numbers to
// differentiate by, builds the function from what that gives, and ends with one of these. They leave ordinary code,
// which has the function's effects once and can be differentiated again. A derivative has the type of its column's
// input.
#pragma once

#include <span>
#include <vector>

#include "compiler/ir/builder.h"

namespace pullback::compiler {

/// The derivative of each of `results` by each input, by rows.
std::vector<Value> end_with_jacobian(Builder& builder, std::span<const Value> results);

/// The second derivatives of `result`, by rows. They are exactly symmetric.
std::vector<Value> end_with_hessian(Builder& builder, Value result);

}  // namespace pullback::compiler
