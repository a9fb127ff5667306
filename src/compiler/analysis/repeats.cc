#include "compiler/analysis/repeats.h"

#include <algorithm>
#include <limits>

namespace pullback::compiler {

Repeats::Repeats(const Task& task, const IndexRanges& ranges, const Counted& counted) {
  const ValueMap<const Instruction*> definitions = find_definitions(task);
  bool pushes = false;
  // A loop without any such instruction is left out.
  const auto visit = [&](const auto& self, const Block& block, int number) -> void {
    for (const Instruction& instruction : block.instructions) {
      if (counted(instruction)) {
        ++loops_[number].instructions;
        pushes = pushes || instruction.op == Op::Push;
      }
      if (instruction.op != Op::Loop) {
        for (const Block& region : instruction.regions) self(self, region, number);
        continue;
      }
      const bool is_bounded = instruction.operands[0].type == Type::I32;
      const Instruction* go_on = definitions.at(instruction.regions[0].yields[0]);
      const auto inner = static_cast<int>(loops_.size());
      loops_.push_back({number, is_bounded ? ranges.slot(instruction.operands[0]) : -1,
                        is_bounded ? ranges.slot(instruction.operands[1]) : -1,
                        go_on != nullptr && go_on->op == Op::Const, instruction.descending});
      self(self, instruction.regions[0], inner);
      if (inner + 1 == std::ssize(loops_) && loops_.back().instructions == 0) loops_.pop_back();
    }
  };
  loops_.push_back({.outer = -1});
  visit(visit, task.body, 0);
  if (loops_.size() == 1 && loops_[0].instructions == 0) loops_.clear();
  for (Loop& loop : loops_) loop.counts_once = loop.counts_once && pushes;
}

Repeats::Count Repeats::in(std::span<const Interval> bounds) const {
  if (loops_.size() <= 1)
    return loops_.empty() ? Count{} : Count{1.0 * loops_[0].instructions, 1.0 * loops_[0].instructions};
  std::vector<Count> times;
  Count total;
  for (const Loop& loop : loops_) {
    Count here = loop.outer < 0 ? Count{1, 1} : times[loop.outer];
    if (loop.outer >= 0 && !loop.counts_once && loop.begin < 0) here.most = std::numeric_limits<double>::infinity();
    if (loop.outer >= 0 && !loop.counts_once && loop.begin >= 0) {
      const Interval begin = bounds[loop.begin];
      const Interval end = bounds[loop.end];
      // At least one, so that nothing multiplies infinity by zero.
      here.most *= static_cast<double>(std::max<int64_t>(1, end.high - begin.low));
      here.likely *= static_cast<double>(loop.runs_out ? std::max<int64_t>(1, end.low - begin.high) : 1);
    }
    times.push_back(here);
    if (loop.instructions == 0) continue;
    total.most += here.most * loop.instructions;
    total.likely += here.likely * loop.instructions;
  }
  return total;
}

}  // namespace pullback::compiler
