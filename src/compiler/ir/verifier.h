#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Checks visibility, types and the form of each instruction. A failure is our bug, so it throws `InternalError`.
void verify(const Signature& signature, const Task& task);

}  // namespace pullback::compiler
