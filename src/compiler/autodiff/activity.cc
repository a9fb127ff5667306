#include "compiler/autodiff/activity.h"

#include <algorithm>
#include <utility>

#include "compiler/autodiff/rules.h"

namespace pullback::compiler {

bool is_differentiable(const Signature& signature, const Instruction& access) {
  return access.place.plane == Plane::Primal && signature.buffers[access.place.buffer].has_gradient &&
         access.immediate != kPassesGradient;
}

ValueMap<std::vector<Value>> find_dependents(const Task& task) {
  ValueMap<std::vector<Value>> dependents;
  walk(task.body, [&](const Instruction& instruction) {
    const std::vector<Value>& results = instruction.results;
    if (instruction.op == Op::If) {
      for (const Block& arm : instruction.regions) {
        for (size_t i = 0; i < results.size(); ++i) dependents[arm.yields[i]].push_back(results[i]);
      }
    } else if (instruction.op == Op::Loop) {
      const Block& body = instruction.regions[0];
      for (size_t i = 0; i < results.size(); ++i) {
        dependents[instruction.initial()[i]].push_back(results[i]);
        dependents[body.yields[i + 1]].push_back(results[i]);
        dependents[results[i]].push_back(body.arguments[i + 1]);
      }
    } else if (find_rule(instruction.op) != nullptr || instruction.op == Op::Decomposed ||
               instruction.op == Op::Factor) {
      for (const Value operand : instruction.operands) dependents[operand].push_back(results[0]);
    }
  });
  return dependents;
}

ValueMap<bool> follow(const ValueMap<std::vector<Value>>& dependents, std::vector<Value> pending) {
  ValueMap<bool> varied;
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!is_float(value.type) || std::exchange(varied[value], true)) continue;
    pending.insert(pending.end(), dependents.at(value).begin(), dependents.at(value).end());
  }
  return varied;
}

ValueMap<bool> find_varied(const Signature& signature, const Task& task) {
  std::vector<Value> sources;
  walk(task.body, [&](const Instruction& instruction) {
    // Even a constant that may have been stored decides whether a gradient goes on.
    if (instruction.op == Op::Lost) sources.push_back(instruction.result());
    if (!is_access(instruction.op) || !is_differentiable(signature, instruction)) return;
    sources.insert(sources.end(), instruction.results.begin(), instruction.results.end());
  });
  return follow(find_dependents(task), std::move(sources));
}

void find_local_gradients(Kernel& kernel) {
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Task& task : kernel.tasks) {
      const ValueMap<bool> varied = find_varied(kernel.signature, task);
      walk(task.body, [&](const Instruction& instruction) {
        if (!is_write(instruction.op)) return;
        Buffer& buffer = kernel.signature.buffers[instruction.place.buffer];
        if (buffer.is_local && !buffer.has_gradient && varied.at(instruction.operands.back())) {
          buffer.has_gradient = changed = true;
        }
      });
    }
  }
}

}  // namespace pullback::compiler
