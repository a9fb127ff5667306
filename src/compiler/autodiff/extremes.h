// Without a tape, an atomic minimum or maximum is reversed from the value that it left. Each contributor that equals
// that value makes a claim, and the earliest claim gets the gradient.
#pragma once

#include "compiler/autodiff/work_buffers.h"

namespace pullback::compiler {

/// The `immediate` of the store that stands for the winning claim. It is only there to be reversed.
constexpr uint64_t kCredit = 0x200;

/// Whether this is such an atomic, as `set_extremes_aside` has left it.
bool is_extreme(const Instruction& access);

/// Makes differentiation ignore the minima and maxima of fields with gradients, unless their results are used.
void set_extremes_aside(const Signature& signature, Task& task);
/// Undoes that for one buffer.
void take_extremes_back(Task& task, int buffer);

/// Follows each of those with its claim, and with the store of its value if the claim has won. The claims of all the
/// tasks must be made before any is reversed.
void add_claims(Kernel& kernel, WorkBuffers& work);

}  // namespace pullback::compiler
