#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// The `immediate` of an access that differentiation ignores, so that its element's gradient passes it by.
constexpr uint64_t kPassesGradient = 0x100;

/// Whether gradients flow through what this access reads or writes.
bool is_differentiable(const Signature& signature, const Instruction& access);

/// For each value, those that are computed from it directly and have a derivative by it, if they are floats.
ValueMap<std::vector<Value>> find_dependents(const Task& task);

/// The floats among `pending` and all that depend on them.
ValueMap<bool> follow(const ValueMap<std::vector<Value>>& dependents, std::vector<Value> pending);

/// The values that depend, differentiably, on a load from a buffer with a gradient. Only they need adjoints.
ValueMap<bool> find_varied(const Signature& signature, const Task& task);

/// Gives a gradient to each local buffer that receives a varied value.
void find_local_gradients(Kernel& kernel);

}  // namespace pullback::compiler
