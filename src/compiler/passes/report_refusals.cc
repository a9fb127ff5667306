#include <algorithm>

#include "compiler/ir/emitter.h"
#include "compiler/ir/refusal.h"
#include "compiler/passes/passes.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

uint64_t message_at(const Signature& signature, int32_t position) {
  const auto distance = [&](const Message& message) {
    return std::pair(!is_refusal(message), message.position != position);
  };
  const auto found = std::ranges::min_element(signature.messages, {}, distance);
  if (found == signature.messages.end() || !is_refusal(*found))
    fail<InternalError>("kernel {} has no message for a derivative that it refuses", signature.name);
  return found - signature.messages.begin();
}

}  // namespace

void report_refusals(const Signature& signature, Task& task) {
  bool found = false;
  walk(task.body, [&](const Instruction& instruction) { found = found || instruction.op == Op::Rough; });
  if (!found) return;
  remove_dead_code(task);
  rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
    if (instruction.op != Op::Rough) return emitter.append(std::move(instruction));
    const Value zero = emitter.number(instruction.result().type, 0);
    const Value is_asked = emitter.apply(Op::Lt, zero, emitter.apply(Op::Abs, instruction.operands[0]));
    emitter.when(emitter.apply(Op::And, is_asked, emitter.apply(Op::Lt, instruction.operands[1], zero)),
                 [&] { emitter.emit({.op = Op::Report, .immediate = message_at(signature, instruction.position)}); });
    emitter.emit({.op = Op::Cast, .results = instruction.results, .operands = {zero}});
  });
}

}  // namespace pullback::compiler
