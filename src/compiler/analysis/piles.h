// Which elements of an `F32` array get very many terms may depend on data. So now and then, at random, the elements
// that were just added to are *spilt*: each moves into an `F64` that is added back after the launch, and starts from
// zero. The more terms an element gets, the more often that happens to it, and the others pay next to nothing.
#pragma once

#include <map>
#include <vector>

#include "compiler/analysis/analysed_task.h"

namespace pullback::compiler {

/// The `F32` additions of one stencil, if they may give one element many terms.
struct Pile {
  /// How many of its terms an element gets between spills, on average.
  static constexpr int kTermsPerSpill = 2048;

  std::vector<const Access*> additions;
  /// Accesses that would notice a spill, if they touch the same elements.
  std::vector<const Access*> observers;
};

/// By the number of the stencil's last access.
std::map<int, Pile> find_piles(const AnalysedTask& task);

}  // namespace pullback::compiler
