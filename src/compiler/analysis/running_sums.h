// An `F32` that takes many terms one by one drifts, and in the end stops growing. So every so many trips, a sum that a
// loop carries moves into an `F64`, which is added back after the loop. A short loop gives the bits that it always did.
#pragma once

#include <map>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// By their period in trips, a power of two: the positions among a loop's carried values of the `F32` sums that nothing
/// in it looks at.
using RunningSums = std::map<int, std::vector<size_t>>;
RunningSums find_running_sums(const Instruction& loop, const ValueMap<const Instruction*>& definitions);

/// Marks the additions of the sums that a loop does look at. A replay may not look, but must get the same bits.
void pin_observed_sums(Task& task);

}  // namespace pullback::compiler
