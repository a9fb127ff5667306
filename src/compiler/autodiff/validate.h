#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Makes a lowered kernel enforce Taichi's rule that an element with a gradient is not written once it has been read.
/// Reads leave a mark in the shadow plane, and a write that finds one fails the launch.
void add_access_checks(Kernel& kernel);

}  // namespace pullback::compiler
