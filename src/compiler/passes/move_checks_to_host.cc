#include <algorithm>
#include <utility>

#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

bool is_check(const Signature& signature, const Instruction& branch) {
  if (branch.op != Op::If || !branch.results.empty() || !branch.regions[1].instructions.empty()) return false;
  const std::vector<Instruction>& arm = branch.regions[0].instructions;
  return arm.size() == 1 && arm[0].op == Op::Report && std::cmp_equal(arm[0].immediate, signature.fault_message);
}

bool only_checks(const Signature& signature, const Task& task) {
  const auto suits_host = [&](const Instruction& each) {
    return (is_pure(each.op) && each.op != Op::Undef && !is_approximate(each.op)) || is_check(signature, each);
  };
  return task.axes.empty() && !task.body.instructions.empty() &&
         std::ranges::all_of(task.body.instructions, suits_host);
}

void derive_checks(Signature& signature, const Task& task) {
  const auto derive = [&](Type type, Op op, std::vector<int> operands, Scalar constant = {}) {
    signature.derived.push_back({signature.add_parameter(type), op, std::move(operands), constant});
    return signature.derived.back().parameter;
  };
  const int zero = derive(Type::I32, Op::Const, {});
  ValueMap<int> parameters;
  for (const Instruction& step : task.body.instructions) {
    std::vector<int> operands;
    operands.reserve(step.operands.size());
    for (const Value operand : step.operands) operands.push_back(parameters.at(operand));
    if (step.op == Op::If) {
      const int token = parameters.at(step.regions[0].instructions[0].operands[0]);
      signature.fault_parameters.push_back(derive(Type::I32, Op::Select, {operands[0], token, zero}));
    } else if (step.op == Op::Param) {
      parameters[step.result()] = static_cast<int>(step.immediate);
    } else {
      parameters[step.result()] = derive(step.result().type, step.op, std::move(operands), {step.immediate});
    }
  }
}

}  // namespace

void move_checks_to_host(Kernel& kernel) {
  // The host raises faults, but draws no warnings.
  if (std::ranges::count(kernel.signature.fault_sites, FaultSite::Kind::Overflow, &FaultSite::kind) != 0) return;
  const auto suits_host = [&](const Task& task) { return only_checks(kernel.signature, task); };
  for (const Task& task : kernel.tasks) {
    if (suits_host(task)) derive_checks(kernel.signature, task);
  }
  std::erase_if(kernel.tasks, suits_host);
}

}  // namespace pullback::compiler
