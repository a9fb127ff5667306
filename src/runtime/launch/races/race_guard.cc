#include "runtime/launch/races/race_guard.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "runtime/launch/races/prober.h"
#include "runtime/launch/races/report.h"
#include "runtime/launch/races/stretches.h"

namespace pullback::runtime {
namespace {

using compiler::Conflict;

// A probe costs a few launches. After this many sets of arguments without a race, the arguments count as data, so that
// a loop like `y[(i + step) % n] = x[i]` does not pay at every step.
constexpr int kMaxIdleProbes = 32;
// To cut a loop takes many probes, which pays only if the same launch comes again.
constexpr size_t kMaxCuttings = 8;

class Guard final : public RaceGuard {
 public:
  Guard(compiler::Signature signature, compiler::Task task, compiler::Conflicts conflicts, std::span<const int> written,
        OnRace on_race);

  bool needs_order(Device& device, const Launch& launch, Scrutiny scrutiny) override;
  bool run_in_stretches(Device& device, const Launch& launch) override;

 private:
  // Conflicts that a launch's bounds cannot tell apart.
  struct Overlap {
    compiler::Conflict model;
    std::vector<std::pair<int, int>> slots;  // In the bounds: those of the two indices along each axis.
    std::vector<compiler::Conflict> members;
  };
  using Selection = std::vector<size_t>;  // Of overlaps.

  bool select_overlaps(const Launch& launch, Scrutiny scrutiny);
  bool probe(Device& device, const Launch& launch, Scrutiny scrutiny);
  Prober& prober(Device& device, bool to_name);

  const compiler::Signature signature_;
  const compiler::Task task_;
  const compiler::Accesses accesses_{task_};
  std::vector<compiler::Use> uses_;
  std::vector<Overlap> overlaps_;
  std::vector<uint8_t> is_unwritten_;  // By buffer.
  OnRace on_race_;
  // `Data` if the kernel writes a field with a gradient, or has once been differentiated, so that a launch gives the
  // same values on a tape and off it.
  Scrutiny least_scrutiny_;
  std::map<Selection, std::shared_ptr<Prober>> probers_[2];  // Those that decide, and those that name.
  int idle_probes_ = 0;
  bool has_raced_ = false;
  std::map<std::pair<Selection, Verdicts::Key>, std::vector<Stretch>> cuttings_;
  std::shared_ptr<StretchRunner> runner_;

