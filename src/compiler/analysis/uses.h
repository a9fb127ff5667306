#pragma once

#include <span>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Whether it writes, reports, or holds something that does.
bool has_effects(const Instruction& instruction);
/// Whether one operand alone can decide its result, as for `false and b`.
bool short_circuits(const Instruction& instruction);

/// Which values are *sure* to be used whenever they are computed. A use is a write, a report, or the control of a loop
/// or of a branch with effects. The task must have no variables.
class Uses {
 public:
  explicit Uses(const Task& task);

  bool is_sure(Value value) const { return sure_uses_.at(value) != 0; }
  /// What is computed from `sources`, without passing through a value that is sure.
  ValueMap<bool> reach(std::vector<Value> sources) const;

 private:
  /// A use that is sure for as long as its users are.
  struct Link {
    Value value;
    bool holds = true;
  };

  void visit(const Block& block, int stretch);
  void visit_branch(const Instruction& branch, int stretch);
  void visit_loop(const Instruction& loop, int stretch);
  bool surely_runs(const Instruction& loop) const;
  /// With no `users`, the use is an effect. It is sure only in the stretch that computed the value.
  void link(Value value, int stretch, std::span<const Value> users = {});

  static constexpr int kSometimes = -1;

  ValueMap<const Instruction*> definitions_;
  int stretch_count_ = 0;  ///< A *stretch* is code that runs in whole or not at all.
  ValueMap<int> stretches_;
  std::vector<Link> links_;
  ValueMap<std::vector<size_t>> inputs_;  ///< In `links_`.
  ValueMap<std::vector<Value>> users_;
  ValueMap<int> sure_uses_;
};

}  // namespace pullback::compiler
