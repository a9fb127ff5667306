#include "compiler/analysis/sources.h"

#include <utility>

namespace pullback::compiler {
namespace {

// The index stands for all that decides how many trips there are.
void link_loop(const Instruction& loop, ValueMap<std::vector<Value>>& users) {
  const Block& body = loop.regions[0];
  for (const Value control : {loop.operands[0], loop.operands[1], body.yields[0]})
    users[control].push_back(body.arguments[0]);
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const Value carried = body.arguments[i + 1];
    for (const Value input : {loop.initial()[i], body.yields[i + 1], body.arguments[0]})
      users[input].push_back(carried);
    users[carried].push_back(loop.results[i]);
  }
}

}  // namespace

Dependences::Dependences(const Signature& signature, const Task& task, const Accesses& accesses) {
  std::vector<std::pair<Value, Sources>> pending;
  pending.reserve(task.axes.size());
  for (size_t axis = 0; axis < task.axes.size(); ++axis) pending.emplace_back(task.body.arguments[axis], 1 << axis);
  ValueMap<std::vector<Value>> users;
  walk(task.body, [&](const Instruction& instruction) {
    if (instruction.op == Op::Loop) return link_loop(instruction, users);
    for (size_t i = 0; i < instruction.results.size(); ++i) {
      const Value result = instruction.results[i];
      for (const Value operand : instruction.operands) users[operand].push_back(result);
      for (const Block& arm : instruction.regions) users[arm.yields[i]].push_back(result);
      if (instruction.op == Op::Atomic) pending.emplace_back(result, kOrder);
      if (is_access(instruction.op)) pending.emplace_back(result, kData);
      if (is_access(instruction.op) && accesses.is_written(instruction.place)) pending.emplace_back(result, kAllAxes);
      if (instruction.op == Op::Param && std::cmp_equal(instruction.immediate, signature.seed_parameter))
        pending.emplace_back(result, kData);
    }
  });
  while (!pending.empty()) {
    const auto [value, sources] = pending.back();
    pending.pop_back();
    if ((sources & ~sources_[value]) == 0) continue;
    sources_[value] |= sources;
    for (const Value user : users.at(value)) pending.emplace_back(user, sources_[value]);
  }
}

Sources Dependences::of_address(const Access& access) const {
  Sources sources = 0;
  for (const Value index : access.instruction->indices()) sources |= of(index);
  return sources;
}

Sources Dependences::of_control(const Access& access) const {
  Sources sources = 0;
  for (const auto& [branch, arm] : access.arms) sources |= of(branch->operands[0]);
  for (const Instruction* loop : access.loops) sources |= of(loop->regions[0].arguments[0]);
  return sources;
}

}  // namespace pullback::compiler
