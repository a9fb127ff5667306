#include "compiler/analysis/uses.h"

#include <algorithm>
#include <array>
#include <utility>

namespace pullback::compiler {
namespace {

// How many values are looked at to find that one choice needs the other.
constexpr int kStepsPerChoice = 32;

bool needs(const ValueMap<const Instruction*>& definitions, Value user, Value value, int& budget) {
  if (user == value) return true;
  const Instruction* definition = definitions.at(user);
  if (definition == nullptr || --budget < 0) return false;
  const auto needs_it = [&](Value input) { return needs(definitions, input, value, budget); };
  const std::vector<Value>& operands = definition->operands;
  if (definition->op == Op::If) {
    const auto result = std::ranges::find(definition->results, user) - definition->results.begin();
    return std::ranges::all_of(definition->regions, [&](const Block& arm) { return needs_it(arm.yields[result]); });
  }
  if (definition->op == Op::Select) return needs_it(operands[1]) && needs_it(operands[2]);
  return is_arithmetic(definition->op) && !short_circuits(*definition) && std::ranges::any_of(operands, needs_it);
}

// Of two choices, the one that the other is computed from, as in a sum under a condition. Empty if there is none.
Value common_to(const ValueMap<const Instruction*>& definitions, Value a, Value b) {
  if (int budget = kStepsPerChoice; needs(definitions, a, b, budget)) return b;
  int budget = kStepsPerChoice;
  return needs(definitions, b, a, budget) ? a : Value{};
}

}  // namespace

bool has_effects(const Instruction& instruction) {
  return is_write(instruction.op) || instruction.op == Op::Report || instruction.op == Op::Meet ||
         std::ranges::any_of(instruction.regions,
                             [](const Block& region) { return std::ranges::any_of(region.instructions, has_effects); });
}

bool short_circuits(const Instruction& instruction) {
  return (instruction.op == Op::And || instruction.op == Op::Or) && instruction.result().type == Type::Bool;
}

// All links hold at first, so that a sum which goes round a loop is sure if its result is.
Uses::Uses(const Task& task) : definitions_(find_definitions(task)) {
  visit(task.body, 0);
  std::vector<Value> unsure;
  for (Value value{0}; value.id < task.value_count; ++value.id) {
    if (!is_sure(value)) unsure.push_back(value);
  }
  while (!unsure.empty()) {
    const Value user = unsure.back();
    unsure.pop_back();
    for (const size_t number : inputs_.at(user)) {
      auto& [value, holds] = links_[number];
      if (std::exchange(holds, false) && --sure_uses_[value] == 0) unsure.push_back(value);
    }
  }
}

ValueMap<bool> Uses::reach(std::vector<Value> sources) const {
  ValueMap<bool> reached;
  while (!sources.empty()) {
    const Value value = sources.back();
    sources.pop_back();
    if (std::exchange(reached[value], true) || is_sure(value)) continue;
    sources.insert(sources.end(), users_.at(value).begin(), users_.at(value).end());
  }
  return reached;
}

void Uses::link(Value value, int stretch, std::span<const Value> users) {
  for (const Value user : users) users_[value].push_back(user);
  if (stretch != stretches_.at(value)) return;
  ++sure_uses_[value];
  for (const Value user : users) inputs_[user].push_back(links_.size());
  links_.push_back({value});
}

void Uses::visit(const Block& block, int stretch) {
  for (const Value argument : block.arguments) stretches_[argument] = stretch;
  for (const Instruction& instruction : block.instructions) {
    for (const Value result : instruction.results) stretches_[result] = stretch;
    if (instruction.op == Op::If) {
      visit_branch(instruction, stretch);
    } else if (!instruction.regions.empty()) {
      visit_loop(instruction, stretch);
    } else if (has_effects(instruction)) {
      for (const Value operand : instruction.operands) link(operand, stretch);
    } else {
      for (size_t i = 0; i < instruction.operands.size(); ++i) {
        const bool may_be_dropped = instruction.op == Op::Select ? i != 0 : short_circuits(instruction);
        link(instruction.operands[i], may_be_dropped ? kSometimes : stretch, instruction.results);
      }
      if (instruction.op != Op::Select) continue;
      if (const Value common = common_to(definitions_, instruction.operands[1], instruction.operands[2]))
        link(common, stretch, instruction.results);
    }
  }
}

void Uses::visit_branch(const Instruction& branch, int stretch) {
  if (has_effects(branch)) link(branch.operands[0], stretch);
  for (const Value result : branch.results) link(branch.operands[0], stretch, std::array{result});
  for (const Block& arm : branch.regions) {
    const int own = ++stretch_count_;
    visit(arm, own);
    for (size_t i = 0; i < arm.yields.size(); ++i) link(arm.yields[i], own, std::array{branch.results[i]});
  }
  for (size_t i = 0; i < branch.results.size(); ++i) {
    if (const Value common = common_to(definitions_, branch.regions[0].yields[i], branch.regions[1].yields[i]))
      link(common, stretch, std::array{branch.results[i]});
  }
}

// What a loop carries goes either into a trip or out as a result, so both must be sure.
void Uses::visit_loop(const Instruction& loop, int stretch) {
  const Block& body = loop.regions[0];
  const size_t bounds = loop.operands.size() - loop.results.size();
  for (const Value bound : std::span(loop.operands).first(bounds)) link(bound, stretch);
  const int own = surely_runs(loop) ? stretch : ++stretch_count_;
  visit(body, own);
  if (loop.op == Op::Loop) link(body.yields[0], own);
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const std::array users = {body.arguments[i + 1], loop.results[i]};
    link(loop.initial()[i], stretch, users);
    link(body.yields[i + 1], own, users);
  }
}

bool Uses::surely_runs(const Instruction& loop) const {
  for (size_t i = 0; i < loop.operands.size() - loop.results.size(); i += 2) {
    const Instruction& begin = *definitions_.at(loop.operands[i]);
    const Instruction& end = *definitions_.at(loop.operands[i + 1]);
    if (begin.op != Op::Const || end.op != Op::Const ||
        Scalar{begin.immediate}.as_int() >= Scalar{end.immediate}.as_int()) {
      return false;
    }
  }
  return true;
}

}  // namespace pullback::compiler
