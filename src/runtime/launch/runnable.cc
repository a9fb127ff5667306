#include "runtime/launch/runnable.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <set>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"
#include "core/fail.h"

namespace pullback::runtime {

using compiler::Access;

namespace {

constexpr size_t kMaxVersions = 3;

Box::Side side_of(compiler::Interval bound, int64_t extent) {
  const auto clamp = [&](int64_t index) { return static_cast<int32_t>(std::clamp<int64_t>(index, 0, extent)); };
  return {clamp(bound.low), clamp(bound.high + 1)};
}

compiler::Cost cost_without_checks(const compiler::AnalysedTask& analysed) {
  const auto is_check = [&](const compiler::Instruction& instruction) {
    return instruction.op == compiler::Op::Report && analysed.signature.messages[instruction.immediate].fatal;
  };
  bool has_checks = false;
  walk(analysed.task.body, [&](const compiler::Instruction& each) { has_checks = has_checks || is_check(each); });
  if (!has_checks) return analysed.cost;
  compiler::Task task = analysed.task;
  rewrite_nested(task, task.body, [&](compiler::Emitter& emitter, compiler::Instruction& instruction) {
    if (!is_check(instruction)) emitter.append(std::move(instruction));
  });
  remove_dead_code(task);
  return estimate_cost(task);
}

}  // namespace

double Range::iterations() const {
  double count = 1;
  for (int axis = 0; axis < rank; ++axis)
    count *= std::max(0.0, static_cast<double>(axes[axis].end) - axes[axis].begin);
  return count;
}

Runnable::Runnable(compiler::Backend& backend, const compiler::Signature& signature, compiler::Task task, Boxes boxes)
    : backend_(backend),
      analysed_(signature, std::move(task)),
      cost_(cost_without_checks(analysed_)),
      tiling_(backend.tiling(analysed_.task)) {
  // Where a task both reads and writes a field, the tape needs the box of each access by itself.
  std::set<int> read;
  std::set<int> written;
  for (const Access& access : analysed_.accesses.all()) {
    if (access.place().plane != Plane::Primal) continue;
    if (!access.only_adds()) read.insert(access.place().array());
    if (access.writes()) written.insert(access.place().array());
  }
  for (const Access& access : analysed_.accesses.all()) {
    const int array = access.place().array();
    add_footprint(access, boxes == Boxes::Joined && (!read.contains(array) || !written.contains(array)));
    const compiler::Sharing sharing = analysed_.sharing[access.number];
    has_[static_cast<int>(sharing)] = true;
    if (sharing == compiler::Sharing::Scatter) footprints_[footprint_of(access.number)].scatters = true;
    for (size_t axis = 0; axis < access.indices.size(); ++axis) {
      if (!is_fixed(access, axis)) checks_.push_back(check_of(access, axis));
    }
  }
  std::ranges::sort(checks_);
  checks_.erase(std::ranges::unique(checks_).begin(), checks_.end());
  passes_.resize(checks_.size());
}

Runnable::Check Runnable::check_of(const Access& access, size_t axis) const {
  return {analysed_.ranges.slot(access.instruction->operands[axis]),
          analysed_.buffer_of(access).extent(static_cast<int>(axis))};
}

bool Runnable::is_fixed(const Access& access, size_t axis) const {
  return analysed_.ranges.is_fixed(access.instruction->operands[axis]) && check_of(access, axis).second.is_constant();
}

// An access joins a footprint with the same box. If that `may_grow`, it also joins one with which it makes a box.
void Runnable::add_footprint(const Access& access, bool may_grow) {
  const compiler::IndexRanges& ranges = analysed_.ranges;
  const std::span<const compiler::Value> indices = access.instruction->indices();
  Box box{.rank = static_cast<int>(indices.size())};
  for (int axis = 0; axis < box.rank; ++axis) {
    if (!is_fixed(access, axis)) continue;
    box.sides[axis] = side_of(ranges.always(indices[axis]), check_of(access, axis).second.value);
  }
  const auto moves_alike = [&](const Access& other) {
    for (int axis = 0; axis < box.rank; ++axis) {
      if (check_of(access, axis) != check_of(other, axis) && !(is_fixed(access, axis) && is_fixed(other, axis)))
        return false;
    }
    return true;
  };
  const auto joins = [&](size_t number) {
    const compiler::Instruction& example = *footprints_[number].example;
    return example.place.array() == access.place().array() && example.op == access.instruction->op &&
           moves_alike(analysed_.accesses.of(example)) &&
           (may_grow ? !box.empty() && !boxes_[number].empty() && box.waste(boxes_[number]) == 0
                     : box == boxes_[number]);
  };

  // Only the latest few are tried, so that a huge kernel takes no more than linear time.
  constexpr size_t kTries = 64;
  size_t number = footprints_.size() - std::min(footprints_.size(), kTries);
  while (number < footprints_.size() && !joins(number)) ++number;
  footprint_numbers_.push_back(static_cast<int>(number));
  if (number == footprints_.size()) {
    footprints_.push_back({.buffer = access.place().buffer,
                           .plane = access.place().plane,
                           .writes = access.writes(),
                           .example = access.instruction});
    boxes_.push_back(box);
    for (int axis = 0; axis < box.rank; ++axis) {
      if (!is_fixed(access, axis)) moving_sides_.push_back({static_cast<int>(number), axis, check_of(access, axis)});
    }
  }
  boxes_[number] = boxes_[number].hull(box);
}

std::vector<uint8_t> Runnable::find_axes_in_range(std::span<const uint8_t> passes) const {
  std::vector<uint8_t> by_access;
  for (const Access& access : analysed_.accesses.all()) {
    uint8_t& axes = by_access.emplace_back();
    for (size_t axis = 0; axis < access.indices.size(); ++axis) {
      const compiler::Value index = access.instruction->operands[axis];
      const Check check = check_of(access, axis);
      if ((check.second.is_constant() && analysed_.ranges.always(index).within(check.second.value)) ||
          (!is_fixed(access, axis) && passes[std::ranges::lower_bound(checks_, check) - checks_.begin()] != 0)) {
        axes |= 1 << axis;
      }
    }
  }
  return by_access;
}

// The first version promises all that held on the first run, the second what also held on the run that broke that, and
// the third only what always holds. So a task is compiled at most three times.
const compiler::Executable& Runnable::executable(std::span<const Scalar> parameters, const Range& range, bool watched,
                                                 compiler::Variant variant) {
  evaluate_bounds(parameters, range);
  for (size_t i = 0; i < checks_.size(); ++i)
    passes_[i] = bounds_[checks_[i].first].within(checks_[i].second.in(parameters)) ? 1 : 0;
  std::vector<Version>& versions = versions_[variant];
  for (const Version& version : versions) {
    if (!(watched && version.unwatched) && std::ranges::equal(passes_, version.passes, std::greater_equal())) {
      return *version.executable;
    }
  }
  if (versions.size() == kMaxVersions - 1) {
    std::ranges::fill(passes_, 0);
    watched = true;
  } else if (!versions.empty()) {
    std::ranges::transform(passes_, versions[0].passes, passes_.begin(), std::bit_and());
    watched = watched || !versions[0].unwatched;
  }
  const auto start = std::chrono::steady_clock::now();
  versions.push_back(
      {passes_, !watched, backend_.compile(analysed_, {variant, !watched, find_axes_in_range(passes_)})});
  compile_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return *versions.back().executable;
}

int64_t Runnable::count_groups(const Range& range) const {
  constexpr double kMaxIterations = 0x1p53;
  const double iterations = range.iterations();
  if (iterations > kMaxIterations) {
    fail("a loop of kernel {} has {:.3g} iterations, more than the limit of 2^53", analysed_.signature.name,
         iterations);
  }
  if (iterations == 0) return 0;
  std::array<int64_t, compiler::kMaxAxes> extents{};
  for (int axis = 0; axis < range.rank; ++axis) extents[axis] = int64_t{range.axes[axis].end} - range.axes[axis].begin;
  return tiling_.count_groups(std::span(extents).first(range.rank));
}

void Runnable::evaluate_bounds(std::span<const Scalar> parameters, const Range& range) {
  std::array<compiler::Interval, compiler::kMaxAxes> iterations;
  for (int axis = 0; axis < range.rank; ++axis)
    iterations[axis] = {range.axes[axis].begin, int64_t{range.axes[axis].end} - 1};
  analysed_.ranges.evaluate(parameters, iterations, bounds_);
}

std::span<const Box> Runnable::find_boxes(std::span<const Scalar> parameters, const Range& range) {
  evaluate_bounds(parameters, range);
  for (const auto& [footprint, axis, check] : moving_sides_) {
    boxes_[footprint].sides[axis] = side_of(bounds_[check.first], check.second.in(parameters));
  }
  return boxes_;
}

bool Runnable::is_observed(const compiler::Pile& pile, std::span<const Box> boxes) const {
  if (pile.observers.empty()) return false;
  Box added = boxes[footprint_of(pile.additions.front()->number)];
  for (const Access* addition : pile.additions) added = added.hull(boxes[footprint_of(addition->number)]);
  return has_strayed || std::ranges::any_of(pile.observers, [&](const Access* observer) {
           return boxes[footprint_of(observer->number)].meets(added);
         });
}

const Access* Runnable::find_stray_conflict(const Access& stray, const Box& cell, std::span<const Scalar> parameters,
                                            const Range& range, bool on_tape) {
  const auto is_its_own = [&](int site) {
    return analysed_.signature.fault_sites[site].buffer == stray.place().buffer;
  };
  if (stray.instruction->immediate == compiler::Instruction::kTentative &&
      std::ranges::none_of(used_strays, is_its_own))
    return nullptr;
  const compiler::Accesses& accesses = analysed_.accesses;
  find_boxes(parameters, range);
  for (const int number : accesses.to(stray.place())) {
    const Access& other = accesses.all()[number];
    const bool commute = (!stray.writes() && !other.writes()) || (stray.only_adds() && other.only_adds());
    const bool foreseen =
        number == stray.number || (accesses.may_follow(stray, other) && accesses.may_follow(other, stray));
    // Only a replay relies on the order of two accesses that may alias.
    const bool in_order = !on_tape && (analysed_.task.axes.empty() || analysed_.task.ordered) &&
                          accesses.may_alias(stray, other, common_loops(stray, other));
    if (!commute && !foreseen && !in_order && boxes_[footprint_of(number)].meets(cell)) return &other;
  }
  return nullptr;
}

}  // namespace pullback::runtime
