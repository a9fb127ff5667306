#pragma once

#include "compiler/sparse/demands.h"
#include "compiler/sparse/tree.h"

namespace pullback::compiler {

/// Turns the sparse fields of a kernel that is fresh from the builder into dense ones. An access looks its page up, and
/// a write also sets the flags above its cell. Where a page must have a slot, it leaves a mark for `Demands`.
DemandMarks page(Kernel& kernel, const SparseUses& uses, Directory& directory);

/// Has the stores of a lowered kernel that deactivate a cell zero its gradient too.
void clear_gradients_on_deactivation(Kernel& kernel);

}  // namespace pullback::compiler
