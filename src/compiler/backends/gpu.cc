#include "compiler/backends/gpu.h"

#include "compiler/analysis/piles.h"

namespace pullback::compiler::gpu {

AccessPlan::AccessPlan(const AnalysedTask& task, const Promises& promises)
    : spilt(task.accesses.all().size()), strays_reach(task.signature.buffers.size() * kPlanes) {
  const auto [concurrency, unobserved, spills, undoable] = promises.variant;
  for (const Access& access : task.accesses.all()) {
    const Buffer& buffer = task.buffer_of(access);
    const Sharing sharing = task.sharing[access.number];
    put_off.push_back(concurrency >= Concurrency::Widened && is_float(buffer.type) && access.only_adds() &&
                      (sharing == Sharing::Scatter || (sharing == Sharing::Contended && unobserved)));
    const int all_axes = (1 << buffer.layout.rank()) - 1;
    checked.push_back((promises.axes_in_range[access.number] & all_axes) != all_axes);
    if (checked.back() && buffer.layout.rank() > 1) strays_reach[access.place().array()] = true;
  }
  if (!spills) return;
  for (const auto& [last, pile] : find_piles(task)) {
    for (const Access* addition : pile.additions)
      spilt[addition->number] = !put_off[addition->number] && task.sharing[addition->number] != Sharing::Reduction;
  }
}

}  // namespace pullback::compiler::gpu
