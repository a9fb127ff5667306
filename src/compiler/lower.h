#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Branches that nest deeper are flattened. That tests each one's flag even after an early exit, so it is kept for
/// depths at which compile time would show.
constexpr int kMaxBranchDepth = 12;

/// Takes a kernel from the builder to tasks that can be differentiated or optimised. For a device that
/// `has_native_blocks`, it also makes `Kernel::native_tasks`.
void lower(Kernel& kernel, int max_branch_depth = kMaxBranchDepth, bool has_native_blocks = false);

}  // namespace pullback::compiler
