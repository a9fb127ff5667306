#include "compiler/autodiff/prepare.h"

#include <algorithm>

#include "compiler/analysis/accesses.h"
#include "compiler/autodiff/atomics.h"
#include "compiler/autodiff/decompositions.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

// Puts a `Keep` after the definition of each value. Slots outside loops are fixed. Each trip of a loop claims its
// slots from a counter whether or not it uses them all, so that lanes that branch apart still agree on the slot.
class KeepInserter {
 public:
  KeepInserter(Task& task, std::span<const Value> values) : task_(task) {
    for (const Value value : values) {
      wanted_[value] = true;
      task.slot_size = std::max({task.slot_size, size_of(value.type), 4});
    }
  }

  // Gives each `Keep` its value's id as its `immediate`, which `reverse` copies to the `Restore`.
  void run() {
    Block prologue;
    Emitter emitter(task_, prologue);
    next_slot_ = emitter.declare(emitter.number(Type::I32, 0));
    insert_in_trip(task_.body);
    task_.body.insert(0, std::move(prologue));
  }

 private:
  void insert_in_trip(Block& body) {
    Block prologue;
    Emitter emitter(task_, prologue);
    const Value first_slot = emitter.get(next_slot_);
    int count = 0;
    insert(body, first_slot, count);
    if (count == 0) return;
    emitter.set(next_slot_, emitter.apply(Op::Add, first_slot, emitter.number(Type::I32, count)));
    body.insert(0, std::move(prologue));
  }

  void insert(Block& block, Value first_slot, int& count) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      for (Block& region : instruction.regions) {
        if (instruction.op == Op::Loop) insert_in_trip(region);
        if (instruction.op == Op::If) insert(region, first_slot, count);
      }
      if (!is_access(instruction.op) || instruction.results.empty() || !wanted_.at(instruction.result())) {
        return emitter.append(std::move(instruction));
      }
      const Value fresh = task_.new_value(instruction.result().type);
      const Value kept = std::exchange(instruction.results[0], fresh);
      emitter.append(std::move(instruction));
      const Value slot = emitter.apply(Op::Add, first_slot, emitter.number(Type::I32, count++));
      emitter.emit(
          {.op = Op::Keep, .results = {kept}, .operands = {fresh, slot}, .immediate = static_cast<uint64_t>(kept.id)});
    });
  }

  Task& task_;
  ValueMap<bool> wanted_;
  Variable next_slot_;
};

Task with_keeps(const Signature& signature, Task task, std::span<const Value> values) {
  if (!values.empty()) KeepInserter(task, values).run();
  clean_up(signature, task);
  return task;
}

}  // namespace

std::vector<Value> find_unrepeatable(const Signature& signature, const Task& task) {
  const Accesses accesses(task);
  std::vector<Value> values;
  for (const Access& access : accesses.all()) {
    if (access.instruction->results.empty()) continue;
    const auto follows = [&](const Access& write) { return accesses.may_follow(access, write); };
    const bool overwritten = accesses.any_rival(access, Within::Iteration, kWrites, follows) ||
                             (task.ordered && accesses.may_meet_any(access, kWrites));
    if (overwritten || access.writes() || access.place().plane != Plane::Primal ||
        signature.buffers[access.place().buffer].is_borrowed) {
      values.push_back(access.instruction->result());
    }
  }
  return values;
}

TapedTask keep_needed(const Signature& signature, const Task& task, std::vector<Value>& values) {
  std::vector<StoreRule> rules;
  rules.reserve(signature.buffers.size());
  for (const Buffer& buffer : signature.buffers) rules.push_back(buffer.is_local ? StoreRule::Zero : StoreRule::Shadow);

  // A trial that keeps everything shows which of the values the reverse looks at.
  TapedTask taped{.task = with_keeps(signature, task, values)};
  taped.widest_reverse = reverse(signature, taped.task, rules);
  ValueMap<bool> needed;
  walk(taped.widest_reverse.body, [&](const Instruction& instruction) {
    if (instruction.op == Op::Restore) needed[Value{static_cast<int32_t>(instruction.immediate)}] = true;
  });
  if (std::erase_if(values, [&](Value value) { return !needed.at(value); }) != 0) {
    taped.task = with_keeps(signature, task, values);
    taped.widest_reverse = reverse(signature, taped.task, rules);
  }
  return taped;
}

TapedTask prepare_for_tape(const Signature& signature, const Task& plain) {
  Task task = plain;
  expand_decompositions(signature, task);
  const bool expanded = normalise_atomics(signature, task);
  std::vector<Value> values = find_unrepeatable(signature, task);
  TapedTask taped = keep_needed(signature, task, values);
  taped.same_as_plain = !expanded && values.empty();
  return taped;
}

}  // namespace pullback::compiler
