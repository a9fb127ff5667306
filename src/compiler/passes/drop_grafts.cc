#include "compiler/passes/passes.h"

namespace pullback::compiler {

void drop_grafts(Task& task) {
  walk(task.body, [](Instruction& instruction) {
    if (instruction.op != Op::Graft) return;
    instruction.op = Op::Cast;
    instruction.operands.pop_back();
  });
}

}  // namespace pullback::compiler
