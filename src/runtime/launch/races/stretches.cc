#include "runtime/launch/races/stretches.h"

#include <algorithm>
#include <numeric>

#include "compiler/passes/pipeline.h"

namespace pullback::runtime {
namespace {

// In iterations. A short stretch costs about as much in order as one more launch does.
constexpr double kShortStretch = 256;
constexpr double kWorthCutting = 64 * kShortStretch;
// Enough to reach the four corners of any grid.
constexpr int kMaxCuts = 96;

compiler::Task finish(const compiler::Signature& signature, const compiler::Task& lowered, bool ordered) {
  compiler::Task task = with_open_range(lowered);
  task.ordered = ordered;
  optimise(signature, task);
  return task;
}

}  // namespace

std::vector<Stretch> cut_at_races(const Range& range, const std::function<bool(const Range&)>& races) {
  if (range.iterations() < kWorthCutting) return {};
  std::vector<Stretch> stretches;
  double in_order = 0;
  int cuts = 0;
  for (std::vector<Range> pending = {range}; !pending.empty();) {
    Range first = pending.back();
    pending.pop_back();
    const bool has_race = races(first);
    if (!has_race || first.iterations() <= kShortStretch) {
      in_order += has_race ? first.iterations() : 0;
      stretches.push_back({first, has_race});
      continue;
    }
    if (++cuts > kMaxCuts) return {};
    int axis = 0;
    while (first.axes[axis].begin + 1 == first.axes[axis].end) ++axis;
    Range second = first;
    first.axes[axis].end = second.axes[axis].begin = std::midpoint(first.axes[axis].begin, first.axes[axis].end);
    pending.insert(pending.end(), {second, first});
  }
  return 2 * in_order < range.iterations() ? stretches : std::vector<Stretch>{};
}

// A device takes a bound that is no constant from the launch's range, so it need name no parameter.
compiler::Task with_open_range(compiler::Task task) {
  const compiler::Bound open{compiler::Bound::Kind::Parameter, -1};
  std::ranges::fill(task.axes, compiler::Task::Axis{open, open});
  task.joins_rows = false;
  return task;
}

StretchRunner::StretchRunner(std::shared_ptr<compiler::Backend> backend, compiler::Signature signature,
                             const compiler::Task& task)
    : backend_(std::move(backend)),
      signature_(std::move(signature)),
      parallel_(*backend_, signature_, finish(signature_, task, /*ordered=*/false)),
      ordered_(*backend_, signature_, finish(signature_, task, /*ordered=*/true)) {}

void StretchRunner::run(Device& device, Launch launch, std::span<const Stretch> stretches) {
  parallel_.owner = ordered_.owner = weak_from_this();
  for (const auto& [range, races] : stretches) {
    launch.range = range;
    device.run(races ? ordered_ : parallel_, launch);
  }
}

}  // namespace pullback::runtime
