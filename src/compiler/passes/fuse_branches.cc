#include <algorithm>
#include <iterator>
#include <optional>
#include <unordered_map>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

// The position of each result of a branch, by its id.
using Positions = std::unordered_map<int32_t, size_t>;

void substitute(Block& block, const Positions& from, const std::vector<Value>& to) {
  const auto apply = [&](std::vector<Value>& values) {
    for (Value& value : values) {
      if (const auto found = from.find(value.id); found != from.end()) value = to[found->second];
    }
  };
  for (Instruction& instruction : block.instructions) {
    apply(instruction.operands);
    for (Block& region : instruction.regions) substitute(region, from, to);
  }
  apply(block.yields);
}

void note_results(const Instruction& branch, Positions& results) {
  for (size_t i = results.size(); i < branch.results.size(); ++i) results[branch.results[i].id] = i;
}

// In each arm of the second, the first's `results` are simply what the same arm of the first yields.
void append_arms(Instruction& first, Positions& results, Instruction second) {
  for (size_t side = 0; side < 2; ++side) {
    Block& arm = first.regions[side];
    Block& later = second.regions[side];
    substitute(later, results, arm.yields);
    std::ranges::move(later.instructions, std::back_inserter(arm.instructions));
    arm.yields.insert(arm.yields.end(), later.yields.begin(), later.yields.end());
  }
  first.results.insert(first.results.end(), second.results.begin(), second.results.end());
  note_results(first, results);
}

// A branch is held back while arithmetic that does not need it goes first, in case the next branch is its twin.
void fuse_in(Task& task, Block& block) {
  std::optional<Instruction> held;
  Positions results;
  const auto is_result = [&](Value value) { return results.contains(value.id); };
  const auto release = [&] {
    if (!held) return;
    for (Block& arm : held->regions) fuse_in(task, arm);
    block.instructions.push_back(*std::exchange(held, std::nullopt));
    results = Positions();
  };
  rewrite_block(task, block, [&](Emitter& emitter, Instruction& instruction) {
    if (held && instruction.op == Op::If && instruction.operands == held->operands)
      return append_arms(*held, results, std::move(instruction));
    if (held && (!is_pure(instruction.op) || std::ranges::any_of(instruction.operands, is_result))) {
      release();
    }
    if (instruction.op == Op::If) {
      held = std::move(instruction);
      return note_results(*held, results);
    }
    for (Block& region : instruction.regions) fuse_in(task, region);
    emitter.append(std::move(instruction));
  });
  release();
}

}  // namespace

void fuse_branches(Task& task) { fuse_in(task, task.body); }

}  // namespace pullback::compiler
