// A loop over the rows and columns of a whole field visits its cells in memory order. Such a loop can be run as one
// long row, so that no lanes idle at the end of each short one.
#pragma once

#include <optional>

#include "compiler/analysis/accesses.h"

namespace pullback::compiler {

/// An access's cell as `step` times the iteration's position in the whole loop, plus `rest`.
struct FlatCell {
  uint32_t step = 0;
  Affine rest;  ///< Without the loop's indices.
};

/// Nothing if the cell has no such form, or if the length of a row or a stride is not known.
std::optional<FlatCell> find_flat_cell(const Task& task, const Buffer& buffer, const Access& access);

/// Whether each access that is regular along a row stays so from one row into the next.
bool keeps_regular_across_rows(const Signature& signature, const Task& task);

}  // namespace pullback::compiler
