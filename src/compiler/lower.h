#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Takes a kernel from the builder to tasks that can be differentiated or optimised.
void lower(Kernel& kernel);

}  // namespace pullback::compiler
