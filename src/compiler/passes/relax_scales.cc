// `Scale` costs more than `Mul`, and differs only if its first operand is zero while its second is not finite. That
// cannot be if the first was computed from the second by steps that hide no infinity, as an energy's adjoints mostly
// are.
#include <algorithm>
#include <utility>

#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

// For each search, so that the time stays linear.
constexpr size_t kMaxSteps = 256;

// The operands that, if they are not finite, make the result so too.
std::span<const Value> tainting_operands(const Instruction& instruction) {
  switch (instruction.op) {
    case Op::Cast:
    case Op::Neg:
    case Op::Abs:
    case Op::Sqrt:
    case Op::Log:
    case Op::Sin:
    case Op::Cos:
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return instruction.operands;
    case Op::Scale:
    case Op::Div: return std::span(instruction.operands).first(1);
    default: return {};
  }
}

}  // namespace

void relax_scales(Task& task) {
  const ValueMap<const Instruction*> definitions = find_definitions(task);
  ValueMap<const Instruction*> seen_by;
  walk(task.body, [&](Instruction& scale) {
    if (scale.op != Op::Scale) return;
    std::vector<Value> sources = {scale.operands[0]};
    for (size_t next = 0; next < std::min(sources.size(), kMaxSteps); ++next) {
      const Value source = sources[next];
      if (source == scale.operands[1]) {
        scale.op = Op::Mul;
        return;
      }
      if (definitions.at(source) == nullptr) continue;
      for (const Value operand : tainting_operands(*definitions.at(source))) {
        if (is_float(operand.type) && std::exchange(seen_by[operand], &scale) != &scale) sources.push_back(operand);
      }
    }
  });
}

}  // namespace pullback::compiler
