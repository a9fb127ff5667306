#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Replaces the marks of each decomposition that is `varied` with ordinary code that has its derivatives. It comes
/// before any differentiation, and gives whether it changed anything. Accesses keep their order, but additions to one
/// element may merge.
bool expand_decompositions(const Signature& signature, Task& task, const ValueMap<bool>& varied);

/// The same for those of a lowered task that depend on a buffer with a gradient.
void expand_decompositions(const Signature& signature, Task& task);

/// Gives each line with a decomposition the message that refuses a derivative there.
void add_refusal_messages(Kernel& kernel);

}  // namespace pullback::compiler
