#include "compiler/autodiff/boundaries.h"

#include <algorithm>

#include "compiler/autodiff/activity.h"
#include "compiler/ir/emitter.h"

namespace pullback::compiler {

void track_parameters(Kernel& kernel, std::span<const int> parameters) {
  Signature& signature = kernel.signature;
  const auto first_local = static_cast<int>(signature.buffers.size());
  for (const int parameter : parameters)
    signature.buffers[signature.add_local(signature.parameters[parameter])].has_gradient = true;
  for (Task& task : kernel.tasks) {
    rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
      const auto tracked = std::ranges::find(parameters, static_cast<int>(instruction.immediate));
      if (instruction.op != Op::Param || tracked == parameters.end()) return emitter.append(std::move(instruction));
      const Value result = instruction.result();
      const Value plain = emitter.emit(result.type, {.op = Op::Param, .immediate = instruction.immediate});
      const Place local{.buffer = first_local + static_cast<int>(tracked - parameters.begin())};
      emitter.emit({.op = Op::Graft, .results = {result}, .operands = {plain, emitter.load(result.type, local, {})}});
    });
  }
  find_local_gradients(kernel);
}

void keep_only_cuts(Kernel& kernel, const std::vector<bool>& cutting) {
  auto next = cutting.begin();
  for (Task& task : kernel.tasks) {
    walk(task.body, [&](Instruction& instruction) {
      if (is_access(instruction.op) && !*next++) instruction.immediate = kPassesGradient;
    });
  }
}

}  // namespace pullback::compiler
