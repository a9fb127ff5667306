#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Replaces `Spread` and `Turn` with the finite derivatives that they stand for, and says whether there were any.
///
/// Where two singular values are tied, the singular vectors have no derivative, yet `U f(S) V'` has one. A front end
/// describes the tie as a limit: `Spread(x, d)` is `x + h d`, and `Turn(x, t)` is `x` with the derivative of
/// `x + t / h`, as the gap `h` closes.
bool resolve_ties(Task& task);

}  // namespace pullback::compiler
