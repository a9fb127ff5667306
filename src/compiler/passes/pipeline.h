#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Takes a kernel from the builder to clean tasks. It is the first step of `lower`.
void cut_into_tasks(Kernel& kernel, int max_branch_depth, bool has_native_blocks = false);

/// The passes that keep a task's reads and writes as they are, so that its gradient stays the same.
void clean_up(const Signature& signature, Task& task);

/// The passes that come after differentiation, just before a back end.
void optimise(const Signature& signature, Task& task);

}  // namespace pullback::compiler
