#include "compiler/analysis/overwrites.h"

namespace pullback::compiler {

std::vector<std::pair<int, int>> find_overwrites(const Task& task, const Accesses& accesses) {
  std::vector<std::pair<int, int>> pairs;
  for (const Access& store : accesses.all()) {
    if (store.instruction->op != Op::Store) continue;
    const size_t before = pairs.size();
    const auto note = [&](const Access& other) {
      if (accesses.may_follow(other, store) || (task.ordered && accesses.may_meet(other, store))) {
        pairs.emplace_back(other.number, store.number);
      }
      return false;
    };
    if (accesses.any_rival(store, task.ordered ? Within::Task : Within::Iteration, kAllAccesses, note)) {
      pairs.resize(before);
      pairs.emplace_back(store.number, store.number);
    }
  }
  return pairs;
}

}  // namespace pullback::compiler
