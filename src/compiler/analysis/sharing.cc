#include "compiler/analysis/sharing.h"

namespace pullback::compiler {

std::vector<Sharing> find_sharing(const Task& task, const Accesses& accesses) {
  std::vector<Sharing> sharing(accesses.all().size(), Sharing::Owned);
  if (task.axes.empty()) return sharing;
  for (const Access& access : accesses.all()) {
    if (access.instruction->op != Op::Atomic) continue;
    // Meeting another iteration's load or store would be a race, so only atomics count.
    if (!accesses.may_meet_any(access, kAtomics)) continue;
    // An ordered task may look at what its earlier iterations added, and a native one at what its block has.
    const bool is_native = task.block_size != 0;
    const bool sees_others = task.ordered || is_native;
    const auto looks = [&](const Access& other) { return sees_others || accesses.may_alias(access, other); };
    const bool observed =
        !access.only_adds() ||
        accesses.any_rival(access, sees_others ? Within::Task : Within::Iteration, kAllButAdditions, looks);
    // A reduction would need blocks of the usual size.
    sharing[access.number] = observed                                      ? Sharing::Contended
                             : accesses.is_invariant(access) && !is_native ? Sharing::Reduction
                                                                           : Sharing::Scatter;
  }
  return sharing;
}

}  // namespace pullback::compiler
