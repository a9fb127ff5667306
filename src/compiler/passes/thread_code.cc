#include "compiler/passes/thread_code.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "compiler/ir/blocks.h"

namespace pullback::compiler {
namespace {

bool holds_any(const Instruction& instruction, bool (*test)(const Instruction&)) {
  return std::ranges::any_of(instruction.regions,
                             [&](const Block& region) { return std::ranges::any_of(region.instructions, test); });
}

}  // namespace

bool has_meeting(const Instruction& instruction) {
  return instruction.op == Op::Meet || holds_any(instruction, has_meeting);
}

bool has_barrier(const Instruction& instruction) {
  return instruction.op == Op::Meet ? meeting_of(instruction) <= Meeting::Count : holds_any(instruction, has_barrier);
}

void report_divergence(Signature& signature, Emitter& emitter, Value has_come, int32_t position) {
  emitter.when(has_come, [&] {
    emitter.set_position(position);
    emitter.emit({.op = Op::Report, .immediate = signature.messages.size()});
  });
  signature.messages.push_back(
      {.format = "a thread comes here after it has passed by a barrier or a warp operation at which others waited for "
                 "it. Move that out of the branch or loop that only some threads take, or leave the others out of its "
                 "mask",
       .fatal = true,
       .position = position});
}

void emit_counted_loop(Emitter& emitter, Value trips, const std::function<void(Value)>& fill) {
  Block trip = emitter.region([&] {
    fill(emitter.block().arguments.emplace_back(emitter.task().new_value(Type::I32)));
    emitter.block().yields = {emitter.number(Type::Bool, 1)};
  });
  emitter.loop(emitter.number(Type::I32, 0), trips, std::move(trip));
}

void emit_endless_loop(Emitter& emitter, Block trip) {
  const Value begin = emitter.number(Type::I64, 0);
  const Value never = emitter.constant(Type::I64, Scalar::of_int(Type::I64, std::numeric_limits<int64_t>::max()));
  emitter.loop(begin, never, std::move(trip));
}

}  // namespace pullback::compiler
