#pragma once

#include "compiler/library/marks.h"

namespace pullback::compiler {

/// `u' dA v`: zeros, with the derivatives of `matrix` in the bases of its `factors`.
library::Matrix change_in_bases(const library::Factors& factors, const library::Matrix& matrix);

/// What the derivatives of a decomposition divide by, for the values numbered `i` and `j`.
library::Number gap_between(library::Decomposition::Kind kind, const library::Numbers& values, int i, int j);

/// The results of decomposing `u (diag(values) + change) v'`, as series in `change` that are right up to
/// `kHighestOrder`. Terms that would divide by a gap of zero are left out.
///
/// Every product is a `Scale`. So once the grafts are dropped, all terms above the order that was asked for fold away.
library::Numbers perturbed_results(library::Decomposition::Kind kind, const library::Factors& factors,
                                   const library::Matrix& change);

}  // namespace pullback::compiler
