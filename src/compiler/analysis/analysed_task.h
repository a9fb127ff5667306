#pragma once

#include <utility>
#include <vector>

#include "compiler/analysis/accesses.h"
#include "compiler/analysis/cost.h"
#include "compiler/analysis/ranges.h"
#include "compiler/analysis/sharing.h"

namespace pullback::compiler {

/// A finished task with what back ends and launches need to know about it. The analyses point into the task, so it
/// stays where it is made.
struct AnalysedTask {
  AnalysedTask(const Signature& kernel, Task finished) : signature(kernel), task(std::move(finished)) {
    for (const Access& access : accesses.all()) {
      if (sharing[access.number] == Sharing::Reduction) reductions.push_back(access.number);
    }
  }
  AnalysedTask(const AnalysedTask&) = delete;
  AnalysedTask& operator=(const AnalysedTask&) = delete;

  const Buffer& buffer_of(const Access& access) const { return signature.buffers[access.place().buffer]; }
  /// In memory.
  Type type_of(const Access& access) const { return buffer_of(access).type_on(access.place().plane); }

  const Signature& signature;
  const Task task;
  const Accesses accesses{task};
  const std::vector<Sharing> sharing = find_sharing(task, accesses);
  const IndexRanges& ranges = accesses.ranges();
  const Cost cost = estimate_cost(task);
  std::vector<int> reductions;  ///< Access numbers, in the order of `Context::sums`.
};

}  // namespace pullback::compiler
