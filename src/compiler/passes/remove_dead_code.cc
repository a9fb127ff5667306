#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

class Liveness {
 public:
  explicit Liveness(const Task& task) : definitions_(find_definitions(task)) {
    link(task.body, nullptr);
    walk(task.body, [&](const Instruction& instruction) {
      const Op op = instruction.op;
      if (is_write(op) || op == Op::Keep || op == Op::Report || op == Op::Meet) mark(instruction);
    });
    while (!pending_.empty()) {
      const Value value = pending_.back();
      pending_.pop_back();
      trace(value);
    }
  }

  void sweep(Block& block) const {
    std::vector<Instruction> kept;
    for (Instruction& instruction : block.instructions) {
      if (!instructions_.contains(&instruction)) continue;
      for (Block& region : instruction.regions) sweep(region);
      if (instruction.op == Op::If || instruction.op == Op::Loop || instruction.op == Op::Atomic) prune(instruction);
      kept.push_back(std::move(instruction));
    }
    block.instructions = std::move(kept);
  }

 private:
  void link(const Block& block, const Instruction* owner) {
    for (const Instruction& instruction : block.instructions) {
      if (owner != nullptr) owners_[&instruction] = owner;
      if (instruction.op == Op::Push) pushes_[instruction.immediate] = &instruction;
      for (const Block& region : instruction.regions) link(region, &instruction);
      if (instruction.regions.empty()) continue;
      for (size_t i = 0; i < instruction.results.size(); ++i) {
        positions_[instruction.results[i]] = i;
        if (instruction.op == Op::Loop) positions_[instruction.regions[0].arguments[i + 1]] = i;
      }
    }
  }

  void mark(Value value) {
    if (!std::exchange(values_[value], true)) pending_.push_back(value);
  }

  void mark(const Instruction& instruction) {
    if (!instructions_.insert(&instruction).second) return;
    if (instruction.op == Op::Loop) {
      for (const Value control : {instruction.operands[0], instruction.operands[1], instruction.regions[0].yields[0]}) {
        mark(control);
      }
    } else {
      for (const Value operand : instruction.operands) mark(operand);
    }
    if (instruction.op == Op::Pop) mark(*pushes_.at(instruction.immediate));
    if (const auto owner = owners_.find(&instruction); owner != owners_.end()) mark(*owner->second);
  }

  void trace(Value value) {
    const Instruction* definition = definitions_.at(value);
    if (definition == nullptr) return;
    mark(*definition);
    if (definition->op == Op::If) {
      for (const Block& arm : definition->regions) mark(arm.yields[positions_.at(value)]);
    } else if (definition->op == Op::Loop) {
      const Block& body = definition->regions[0];
      if (value == body.arguments[0]) return;
      const size_t carried = positions_.at(value);
      for (const Value link :
           {definition->results[carried], definition->initial()[carried], body.yields[carried + 1]}) {
        mark(link);
      }
    }
  }

  // Drops the dead results, with the entries that run parallel to them at the end of other lists.
  void prune(Instruction& instruction) const {
    const std::vector<Value> results = instruction.results;
    const auto filter = [&](std::vector<Value>& list) {
      const size_t first = list.size() - results.size();
      size_t next = first;
      for (size_t i = 0; i < results.size(); ++i) {
        if (values_.at(results[i])) list[next++] = list[first + i];
      }
      list.resize(next);
    };
    filter(instruction.results);
    for (Block& region : instruction.regions) filter(region.yields);
    if (instruction.op == Op::Loop) {
      filter(instruction.operands);
      filter(instruction.regions[0].arguments);
    }
  }

  ValueMap<const Instruction*> definitions_;
  std::unordered_map<const Instruction*, const Instruction*> owners_;
  std::unordered_map<uint64_t, const Instruction*> pushes_;
  std::unordered_set<const Instruction*> instructions_;
  ValueMap<size_t> positions_;  // Among a branch's results, or among what a loop carries.
  ValueMap<bool> values_;
  std::vector<Value> pending_;
};

}  // namespace

void remove_dead_code(Task& task) { Liveness(task).sweep(task.body); }

}  // namespace pullback::compiler
