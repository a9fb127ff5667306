#include <algorithm>
#include <iterator>
#include <optional>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

void substitute(Block& block, const std::vector<Value>& from, const std::vector<Value>& to) {
  const auto apply = [&](std::vector<Value>& values) {
    for (Value& value : values) {
      if (const auto found = std::ranges::find(from, value); found != from.end()) value = to[found - from.begin()];
    }
  };
  for (Instruction& instruction : block.instructions) {
    apply(instruction.operands);
    for (Block& region : instruction.regions) substitute(region, from, to);
  }
  apply(block.yields);
}

// In each arm of the second, the first's results are simply what the same arm of the first yields.
void append_arms(Instruction& first, Instruction second) {
  for (size_t side = 0; side < 2; ++side) {
    Block& arm = first.regions[side];
    Block& later = second.regions[side];
    substitute(later, first.results, arm.yields);
    std::ranges::move(later.instructions, std::back_inserter(arm.instructions));
    arm.yields.insert(arm.yields.end(), later.yields.begin(), later.yields.end());
  }
  first.results.insert(first.results.end(), second.results.begin(), second.results.end());
}

// A branch is held back while arithmetic that does not need it goes first, in case the next branch is its twin.
void fuse_in(Task& task, Block& block) {
  std::optional<Instruction> held;
  const auto release = [&] {
    if (!held) return;
    for (Block& arm : held->regions) fuse_in(task, arm);
    block.instructions.push_back(*std::exchange(held, std::nullopt));
  };
  rewrite_block(task, block, [&](Emitter& emitter, Instruction& instruction) {
    if (held && instruction.op == Op::If && instruction.operands == held->operands)
      return append_arms(*held, std::move(instruction));
    if (held && (!is_pure(instruction.op) ||
                 std::ranges::find_first_of(instruction.operands, held->results) != instruction.operands.end())) {
      release();
    }
    if (instruction.op == Op::If) {
      held = std::move(instruction);
      return;
    }
    for (Block& region : instruction.regions) fuse_in(task, region);
    emitter.append(std::move(instruction));
  });
  release();
}

}  // namespace

void fuse_branches(Task& task) { fuse_in(task, task.body); }

}  // namespace pullback::compiler
