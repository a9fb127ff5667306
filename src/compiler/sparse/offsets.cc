#include "compiler/sparse/offsets.h"

namespace pullback::compiler {

Offsets::Offsets(const Task& task) {
  ValueMap<int> sets;
  walk(task.body, [&](const Instruction& instruction) {
    if (instruction.op == Op::Set) ++sets[variable_of(instruction)];
  });
  ValueMap<Value> held;
  walk(task.body, [&](const Instruction& instruction) {
    const Op op = instruction.op;
    if (op == Op::Set && sets.at(variable_of(instruction)) == 1)
      held[variable_of(instruction)] = instruction.operands[0];
    if (instruction.results.size() != 1) return;
    const Value result = instruction.result();
    if (op == Op::Const) {
      is_zero_[result] = instruction.immediate == 0;
      if (result.type == Type::I32) offsets_[result] = Offset{.constant = static_cast<int32_t>(instruction.immediate)};
    } else if (op == Op::Cast) {
      is_zero_[result] = is_zero(instruction.operands[0]);
    } else if (op == Op::Get && held.at(variable_of(instruction))) {
      is_zero_[result] = is_zero(held.at(variable_of(instruction)));
      offsets_[result] = of(held.at(variable_of(instruction)));
    } else if ((op == Op::Add || op == Op::Sub) && result.type == Type::I32) {
      note_sum(instruction);
    }
  });
}

void Offsets::note_sum(const Instruction& sum) {
  const Offset a = of(sum.operands[0]);
  const Offset b = of(sum.operands[1]);
  if (b.base < 0) {
    offsets_[sum.result()] = Offset{a.base, sum.op == Op::Add ? a.constant + b.constant : a.constant - b.constant};
  } else if (a.base < 0 && sum.op == Op::Add) {
    offsets_[sum.result()] = Offset{b.base, a.constant + b.constant};
  }
}

std::vector<Offset> Offsets::of(std::span<const Value> values) const {
  std::vector<Offset> all;
  for (const Value value : values) all.push_back(of(value));
  return all;
}

}  // namespace pullback::compiler
