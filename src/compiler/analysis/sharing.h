#pragma once

#include <vector>

#include "compiler/analysis/accesses.h"

namespace pullback::compiler {

/// How the iterations of a task share the target of an atomic, which decides how cheaply it can be done.
enum class Sharing : uint8_t {
  Owned,      ///< No two iterations meet: a plain read and write. Also stands for loads and stores.
  Reduction,  ///< All add to one element that nothing else touches: sum in registers, and add after the task.
  Scatter,    ///< Additions that nothing else in the task looks at: each thread may add into a copy of its own.
  Contended,  ///< Anything else: needs real atomics on more than one thread.
};

/// One entry for each access.
std::vector<Sharing> find_sharing(const Task& task, const Accesses& accesses);

}  // namespace pullback::compiler
