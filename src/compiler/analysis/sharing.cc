#include "compiler/analysis/sharing.h"

#include <algorithm>

namespace pullback::compiler {

std::vector<Sharing> find_sharing(const Task& task, const Accesses& accesses) {
  std::vector<Sharing> sharing(accesses.all().size(), Sharing::Owned);
  if (task.axes.empty()) return sharing;
  for (const Access& access : accesses.all()) {
    if (access.instruction->op != Op::Atomic) continue;
    const auto any_other = [&](const auto& holds) {
      return std::ranges::any_of(accesses.to(access.place()), [&](int other) { return holds(accesses.all()[other]); });
    };
    // Meeting another iteration's load or store would be a race, so only atomics count.
    const bool meets = any_other(
        [&](const Access& other) { return other.instruction->op == Op::Atomic && accesses.may_meet(access, other); });
    if (!meets) continue;
    // An ordered task may look at what its earlier iterations added.
    const bool observed = !access.only_adds() || any_other([&](const Access& other) {
      return !other.only_adds() && (task.ordered || accesses.may_alias(access, other));
    });
    sharing[access.number] = observed                        ? Sharing::Contended
                             : accesses.is_invariant(access) ? Sharing::Reduction
                                                             : Sharing::Scatter;
  }
  return sharing;
}

}  // namespace pullback::compiler
