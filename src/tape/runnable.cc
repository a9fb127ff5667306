#include "tape/runnable.h"

#include <algorithm>
#include <functional>
#include <map>

#include "core/fail.h"

namespace pullback::tape {

using compiler::Access;

constexpr size_t kMaxVersions = 3;

double Range::iterations() const {
  double count = 1;
  for (int axis = 0; axis < rank; ++axis)
    count *= std::max(0.0, static_cast<double>(axes[axis].end) - axes[axis].begin);
  return count;
}

Runnable::Runnable(compiler::Backend& backend, const compiler::Signature& signature, compiler::Task task)
    : backend_(backend), analysed_(signature, std::move(task)), tiling_(backend.tiling(analysed_.task)) {
  std::map<std::vector<int32_t>, int> numbers;
  for (const Access& access : analysed_.accesses.all()) {
    std::vector<int32_t> key = {access.place().array(), static_cast<int32_t>(access.instruction->op)};
    for (const compiler::Value index : access.instruction->indices()) key.push_back(analysed_.ranges.slot(index));
    const auto [entry, is_new] = numbers.try_emplace(std::move(key), footprints_.size());
    if (is_new)
      footprints_.push_back({access.place().buffer, access.place().plane, access.writes(), false, access.instruction});
    footprint_numbers_.push_back(entry->second);
    const compiler::Sharing sharing = analysed_.sharing[access.number];
    has_[static_cast<int>(sharing)] = true;
    if (sharing == compiler::Sharing::Scatter) footprints_[entry->second].scatters = true;
  }
  boxes_.resize(footprints_.size());
}

template <class BoundOf>
void Runnable::find_axes_in_range(const BoundOf& bound_of) {
  axes_in_range_.assign(footprints_.size(), 0);
  for (size_t i = 0; i < footprints_.size(); ++i) {
    const compiler::Layout& layout = analysed_.signature.buffers[footprints_[i].buffer].layout;
    for (int axis = 0; axis < layout.rank(); ++axis) {
      if (bound_of(footprints_[i].example->operands[axis]).within(layout.axes()[axis].extent))
        axes_in_range_[i] |= 1 << axis;
    }
  }
}

// The first version promises all that held on the first run, the second what also held on the run that broke that, and
// the third only what always holds. So a task is compiled at most three times.
const compiler::Executable& Runnable::executable(std::span<const Scalar> parameters, const Range& range, bool watched,
                                                 compiler::Concurrency concurrency) {
  evaluate_bounds(parameters, range);
  find_axes_in_range([&](compiler::Value index) { return bounds_[analysed_.ranges.slot(index)]; });
  std::vector<Version>& versions = versions_[static_cast<int>(concurrency)];
  const auto includes = [](uint8_t holding, uint8_t promised) { return (promised & ~holding) == 0; };
  for (const Version& version : versions) {
    if (!(watched && version.unwatched) && std::ranges::equal(axes_in_range_, version.axes_in_range, includes)) {
      return *version.executable;
    }
  }
  if (versions.size() == kMaxVersions) return *versions.back().executable;
  if (versions.size() == kMaxVersions - 1) {
    find_axes_in_range([&](compiler::Value index) { return analysed_.ranges.always(index); });
    watched = true;
  } else if (!versions.empty()) {
    std::ranges::transform(axes_in_range_, versions[0].axes_in_range, axes_in_range_.begin(), std::bit_and());
    watched = watched || !versions[0].unwatched;
  }
  compiler::Promises promises{concurrency, !watched};
  for (const int footprint : footprint_numbers_) promises.axes_in_range.push_back(axes_in_range_[footprint]);
  versions.push_back({axes_in_range_, !watched, backend_.compile(analysed_, promises)});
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
  for (size_t i = 0; i < footprints_.size(); ++i) {
    const compiler::Layout& layout = analysed_.signature.buffers[footprints_[i].buffer].layout;
    boxes_[i].rank = layout.rank();
    for (int axis = 0; axis < layout.rank(); ++axis) {
      const compiler::Interval bound = bounds_[analysed_.ranges.slot(footprints_[i].example->operands[axis])];
      const auto clamp = [&](int64_t index) {
        return static_cast<int32_t>(std::clamp<int64_t>(index, 0, layout.axes()[axis].extent));
      };
      boxes_[i].sides[axis] = {clamp(bound.low), clamp(bound.high + 1)};
    }
  }
  return boxes_;
}

const Access* Runnable::find_stray_conflict(const Access& stray, int64_t cell, std::span<const Scalar> parameters,
                                            const Range& range) {
  const compiler::Accesses& accesses = analysed_.accesses;
  const Box box = Box::of_cell(analysed_.buffer_of(stray).layout, cell);
  find_boxes(parameters, range);
  for (const int number : accesses.to(stray.place())) {
    const Access& other = accesses.all()[number];
    const bool commute = (!stray.writes() && !other.writes()) || (stray.only_adds() && other.only_adds());
    const bool foreseen =
        number == stray.number || (accesses.may_follow(stray, other) && accesses.may_follow(other, stray));
    if (!commute && !foreseen && boxes_[footprint_of(number)].meets(box)) return &other;
  }
  return nullptr;
}

}  // namespace pullback::tape
