#pragma once

#include <optional>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// A guess at the work of one iteration. It depends on the task alone, so that the way a launch is cut into chunks
/// does too.
struct Cost {
  double operations = 0;  ///< In the units of `OpInfo::cost`.
  double writes = 0;      ///< Counting one trip of a loop that has an unknown length or may end early.
};

Cost estimate_cost(const Task& task);

/// Of one loop, if its bounds are constants.
std::optional<double> trips_of(const Instruction& loop, const ValueMap<const Instruction*>& definitions);
/// The most trips that the loops of an instruction make together: infinite unless their bounds are constants.
double most_trips(const Instruction& owner, const ValueMap<const Instruction*>& definitions);

}  // namespace pullback::compiler
