// Forms of a lowered kernel for where derivatives meet the host, or a call that the user has taken out of them.
#pragma once

#include <span>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Gives each of these float parameters a new local, in order, whose gradient or dual stands for the parameter's.
void track_parameters(Kernel& kernel, std::span<const int> parameters);

/// Leaves no derivative in the kernel, but for the stores that are `cutting`: those now store constants, so they end
/// the chain of their elements. Every other write lets it through. There is a flag for each access of each task.
void keep_only_cuts(Kernel& kernel, const std::vector<bool>& cutting);

}  // namespace pullback::compiler
