#pragma once

#include <span>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Extends `task`, which has no variables, with the derivative of each of `outputs` by each of `inputs`, and gives
/// those by rows. The inputs are arguments of its body, and whatever it loads is a constant. A derivative has its
/// input's type. The task's own instructions still run once, and what is added is plain arithmetic on variables.
std::vector<Value> add_jacobian(Task& task, std::span<const Value> inputs, std::span<const Value> outputs);

}  // namespace pullback::compiler
