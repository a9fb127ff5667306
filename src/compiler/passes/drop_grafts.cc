#include "compiler/passes/passes.h"

namespace pullback::compiler {

void drop_grafts(Task& task) {
  walk(task.body, [](Instruction& instruction) {
    if (instruction.op != Op::Graft && instruction.op != Op::Factor) return;
    instruction.op = Op::Cast;
    instruction.immediate = 0;
    instruction.operands.pop_back();
  });
}

}  // namespace pullback::compiler
