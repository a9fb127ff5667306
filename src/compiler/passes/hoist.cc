#include <algorithm>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rare_branches.h"

namespace pullback::compiler {
namespace {

bool is_integer_arithmetic(const Instruction& instruction) {
  const auto floating = [](Value value) { return is_float(value.type); };
  return !floating(instruction.result()) && std::ranges::none_of(instruction.operands, floating);
}

class Hoister {
 public:
  explicit Hoister(Task& task) : task_(task) {}

  // An open block is being refilled, so what is appended to it lands just before the region being visited.
  void visit(Block& block, bool is_arm) {
    const size_t depth = open_.size();
    open_.push_back({&block, is_arm ? depth : open_.empty() ? 0 : open_.back().innermost_arm});
    for (const Value argument : block.arguments) depths_[argument] = depth;
    rewrite_block(task_, block, [&](Emitter&, Instruction& instruction) {
      if (!is_rare_branch(instruction)) {
        for (Block& region : instruction.regions) visit(region, instruction.op == Op::If);
      }
      const size_t target = is_pure(instruction.op) ? outermost_home(instruction) : depth;
      for (const Value result : instruction.results) depths_[result] = target;
      open_[target].block->instructions.push_back(std::move(instruction));
    });
    open_.pop_back();
  }

 private:
  struct Level {
    Block* block;
    size_t innermost_arm;
  };

  size_t outermost_home(const Instruction& instruction) const {
    if (instruction.operands.empty()) return 0;
    size_t depth = is_integer_arithmetic(instruction) ? 0 : open_.back().innermost_arm;
    for (const Value operand : instruction.operands) depth = std::max(depth, depths_.at(operand));
    return depth;
  }

  Task& task_;
  std::vector<Level> open_;
  ValueMap<size_t> depths_;
};

}  // namespace

void hoist(Task& task) { Hoister(task).visit(task.body, false); }

}  // namespace pullback::compiler
