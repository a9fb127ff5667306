#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Whether gradients flow through what this access reads or writes.
bool is_differentiable(const Signature& signature, const Instruction& access);

/// The values that depend, differentiably, on a load from a buffer with a gradient. Only they need adjoints.
ValueMap<bool> find_varied(const Signature& signature, const Task& task);

/// Gives a gradient to each local buffer that receives a varied value.
void find_local_gradients(Kernel& kernel);

}  // namespace pullback::compiler
