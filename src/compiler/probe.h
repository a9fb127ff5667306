// A *probe* tells whether a launch of a task would race, without doing its work. It is the part of the task that
// computes addresses, and it runs in two passes. In the first each write leaves a *mark* for its element, which names
// the iteration and the access. In the second each access looks for the mark of another iteration that it cannot share
// with.
//
// A run's marks are greater than all earlier ones, so they need not be cleared.
#pragma once

#include <span>
#include <vector>

#include "compiler/analysis/conflicts.h"

namespace pullback::compiler {

struct Probe {
  enum class Purpose : uint8_t {
    Decide,  ///< In parallel. It also counts as a race what it cannot follow.
    Name,    ///< In order, noting the first race. It lets iterations store equal values.
  };
  /// The cells that come before the marks.
  enum Header : uint8_t {
    kFound,  ///< Set to 1 for a race.
    // Only to name it: the two marks less the base, and the element.
    kMark,
    kOtherMark,
    kIndices,
    kHeaderCells = kIndices + kMaxAxes,
  };

  /// The kernel's, with more parameters and one more buffer: the marks, which are `I64` along one axis.
  Signature signature;
  /// Where an address depends on what its own iteration wrote, it makes those writes too. They must be undone after
  /// each pass.
  Task task;
  int passes = 1;
  /// The shapes of the arrays that lie one after another among the marks.
  std::vector<std::vector<Length>> areas;

  // Its own parameters.
  int pass;
  int base;                 ///< A mark is this, plus the iteration's number times `stride`, plus the access's.
  int span;                 ///< The iterations times `stride`.
  std::vector<int> begins;  ///< By axis of the task.
  std::vector<int> extents;
  int64_t stride;
};

/// Looks for those `conflicts` of a lowered task. `uses` is as in `Conflicts`.
Probe make_probe(const Signature& signature, const Task& task, const Accesses& accesses, std::span<const Use> uses,
                 std::span<const Conflict> conflicts, Probe::Purpose purpose);

}  // namespace pullback::compiler
