#include "runtime/replay/uses.h"

#include <algorithm>
#include <set>

namespace pullback::runtime {
namespace {

using compiler::Access;

// Each coverage takes a walk through the task.
constexpr size_t kMaxCoverages = 256;

std::vector<Use> find_uses(const Runnable& runnable) {
  const compiler::AnalysedTask& analysed = runnable.analysed();
  const std::vector<Footprint>& footprints = runnable.footprints();
  // By footprint, the components that its accesses reach, and whether all do so in the same cell and block.
  std::vector<std::set<int>> components(footprints.size());
  std::vector<bool> is_uniform(footprints.size(), true);
  for (const Access& access : analysed.accesses.all()) {
    const int number = runnable.footprint_of(access.number);
    const Access& example = analysed.accesses.of(*footprints[number].example);
    components[number].insert(access.place().component);
    if (access.indices != example.indices || access.block != example.block) is_uniform[number] = false;
  }
  std::vector<Use> uses;
  size_t coverages = 0;
  for (int number = 0; number < std::ssize(footprints); ++number) {
    const Footprint& footprint = footprints[number];
    const compiler::Buffer& buffer = analysed.signature.buffers[footprint.buffer];
    if (buffer.is_local || footprint.plane != Plane::Primal) continue;
    const bool stores = footprint.example->op == compiler::Op::Store;
    Use& use = uses.emplace_back(Use{number, footprint.buffer, !stores, footprint.writes});
    if (stores && is_uniform[number] && std::ssize(components[number]) == buffer.layout.components() &&
        coverages++ < kMaxCoverages) {
      use.coverage.emplace(analysed.accesses.of(*footprint.example), analysed.task);
    }
  }
  std::ranges::sort(uses, {}, [](const Use& use) { return std::pair(use.reads ? int{use.writes} : 2, use.footprint); });
  return uses;
}

}  // namespace

const std::vector<Use>& Uses::of(const Runnable& runnable) {
  if (entries_.size() >= next_sweep_) {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.owner.expired(); });
    next_sweep_ = 2 * entries_.size() + 1;
  }
  Entry& entry = entries_[&runnable];
  if (entry.owner.expired()) entry = {runnable.owner, find_uses(runnable)};
  return entry.uses;
}

}  // namespace pullback::runtime