  // Of the present launch.
  std::vector<compiler::Interval> bounds_;
  Selection selected_;
  bool is_sure_ = false;
};

Guard::Guard(compiler::Signature signature, compiler::Task task, compiler::Conflicts conflicts,
             std::span<const int> written, OnRace on_race)
    : signature_(std::move(signature)),
      task_(std::move(task)),
      uses_(std::move(conflicts.uses)),
      is_unwritten_(signature_.buffers.size(), 1),
      on_race_(on_race),
      least_scrutiny_(on_race == OnRace::Raise ? Scrutiny::Data : Scrutiny::Text) {
  for (const int buffer : written) {
    is_unwritten_[buffer] = 0;
    if (signature_.buffers[buffer].has_gradient && !signature_.buffers[buffer].is_scratch)
      least_scrutiny_ = Scrutiny::Data;
  }
  std::map<std::tuple<std::vector<std::pair<int, int>>, compiler::Sources, bool, bool>, size_t> numbers;
  for (const Conflict& conflict : conflicts.pairs) {
    const std::span<const compiler::Value> written_at = accesses_.all()[conflict.write].instruction->indices();
    const std::span<const compiler::Value> other_at = accesses_.all()[conflict.other].instruction->indices();
    std::vector<std::pair<int, int>> slots;
    for (size_t axis = 0; axis < written_at.size() && !conflict.is_vague; ++axis) {
      if (written_at[axis] != other_at[axis])
        slots.emplace_back(accesses_.ranges().slot(written_at[axis]), accesses_.ranges().slot(other_at[axis]));
    }
    const auto [entry, is_new] =
        numbers.try_emplace({slots, conflict.axes, conflict.is_in_text, conflict.is_sure}, overlaps_.size());
    if (is_new) overlaps_.push_back({conflict, std::move(slots), {}});
    overlaps_[entry->second].members.push_back(conflict);
  }
}

// Gives whether any is left.
bool Guard::select_overlaps(const Launch& launch, Scrutiny scrutiny) {
  std::array<compiler::Interval, compiler::kMaxAxes> iterations;
  compiler::Sources long_axes = 0;
  for (int axis = 0; axis < launch.range.rank; ++axis) {
    iterations[axis] = {launch.range.axes[axis].begin, int64_t{launch.range.axes[axis].end} - 1};
    if (iterations[axis].high < iterations[axis].low) return false;
    if (iterations[axis].high > iterations[axis].low) long_axes |= 1 << axis;
  }
  accesses_.ranges().evaluate(launch.parameters, iterations, bounds_);
  const auto meet = [&](std::pair<int, int> slots) {
    return bounds_[slots.first].low <= bounds_[slots.second].high &&
           bounds_[slots.second].low <= bounds_[slots.first].high;
  };
  selected_.clear();
  is_sure_ = false;
  for (size_t number = 0; number < overlaps_.size(); ++number) {
    const auto& [model, slots, members] = overlaps_[number];
    const bool remains = (model.is_in_text || scrutiny != Scrutiny::Text) && (model.axes & long_axes) != 0 &&
                         std::ranges::all_of(slots, meet);
    if (!remains) continue;
    selected_.push_back(number);
    is_sure_ = is_sure_ || model.is_sure;
  }
  return !selected_.empty();
}

Prober& Guard::prober(Device& device, bool to_name) {
  std::shared_ptr<Prober>& known = probers_[to_name ? 1 : 0][selected_];
  if (known) return *known;
  std::vector<Conflict> conflicts;
  for (const size_t number : selected_) std::ranges::copy(overlaps_[number].members, std::back_inserter(conflicts));
  const auto purpose = to_name ? compiler::Probe::Purpose::Name : compiler::Probe::Purpose::Decide;
  compiler::Probe probe = make_probe(signature_, task_, accesses_, uses_, conflicts, purpose);
  probe.task = with_open_range(std::move(probe.task));
  known = std::make_shared<Prober>(device.backend(), std::move(probe));
  return *known;
}

bool Guard::probe(Device& device, const Launch& launch, Scrutiny scrutiny) {
  const bool is_text = scrutiny == Scrutiny::Text;
  if (is_text && !has_raced_ && idle_probes_ >= kMaxIdleProbes) return false;
  Prober& decider = prober(device, /*to_name=*/false);
  // What the kernel writes has its new version already, and changes from one task to the next.
  std::span<const uint8_t> trusts_version = is_unwritten_;
  if (scrutiny == Scrutiny::Rewound) trusts_version = {};
  if (const std::optional<bool> races = decider.recall(device, launch, trusts_version)) return *races;
  try {
    const bool races = decider.decide(device, launch);
    has_raced_ = has_raced_ || races;
    if (is_text && !races && !decider.reads_data()) ++idle_probes_;
    return races;
  } catch (const LaunchesLost&) {
    throw;
  } catch (const OutOfMemory&) {
    has_raced_ = true;
    // To run in order is always right, and takes no memory.
    return true;
  }
}

bool Guard::needs_order(Device& device, const Launch& launch, Scrutiny scrutiny) {
  if (scrutiny != Scrutiny::Text) least_scrutiny_ = Scrutiny::Data;
  scrutiny = std::max(scrutiny, least_scrutiny_);
  if (!select_overlaps(launch, scrutiny) || !(is_sure_ || probe(device, launch, scrutiny))) return false;
  if (on_race_ == OnRace::Raise) {
    if (const std::optional<Race> race = prober(device, /*to_name=*/true).name(device, launch))
      report_race(signature_, accesses_, launch, *race);
  }
  return true;
}

bool Guard::run_in_stretches(Device& device, const Launch& launch) {
  if (is_sure_ || on_race_ == OnRace::Raise) return false;
  const Prober& decider = prober(device, /*to_name=*/false);
  if (decider.reads_data()) return false;
  std::pair key(selected_, decider.key());
  auto cutting = cuttings_.find(key);
  if (cutting == cuttings_.end()) {
    if (cuttings_.size() == kMaxCuttings) return false;
    const auto races = [&](const Range& range) {
      Launch part = launch;
      part.range = range;
      return probe(device, part, least_scrutiny_);
    };
    cutting = cuttings_.emplace(std::move(key), cut_at_races(launch.range, races)).first;
  }
  if (cutting->second.empty()) return false;
  if (!runner_) runner_ = std::make_shared<StretchRunner>(device.backend(), signature_, task_);
  runner_->run(device, launch, cutting->second);
  return true;
}

}  // namespace

std::shared_ptr<RaceGuard> make_race_guard(const compiler::Kernel& kernel, size_t task, std::span<const int> written,
                                           OnRace on_race) {
  const compiler::Task& loop = kernel.tasks[task];
  if (loop.axes.empty() || loop.ordered) return nullptr;
  compiler::Conflicts conflicts = find_conflicts(kernel.signature, loop, compiler::Accesses(loop));
  if (conflicts.pairs.empty()) return nullptr;
  return std::make_shared<Guard>(kernel.signature, loop, std::move(conflicts), written, on_race);
}

}  // namespace pullback::runtime
