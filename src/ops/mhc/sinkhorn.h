#pragma once

#include "ops/mhc/layout.h"
#include "ops/mhc/sinkhorn_kernel.h"

namespace pullback::mhc {

/// The layout of a batch of square matrices.
Layout square_layout(Planner& planner, const Operand& matrices);

/// Finishes a plan from `logits` to `result`, or with `grad_y` from those two to the gradient.
Plan finish_sinkhorn(const Layout& layout, Sinkhorn sinkhorn, Matrices logits, Matrices grad_y, Matrices result);

}  // namespace pullback::mhc
