#include "compiler/ir/subroutine.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

namespace pullback::compiler {
namespace {

template <class Visit>
void for_each_value(Block& block, const Visit& visit) {
  std::ranges::for_each(block.arguments, visit);
  for (Instruction& instruction : block.instructions) {
    std::ranges::for_each(instruction.operands, visit);
    for (Block& region : instruction.regions) for_each_value(region, visit);
    std::ranges::for_each(instruction.results, visit);
  }
  std::ranges::for_each(block.yields, visit);
}

}  // namespace

Subroutine::Subroutine(const Task& kernel, int32_t first_id, Block body, std::span<const Value> inputs)
    : task_{.body = std::move(body), .value_count = kernel.value_count - first_id}, input_count_(inputs.size()) {
  for (const Value input : inputs) sources_.push_back({.value = input});
  std::vector<Value> captures;
  const auto capture = [&](Type type, Source source) {
    sources_.push_back(source);
    return captures.emplace_back(task_.new_value(type));
  };

  std::unordered_map<int32_t, Value> values;
  for_each_value(task_.body, [&](Value& value) {
    if (value.id >= first_id) {
      value.id -= first_id;
      return;
    }
    Value& argument = values[value.id];
    if (!argument) argument = capture(value.type, {.value = value});
    value = argument;
  });

  // It works on copies of the kernel's variables, so that a derivative can follow a value through one.
  Block entry;
  Emitter head(task_, entry);
  std::unordered_map<int32_t, Variable> copies;
  std::map<int32_t, Variable> assigned;
  walk(task_.body, [&](Instruction& instruction) {
    if (instruction.op != Op::Get && instruction.op != Op::Set) return;
    const Variable variable = variable_of(instruction);
    int32_t id = variable.id - first_id;
    if (id < 0) {
      const auto [copy, is_new] = copies.try_emplace(variable.id);
      if (is_new) copy->second = head.declare(capture(variable.type, {.variable = variable}));
      if (instruction.op == Op::Set) assigned[variable.id] = variable;
      id = copy->second.id;
    }
    instruction.immediate = static_cast<uint64_t>(id);
  });
  task_.body.insert(0, std::move(entry));
  task_.body.arguments.insert(task_.body.arguments.end(), captures.begin(), captures.end());

  std::vector<Value> on_exit;
  for (const auto& [id, variable] : assigned) {
    assigned_.push_back(variable);
    on_exit.push_back(Emitter(task_, task_.body).get(copies.at(id)));
  }
  put(kVariables, on_exit);
  set_results(std::exchange(task_.body.yields, {}));
}

std::vector<Value> Subroutine::take(int32_t buffer) {
  const auto hands_out = [&](const Instruction& each) { return each.op == Op::Store && each.place.buffer == buffer; };
  std::vector<Value> values;
  for (const Instruction& instruction : task_.body.instructions) {
    if (hands_out(instruction)) values.push_back(instruction.operands.back());
  }
  std::erase_if(task_.body.instructions, hands_out);
  return values;
}

void Subroutine::put(int32_t buffer, std::span<const Value> values) {
  Emitter emitter(task_, task_.body);
  int32_t component = 0;
  for (const Value value : values) emitter.store({buffer, component++}, {}, value);
}

std::vector<Value> Subroutine::take_results() { return take(kResults); }

void Subroutine::set_results(std::span<const Value> results) { put(kResults, results); }

std::vector<Value> Subroutine::paste(Emitter& emitter) && {
  ValueMap<Value> names;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const auto& [value, variable] = sources_[i];
    names[task_.body.arguments[i]] = value ? value : emitter.get(variable);
  }
  for_each_value(task_.body, [&](Value& value) {
    if (!names.at(value)) names[value] = emitter.task().new_value(value.type);
    value = names.at(value);
  });
  const std::vector<Value> on_exit = take(kVariables);
  std::vector<Value> results = take_results();
  for (Instruction& instruction : task_.body.instructions) emitter.append(std::move(instruction));
  for (size_t i = 0; i < assigned_.size(); ++i) emitter.set(assigned_[i], on_exit[i]);
  return results;
}

}  // namespace pullback::compiler
