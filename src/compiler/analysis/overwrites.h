#pragma once

#include <utility>
#include <vector>

#include "compiler/analysis/accesses.h"

namespace pullback::compiler {

/// Pairs of access numbers: an access, and a store that may follow it on the same element. A store with too many to
/// list is paired with itself, which says that all it writes may have been touched before.
std::vector<std::pair<int, int>> find_overwrites(const Task& task, const Accesses& accesses);

}  // namespace pullback::compiler
