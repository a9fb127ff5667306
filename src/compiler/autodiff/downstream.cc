#include "compiler/autodiff/downstream.h"

#include <algorithm>
#include <set>

#include "compiler/autodiff/activity.h"
#include "compiler/library/marks.h"

namespace pullback::compiler {
namespace {

Roles roles_of_result(const Instruction& mark, int result) {
  const int n = library::size_of_mark(mark);
  if (library::kind_of_mark(mark) == library::Decomposition::Kind::Polar) return {0b111, true, true};
  const bool left = result < n * n;
  const bool right = result >= n * n + n;
  return {static_cast<uint8_t>(1 << result % n), left, right};
}

}  // namespace

Downstream::Downstream(const Task& task, const ValueMap<bool>& is_source) : definitions_(find_definitions(task)) {
  std::set<int> written;
  walk(task.body, [&](const Instruction& instruction) {
    if (is_write(instruction.op)) written.insert(instruction.place.buffer);
  });
  const auto can_repeat = [&](const Instruction& each) {
    if (each.op == Op::Load) return !written.contains(each.place.buffer);
    if (is_pure(each.op)) return !is_variation(each);
    return !each.regions.empty() || each.op == Op::Report || each.op == Op::Doubt;
  };
  ValueMap<bool> is_end;
  std::vector<const Instruction*> factors;
  int place = 0;
  walk(task.body, [&](const Instruction& instruction) {
    const Op op = instruction.op;
    if (op == Op::Loop) {
      walk(instruction.regions[0], [&](const Instruction& inner) {
        if (!can_repeat(inner)) sealed_.insert(&instruction);
      });
    }
    for (const Value result : instruction.results) {
      places_[result] = ++place;
      is_end[result] = op == Op::Decomposed || op == Op::Rough || is_variation(instruction) || is_sealed(instruction);
    }
    if (op == Op::Factor && is_source.at(instruction.operands[1])) factors.push_back(&instruction);
  });
  ValueMap<std::vector<Value>> dependents = find_dependents(task);
  for (Value value{0}; value.id < task.value_count; ++value.id)
    std::erase_if(dependents[value], [&](Value user) { return !is_float(user.type) || is_end.at(user); });
  for (const Instruction* factor : factors) spread(dependents, *factor);
}

void Downstream::spread(const ValueMap<std::vector<Value>>& dependents, const Instruction& factor) {
  const Value mark = factor.operands[1];
  const Roles added = roles_of_result(definition(mark), static_cast<int>(factor.immediate));
  std::unordered_map<int32_t, Roles>& known = roles_[mark.id];
  for (std::vector<Value> pending = factor.results; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    Roles& roles = known[value.id];
    const Roles joined{static_cast<uint8_t>(roles.indices | added.indices), roles.left || added.left,
                       roles.right || added.right};
    if (std::exchange(roles, joined) == joined) continue;
    contains_[value] = true;
    std::ranges::copy(dependents.at(value), std::back_inserter(pending));
  }
}

bool Downstream::has_result_of(const Instruction& instruction) const {
  return std::ranges::any_of(instruction.results, [&](Value result) { return contains(result); });
}

bool Downstream::is_variation(const Instruction& instruction) const {
  if (instruction.op != Op::Graft) return false;
  return is_constant(instruction.operands[0]) && definition(instruction.operands[0]).immediate == 0;
}

Roles Downstream::roles(Value mark, Value value) const {
  const std::unordered_map<int32_t, Roles>& known = roles_.at(mark.id);
  const auto found = known.find(value.id);
  return found == known.end() ? Roles{} : found->second;
}

}  // namespace pullback::compiler
