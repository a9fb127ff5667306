#include "runtime/programs/flows.h"

#include <algorithm>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/float_bits.h"

namespace pullback::runtime {

using compiler::Access;
using compiler::Instruction;
using compiler::Value;

Flows::Flows(std::unique_ptr<Runnable> lowered)
    : lowered_(std::move(lowered)),
      dependents_(find_dependents(lowered_->analysed().task)),
      varied_(find_varied(lowered_->analysed().signature, lowered_->analysed().task)),
      coverages_(accesses().size()) {
  const compiler::AnalysedTask& analysed = lowered_->analysed();
  for (const auto [source, write] : find_bit_flows(analysed.task, varied_))
    bit_flows_.emplace_back(analysed.accesses.of(*write).number, source->position);
}

bool Flows::fills_box(const Access& access) {
  std::optional<Coverage>& coverage = coverages_[access.number];
  if (!coverage) coverage.emplace(access, lowered_->analysed().task);
  return coverage->fills(box_of(access));
}

std::vector<int> Flows::writes_of(const compiler::ValueMap<bool>& values) const {
  std::vector<int> writes;
  for (const Access& access : accesses()) {
    if (access.writes() && values.at(access.instruction->operands.back())) writes.push_back(access.number);
  }
  return writes;
}

const std::vector<int>& Flows::derivatives_of(const Access& load) {
  const auto [entry, is_new] = derivatives_.try_emplace(load.number);
  if (!is_new) return entry->second;
  if (is_float(load.instruction->result().type))
    return entry->second = writes_of(follow(dependents_, load.instruction->results));
  const compiler::AnalysedTask& analysed = lowered_->analysed();
  for (const compiler::BitFlow flow : find_bit_flows(analysed.task, *load.instruction))
    entry->second.push_back(analysed.accesses.of(*flow.write).number);
  return entry->second;
}

const std::vector<int>& Flows::derivatives_of_parameter(int parameter) {
  const auto [entry, is_new] = parameter_derivatives_.try_emplace(parameter);
  if (!is_new) return entry->second;
  std::vector<Value> sources;
  walk(lowered_->analysed().task.body, [&](const Instruction& leaf) {
    if (leaf.op == compiler::Op::Param && std::cmp_equal(leaf.immediate, parameter)) sources.push_back(leaf.result());
  });
  return entry->second = writes_of(follow(dependents_, std::move(sources)));
}

const std::vector<const Instruction*>& Flows::dead_ends_of(const Access& load) {
  const auto [entry, is_new] = dead_ends_.try_emplace(load.number);
  if (!is_new) return entry->second;
  const compiler::ValueMap<bool> reached = follow(dependents_, load.instruction->results);
  walk(lowered_->analysed().task.body, [&](const Instruction& user) {
    if (is_arithmetic(user.op) && !reached.at(user.result()) &&
        std::ranges::any_of(user.operands, [&](Value operand) { return reached.at(operand); }))
      entry->second.push_back(&user);
  });
  return entry->second;
}

const std::vector<int>& Flows::uses_of(const Access& load) {
  const auto [entry, is_new] = uses_.try_emplace(load.number);
  if (!is_new) return entry->second;
  if (!users_) {
    Graph& users = users_.emplace(dependents_);
    walk(lowered_->analysed().task.body, [&](const Instruction& user) {
      for (const Value operand : user.operands) std::ranges::copy(user.results, std::back_inserter(users[operand]));
    });
  }
  compiler::ValueMap<bool> reached;
  for (std::vector<Value> pending = load.instruction->results; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (!std::exchange(reached[value], true)) std::ranges::copy(users_->at(value), std::back_inserter(pending));
  }
  return entry->second = writes_of(reached);
}

}  // namespace pullback::runtime
