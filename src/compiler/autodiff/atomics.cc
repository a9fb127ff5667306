#include "compiler/autodiff/atomics.h"

#include "compiler/analysis/sharing.h"
#include "compiler/autodiff/activity.h"
#include "compiler/ir/emitter.h"

namespace pullback::compiler {
namespace {

bool needs_expanding(const Signature& signature, const Instruction& instruction) {
  return instruction.op == Op::Atomic && instruction.combine != Op::Add && is_differentiable(signature, instruction);
}

}  // namespace

bool normalise_atomics(const Signature& signature, Task& task) {
  bool found = false;
  {
    const Accesses accesses(task);
    const std::vector<Sharing> sharing = find_sharing(task, accesses);
    for (const Access& access : accesses.all()) {
      const Instruction& instruction = *access.instruction;
      const bool is_shared = sharing[access.number] != Sharing::Owned;
      // The old value of a shared element depends on the order of iterations, and so does its derivative.
      const bool shows_order = is_shared && !instruction.results.empty() && is_differentiable(signature, instruction);
      if (!needs_expanding(signature, instruction) && !shows_order) continue;
      found = true;
      task.ordered = task.ordered || is_shared;
    }
  }
  rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
    if (!needs_expanding(signature, instruction)) return emitter.append(std::move(instruction));
    const Value value = instruction.operands.back();
    const std::span<const Value> indices = instruction.indices();
    const Value old = instruction.results.empty() ? task.new_value(value.type) : instruction.result();
    emitter.emit({.op = Op::Load,
                  .results = {old},
                  .operands = {indices.begin(), indices.end()},
                  .place = instruction.place,
                  .combine = instruction.combine == Op::Mul ? Op::Add : instruction.combine});
    if (instruction.combine == Op::Mul) {
      return emitter.store(instruction.place, indices, emitter.apply(Op::Mul, value, old));
    }
    const Value wins =
        instruction.combine == Op::Min ? emitter.apply(Op::Lt, value, old) : emitter.apply(Op::Lt, old, value);
    emitter.when(wins, [&] {
      emitter.emit({.op = Op::Store,
                    .operands = instruction.operands,
                    .place = instruction.place,
                    .combine = instruction.combine});
    });
  });
  return found;
}

}  // namespace pullback::compiler
