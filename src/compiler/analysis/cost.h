#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// A guess at the work of one iteration. It depends on the task alone, so that the way a launch is cut into chunks
/// does too.
struct Cost {
  double operations = 0;  ///< In the units of `OpInfo::cost`.
  double writes = 0;      ///< Counting one trip of a loop that has an unknown length or may end early.
};

Cost estimate_cost(const Task& task);

}  // namespace pullback::compiler
