#include "compiler/autodiff/tangent.h"

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/atomics.h"
#include "compiler/autodiff/rules.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

class TangentWriter {
 public:
  TangentWriter(const Signature& signature, Task& task)
      : signature_(signature), task_(task), varied_(find_varied(signature, task)) {}

  void extend(Block& block) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      if (!instruction.regions.empty()) return extend_control(emitter, instruction);
      emitter.append(instruction);
      if (is_access(instruction.op)) {
        if (is_differentiable(signature_, instruction)) extend_access(emitter, instruction);
      } else if (instruction.op != Op::Report && varied_.at(instruction.result())) {
        extend_arithmetic(emitter, instruction);
      }
    });
  }

 private:
  Value tangent(Emitter& emitter, Value value) const {
    return varied_.at(value) ? emitter.get(tangents_.at(value)) : emitter.number(value.type, 0);
  }

  void extend_arithmetic(Emitter& emitter, const Instruction& instruction) {
    const Value result = instruction.result();
    Site site{.input = [&](size_t i) { return Term{&emitter, instruction.operands[i]}; },
              .output = [&] { return Term{&emitter, result}; }};
    Value sum = emitter.number(result.type, 0);
    for (site.operand = 0; site.operand < instruction.operands.size(); ++site.operand) {
      const Value operand = instruction.operands[site.operand];
      if (!varied_.at(operand)) continue;
      site.seed = {&emitter, emitter.cast(tangent(emitter, operand), result.type)};
      sum = emitter.apply(Op::Add, sum, find_rule(instruction.op)->apply(site).value);
    }
    tangents_[result] = emitter.declare(sum);
  }

  void extend_access(Emitter& emitter, const Instruction& access) {
    Instruction twin{.op = access.op, .operands = access.operands, .place = access.place.on(Plane::Dual)};
    if (access.op != Op::Load) twin.operands.back() = tangent(emitter, access.operands.back());
    if (access.results.empty()) return emitter.emit(std::move(twin));
    tangents_[access.result()] = emitter.declare(emitter.emit(access.result().type, std::move(twin)));
  }

  // A result's variable is also that of the carried value between trips.
  void extend_control(Emitter& emitter, Instruction& owner) {
    const size_t skipped = owner.op == Op::Loop ? 1 : 0;
    std::vector<size_t> varied;
    for (size_t i = 0; i < owner.results.size(); ++i) {
      const Value result = owner.results[i];
      if (!varied_.at(result)) continue;
      varied.push_back(i);
      tangents_[result] =
          emitter.declare(owner.op == Op::Loop ? tangent(emitter, owner.initial()[i]) : emitter.number(result.type, 0));
      if (owner.op == Op::Loop) tangents_[owner.regions[0].arguments[i + 1]] = tangents_.at(result);
    }
    for (Block& region : owner.regions) {
      extend(region);
      Emitter tail(task_, region);
      std::vector<Value> yielded;
      yielded.reserve(varied.size());
      for (const size_t i : varied) yielded.push_back(tangent(tail, region.yields[i + skipped]));
      for (size_t k = 0; k < varied.size(); ++k) tail.set(tangents_.at(owner.results[varied[k]]), yielded[k]);
    }
    emitter.append(std::move(owner));
  }

  const Signature& signature_;
  Task& task_;
  ValueMap<bool> varied_;
  ValueMap<Variable> tangents_;
};

}  // namespace

Task with_tangents(const Signature& signature, Task task) {
  normalise_atomics(signature, task);
  TangentWriter(signature, task).extend(task.body);
  clean_up(signature, task);
  return task;
}

}  // namespace pullback::compiler
