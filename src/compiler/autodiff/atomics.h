#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Leaves addition as the only atomic on buffers with gradients, and gives whether that changed anything.
///
/// A minimum or maximum becomes a comparison and a store, so that the one contributor that stays gets the gradient.
/// A product becomes a load and a store. Where iterations compete, the task becomes ordered: a tie then stays with the
/// earliest. So does a task that uses the old value of an element that other iterations update too.
bool normalise_atomics(const Signature& signature, Task& task);

}  // namespace pullback::compiler
