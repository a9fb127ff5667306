#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Whether each of the `varied` values that `loop` carries is a sum, and nothing with a derivative looks at its
/// progress. Its adjoint is then the same in all trips, so their reverses can run in any order.
bool only_sums(const Instruction& loop, const ValueMap<bool>& varied);

}  // namespace pullback::compiler
