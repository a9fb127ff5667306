// Iterations *race* if they share an element, unless they all read it, all apply one kind of atomic to it, or all store
// one value that can have no derivative. A *conflict* is a pair of accesses through which that may happen.
#pragma once

#include <vector>

#include "compiler/analysis/sources.h"

namespace pullback::compiler {

/// What an access does to its element.
struct Use {
  Op op = Op::Store;
  Op combine = Op::Add;
  int32_t value = -1;  ///< The id of what a store stores, if iterations may share that.

  /// Whether iterations may share an element that they all use in this way.
  bool commutes() const { return op != Op::Store || value >= 0; }
  auto operator<=>(const Use&) const = default;
};

struct Conflict {
  int write;  ///< Access numbers.
  int other;
  Sources axes = kAllAxes;  ///< Those along which the two iterations may differ.
  /// Whether it is looked for even where nothing is differentiated. The others depend on data.
  bool is_in_text = false;
  /// Whether it counts as a race as soon as the boxes of the two meet.
  bool is_sure = false;
  /// Whether there were too many pairs to list, so that this one only brings `other` under suspicion, whatever its box.
  bool is_vague = false;
};

struct Conflicts {
  std::vector<Conflict> pairs;
  std::vector<Use> uses;  ///< By access number, unless there are no pairs.
};

/// `task` is lowered.
Conflicts find_conflicts(const Signature& signature, const Task& task, const Accesses& accesses);

}  // namespace pullback::compiler
