#include "compiler/autodiff/non_finite.h"

#include <fmt/ranges.h>

#include <cmath>
#include <map>

#include "compiler/autodiff/companions.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

// The values of a trace's report. The indices follow.
enum Reported : uint8_t { kNumber, kOrigin, kBuffer, kComponent, kIndices };

bool writes_gradient(const Instruction& instruction) {
  return is_write(instruction.op) && instruction.place.plane == Plane::Gradient;
}

// Zero for a finite value, and otherwise NaN.
Value flaw_of(Emitter& emitter, Value value) { return emitter.apply(Op::Sub, value, value); }

Value is_not_zero(Emitter& emitter, Value value) { return emitter.apply(Op::Ne, value, emitter.number(value.type, 0)); }

void fail_with(Signature& signature, Emitter& emitter, std::vector<Value> values) {
  Message message{.format = "a gradient is not finite", .fatal = true, .position = emitter.position()};
  for (const Value value : values) message.types.push_back(value.type);
  emitter.emit({.op = Op::Report, .operands = std::move(values), .immediate = signature.messages.size()});
  signature.messages.push_back(std::move(message));
}

// At the end of each block, so that writes which the back end makes together stay together.
void add_up_flaws(Task& task, Block& block, Variable flaws) {
  std::vector<Value> written;
  for (Instruction& instruction : block.instructions) {
    for (Block& region : instruction.regions) add_up_flaws(task, region, flaws);
    if (writes_gradient(instruction)) written.push_back(instruction.operands.back());
  }
  Emitter emitter(task, block);
  for (const Value value : written) {
    const Value flaw = emitter.cast(flaw_of(emitter, value), flaws.type);
    emitter.set(flaws, emitter.apply(Op::Add, emitter.get(flaws), flaw));
  }
}

// Gives each float an *origin* of its own type: zero if it is finite, and otherwise one more than the position at which
// that began. It is negative if the value was only read there.
class Tracer {
 public:
  Tracer(Signature& signature, Task& task) : signature_(signature), task_(task) {
    walk(task.body, [&](const Instruction& instruction) {
      // A constant has no line of its own, so the blame goes to what uses it.
      for (const Value result : instruction.results)
        origins_.exists[result] = is_float(result.type) && instruction.op != Op::Const && instruction.op != Op::Undef;
      for (const Block& region : instruction.regions) {
        for (const Value argument : region.arguments) origins_.exists[argument] = is_float(argument.type);
      }
    });
  }

  void extend(Block& block) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      if (!instruction.regions.empty())
        return carry_through(emitter, instruction, {&origins_}, [&](Block& region) { extend(region); });
      if (writes_gradient(instruction)) check(emitter, instruction);
      if (instruction.op == Op::Push && is_float(instruction.operands[0].type)) {
        const Value origin = origins_.of(emitter, instruction.operands[0]);
        stacked_[instruction.immediate] = origin.id;
        emitter.emit({.op = Op::Push, .operands = {origin}, .immediate = stacked_[instruction.immediate]});
      }
      emitter.append(instruction);
      if (!instruction.results.empty() && origins_.exists.at(instruction.result()))
        origins_.define(emitter, instruction.result(), origin_of(emitter, instruction));
    });
  }

 private:
  Value origin_of(Emitter& emitter, const Instruction& instruction) {
    const Value result = instruction.result();
    const std::vector<Value>& operands = instruction.operands;
    if (instruction.op == Op::Pop)
      return emitter.emit(result.type, {.op = Op::Pop, .immediate = stacked_.at(instruction.immediate)});
    Value origin = emitter.number(result.type, (is_arithmetic(instruction.op) ? 1 : -1) * (instruction.position + 1));
    const auto prefer = [&](Value earlier) {
      earlier = emitter.cast(earlier, result.type);
      origin = emitter.select(is_not_zero(emitter, earlier), earlier, origin);
    };
    if (instruction.op == Op::Select) {
      const Value first = origins_.of(emitter, operands[1]);
      prefer(emitter.select(operands[0], first, origins_.of(emitter, operands[2])));
    } else {
      for (size_t i = operands.size(); i-- > 0;) {
        if (origins_.exists.at(operands[i])) prefer(origins_.of(emitter, operands[i]));
      }
    }
    const Value is_flawed = is_not_zero(emitter, flaw_of(emitter, result));
    return emitter.select(is_flawed, origin, emitter.number(result.type, 0));
  }

  void check(Emitter& emitter, const Instruction& write) {
    const Value value = write.operands.back();
    emitter.when(is_not_zero(emitter, flaw_of(emitter, value)), [&] {
      std::vector<Value> values = {emitter.cast(value, Type::F64), emitter.cast(origins_.of(emitter, value), Type::I32),
                                   emitter.number(Type::I32, write.place.buffer),
                                   emitter.number(Type::I32, write.place.component)};
      values.insert(values.end(), write.indices().begin(), write.indices().end());
      fail_with(signature_, emitter, std::move(values));
    });
  }

  Signature& signature_;
  Task& task_;
  Companions origins_;
  std::map<uint64_t, uint64_t> stacked_;  // From a value's `Push` to its origin's.
};

std::string describe_gradient(const Buffer& buffer, std::span<const Scalar> values) {
  if (buffer.is_local) return "the gradient of a local";
  std::vector<int64_t> indices;
  for (const Layout::Axis& axis : buffer.layout.axes())
    indices.push_back(values[kIndices + indices.size()].as_int() + axis.first);
  return fmt::format("{}.grad[{}]{}", buffer.name,
                     indices.empty() ? "None" : fmt::format("{}", fmt::join(indices, ", ")),
                     buffer.layout.components() > 1 ? fmt::format(", component {}", values[kComponent].as_int()) : "");
}

}  // namespace

void detect_non_finite(Signature& signature, Task& task) {
  Block prologue;
  Emitter emitter(task, prologue);
  const Variable flaws = emitter.declare(emitter.number(Type::F32, 0));
  add_up_flaws(task, task.body, flaws);
  task.body.insert(0, std::move(prologue));
  emitter.move_to(task.body);
  emitter.when(is_not_zero(emitter, emitter.get(flaws)), [&] { fail_with(signature, emitter, {}); });
  promote_variables(task);
}

void trace_non_finite(Signature& signature, Task& task) {
  Tracer(signature, task).extend(task.body);
  promote_variables(task);
  remove_dead_code(task);
}

std::string describe_non_finite(const Signature& signature, int message, std::span<const Scalar> values) {
  const int64_t origin = values[kOrigin].as_int();
  const int64_t position = origin != 0 ? std::abs(origin) - 1 : signature.messages[message].position;
  return fmt::format("in the backward pass of kernel {}, {} reaches {}. It {} here:\n{}", signature.name,
                     std::isnan(values[kNumber].as_double(Type::F64)) ? "a NaN" : "an infinity",
                     describe_gradient(signature.buffers[values[kBuffer].bits], values),
                     origin < 0 ? "comes from a value that is not finite, which is read" : "first arises",
                     signature.positions[position].to_string());
}

}  // namespace pullback::compiler
