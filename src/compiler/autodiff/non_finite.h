// Checks for a finished reverse task. They change neither its arithmetic nor what it restores.
//
// An infinite partial derivative is harmless while its adjoint is zero, so only what reaches a gradient counts.
#pragma once

#include <span>
#include <string>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Fails an iteration that writes a NaN or an infinity to a gradient, at little cost. It does not tell where.
void detect_non_finite(Signature& signature, Task& task);

/// Fails at the write, with values for `describe_non_finite`. The task becomes several times as large.
void trace_non_finite(Signature& signature, Task& task);

/// Names the element, and the line where the NaN or infinity first arose.
std::string describe_non_finite(const Signature& signature, int message, std::span<const Scalar> values);

}  // namespace pullback::compiler
