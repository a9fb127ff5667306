#include <map>

#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

class Promoter {
 public:
  explicit Promoter(Task& task) : task_(task) {
    int64_t step = 0;
    walk(task.body, [&](const Instruction& instruction) {
      ++step;
      if (instruction.op == Op::Get) last_read_[variable_of(instruction)] = step;
    });
  }

  void promote(Block& block) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      ++step_;
      substitution_.apply(instruction.operands);
      switch (instruction.op) {
        case Op::Set: current_[variable_of(instruction)] = instruction.operands[0]; return;
        case Op::Get: return substitution_.replace(instruction.result(), read(emitter, variable_of(instruction)));
        case Op::If: promote_branch(instruction); break;
        case Op::Loop: promote_loop(instruction); break;
        case Op::Parallel: promote(instruction.regions[0]); break;
        default: break;
      }
      emitter.append(std::move(instruction));
    });
    substitution_.apply(block.yields);
  }

 private:
  struct Assigned {
    Variable variable;
    Value before;
  };

  Value read(Emitter& emitter, Variable variable) { return or_undefined(emitter, current_[variable], variable.type); }

  static Value or_undefined(Emitter& emitter, Value value, Type type) {
    return value ? value : emitter.emit(type, {.op = Op::Undef});
  }

  std::vector<Assigned> assigned_in(const Instruction& owner) const {
    std::map<int32_t, Variable> variables;
    for (const Block& region : owner.regions) {
      walk(region, [&](const Instruction& instruction) {
        if (instruction.op != Op::Set) return;
        const Variable variable = variable_of(instruction);
        if (last_read_.at(variable) != 0) variables[variable.id] = variable;
      });
    }
    std::vector<Assigned> assigned;
    assigned.reserve(variables.size());
    for (const auto& [id, variable] : variables) assigned.push_back({variable, current_.at(variable)});
    return assigned;
  }

  void promote_branch(Instruction& branch) {
    const std::vector<Assigned> assigned = assigned_in(branch);
    std::vector<Value> after[2];
    for (int arm = 0; arm < 2; ++arm) {
      promote(branch.regions[arm]);
      for (const auto& [variable, before] : assigned) after[arm].push_back(std::exchange(current_[variable], before));
    }
    for (size_t i = 0; i < assigned.size(); ++i) {
      const auto [variable, before] = assigned[i];
      if (!before && last_read_.at(variable) <= step_) continue;
      for (int arm = 0; arm < 2; ++arm) {
        Emitter emitter(task_, branch.regions[arm]);
        branch.regions[arm].yields.push_back(or_undefined(emitter, after[arm][i], variable.type));
      }
      current_[variable] = branch.results.emplace_back(task_.new_value(variable.type));
    }
  }

  // A variable that has no value before the loop belongs to its body.
  void promote_loop(Instruction& loop) {
    std::vector<Assigned> carried = assigned_in(loop);
    std::erase_if(carried, [](const Assigned& assigned) { return !assigned.before; });
    Block& body = loop.regions[0];
    for (const auto& [variable, before] : carried) {
      loop.operands.push_back(before);
      current_[variable] = body.arguments.emplace_back(task_.new_value(variable.type));
    }
    promote(body);
    for (const auto& [variable, before] : carried) {
      body.yields.push_back(current_[variable]);
      current_[variable] = loop.results.emplace_back(task_.new_value(variable.type));
    }
  }

  Task& task_;
  int64_t step_ = 0;
  ValueMap<int64_t> last_read_;
  ValueMap<Value> current_;
  Substitution substitution_;
};

}  // namespace

void promote_variables(Task& task) { Promoter(task).promote(task.body); }

}  // namespace pullback::compiler
