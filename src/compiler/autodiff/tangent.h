#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Forward mode: a task that does what the lowered `task` does, and to the dual planes what its derivative does.
Task with_tangents(const Signature& signature, Task task);

}  // namespace pullback::compiler
