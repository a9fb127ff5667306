#pragma once

#include "compiler/autodiff/slice.h"
#include "compiler/library/marks.h"

namespace pullback::compiler {

/// A decomposition as it was found, in `f64`.
struct Found {
  library::Decomposition::Kind kind;
  Type type;  ///< Of its results.
  int32_t position;
  bool values_leave;       ///< Whether some outlet of the task, in any slice, depends on the values and on no vector.
  library::Matrix matrix;  ///< Without derivatives.
  library::Factors factors;
  library::Matrix change;  ///< From `change_in_bases`.
};

/// For each outlet of `slice`, an `f64` number that has its derivatives, also where values are tied or nearly so. If an
/// outlet has none there, asking for them fails the launch. `found` has an entry for each of the slice's marks.
library::Numbers differentiate_across_ties(Emitter& emitter, const Slice& slice, std::span<const Found> found);

}  // namespace pullback::compiler
