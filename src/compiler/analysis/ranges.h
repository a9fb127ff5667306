#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// The integers from `low` to `high`, both included. The default is every `I32`.
struct Interval {
  int64_t low = std::numeric_limits<int32_t>::min();
  int64_t high = std::numeric_limits<int32_t>::max();

  bool within(int64_t extent) const { return low >= 0 && high < extent; }
};

/// Bounds on the indices of a task's accesses and the ends of its loops, as a short straight-line program that is cheap
/// enough to run at each launch. Branch conditions are ignored, and data from memory is unknown.
class IndexRanges {
 public:
  explicit IndexRanges(const Task& task);

  /// Brings `bounds` up to date for one launch. It is empty, or as an earlier call left it. `iterations` has an
  /// interval for each axis of the task.
  void evaluate(std::span<const Scalar> parameters, std::span<const Interval> iterations,
                std::vector<Interval>& bounds) const;
  /// Where the interval of an access's index is in `bounds`.
  int slot(Value index) const { return slots_.at(index); }
  /// What holds for every launch.
  Interval always(Value index) const { return always_[slot(index)]; }
  /// Whether all launches have that same interval.
  bool is_fixed(Value index) const { return steps_[slot(index)].fixed; }

 private:
  struct Step {
    Op op;  // `Undef` is unknown, `Parallel` an axis of the task, `Loop` a loop's index and `Select` a union.
    int32_t a = 0;
    int32_t b = 0;
    bool fixed = true;
  };

  static Interval evaluate(Step step, std::span<const Scalar> parameters, std::span<const Interval> iterations,
                           std::span<const Interval> bounds);
  static Interval apply(Op op, Interval a, Interval b);

  std::vector<Step> steps_ = {{Op::Undef}};
  std::vector<int> changing_;  // The steps that are not fixed.
  ValueMap<int> slots_;
  std::vector<Interval> always_;
};

}  // namespace pullback::compiler
