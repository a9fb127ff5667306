#pragma once

#include <functional>
#include <vector>

#include "compiler/analysis/ranges.h"

namespace pullback::compiler {

/// How often one iteration of a task runs some of its instructions, given the bounds of a launch.
class Repeats {
 public:
  struct Count {
    double most = 0;    ///< May be infinite.
    double likely = 0;  ///< With one trip for each loop whose length depends on data, or that may end early.
  };
  using Counted = std::function<bool(const Instruction&)>;

  Repeats() = default;
  /// Of pushes it gives how many are on the stack at once, since a descending loop pops in each trip what that pushed.
  Repeats(const Task& task, const IndexRanges& ranges, const Counted& counted);

  bool any() const { return !loops_.empty(); }
  /// `bounds` are from `IndexRanges::evaluate`.
  Count in(std::span<const Interval> bounds) const;

 private:
  struct Loop {
    int outer;  ///< Negative for the iteration itself, which comes first.
    int begin;  ///< Slots in the bounds. Negative for a loop that has none.
    int end;
    bool runs_out;
    bool counts_once = false;
    int instructions = 0;
  };

  std::vector<Loop> loops_;
};

}  // namespace pullback::compiler
