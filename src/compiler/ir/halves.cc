#include "compiler/ir/halves.h"

#include <algorithm>

#include "compiler/ir/emitter.h"

namespace pullback::compiler {
namespace {

// An `F32` has this many more bits of fraction, and its exponent's bias is larger by this much.
constexpr int kFractionShift = 13;
constexpr uint32_t kRebias = (127 - 15) << 10;
constexpr uint32_t kSign = 0x8000;
constexpr uint32_t kLeastNormal = 0x400;
constexpr uint32_t kInfinity = 0x7C00;
constexpr double kLeastSubnormal = 0x1p-24;

bool is_exact(Op op) {
  return op == Op::Bitcast || op == Op::Neg || op == Op::Abs || op == Op::Floor || op == Op::Ceil || op == Op::Round ||
         op == Op::Graft || op == Op::Min || op == Op::Max || op == Op::Select;
}

void widen(std::vector<Value>& values) {
  for (Value& value : values) value.type = working_type(value.type);
}

Value with(Emitter& e, Op op, Value bits, uint32_t number) { return e.apply(op, bits, e.number(Type::U32, number)); }
Value bit_cast(Emitter& e, Value value, Type type) { return e.emit(type, {.op = Op::Bitcast, .operands = {value}}); }

// These two hold the 16 bits in a `U32`.
Value to_bits(Emitter& e, Value half) {
  const Value wide = bit_cast(e, half, Type::U32);
  const Value size = e.apply(Op::Abs, half);
  const Value shifted = with(e, Op::Shr, with(e, Op::And, wide, INT32_MAX), kFractionShift);
  const Value subnormal = e.cast(e.apply(Op::Mul, size, e.number(Type::F32, 1 / kLeastSubnormal)), Type::U32);
  const Value finite = e.select(e.apply(Op::Lt, size, e.number(Type::F32, kLeastNormal * kLeastSubnormal)), subnormal,
                                with(e, Op::Sub, shifted, kRebias));
  const Value magnitude =
      e.select(with(e, Op::Lt, shifted, kInfinity + kRebias), finite, with(e, Op::And, shifted, kSign - 1));
  return e.apply(Op::Or, magnitude, with(e, Op::And, with(e, Op::Shr, wide, 16), kSign));
}

Value from_bits(Emitter& e, Value bits) {
  const Value magnitude = with(e, Op::And, bits, kSign - 1);
  const Value rebiased = e.select(with(e, Op::Lt, magnitude, kInfinity), with(e, Op::Add, magnitude, kRebias),
                                  with(e, Op::Add, magnitude, 2 * kRebias));
  const Value size = e.select(with(e, Op::Lt, magnitude, kLeastNormal),
                              e.apply(Op::Mul, e.cast(magnitude, Type::F32), e.number(Type::F32, kLeastSubnormal)),
                              bit_cast(e, with(e, Op::Shl, rebiased, kFractionShift), Type::F32));
  return e.select(with(e, Op::Lt, bits, kSign), size, e.apply(Op::Neg, size));
}

void widen(Emitter& emitter, Instruction& instruction) {
  const Op op = instruction.op;
  const bool gives_half = !instruction.results.empty() && instruction.result().type == Type::F16;
  widen(instruction.results);
  widen(instruction.operands);
  for (Block& region : instruction.regions) {
    widen(region.arguments);
    widen(region.yields);
  }
  if (op == Op::Const && gives_half)
    instruction.immediate = Scalar::of_float(Type::F32, Scalar{instruction.immediate}.as_double(Type::F16)).bits;
  if (op == Op::Param && gives_half) {
    const std::vector<Value> results = instruction.results;
    return emitter.emit(
        {.op = Op::ToHalf, .results = results, .operands = {emitter.emit(Type::F32, std::move(instruction))}});
  }
  if (!is_arithmetic(op)) return emitter.append(std::move(instruction));

  const Value result = instruction.result();
  const Value operand = instruction.operands.front();
  const auto give = [&](Value value) { emitter.emit({.op = Op::Cast, .results = {result}, .operands = {value}}); };
  if (op == Op::Bitcast && size_of(result.type) != size_of(operand.type)) {
    return give(gives_half ? from_bits(emitter, emitter.cast(emitter.cast(operand, Type::U16), Type::U32))
                           : to_bits(emitter, operand));
  }
  if (!gives_half || is_exact(op)) return emitter.append(std::move(instruction));
  // By way of an `F32` it would be rounded twice.
  if (operand.type == Type::F64) return give(emitter.apply(Op::ToHalf, operand));
  give(emitter.apply(Op::ToHalf, emitter.emit(Type::F32, std::move(instruction))));
}

bool has_halves(const Task& task) {
  const auto is_half = [](Value value) { return value.type == Type::F16; };
  bool found = std::ranges::any_of(task.body.arguments, is_half);
  walk(task.body, [&](const Instruction& each) { found = found || std::ranges::any_of(each.results, is_half); });
  return found;
}

}  // namespace

void widen_halves(Task& task) {
  if (!has_halves(task)) return;
  widen(task.body.arguments);
  rewrite_nested(task, task.body, [](Emitter& emitter, Instruction& instruction) { widen(emitter, instruction); });
}

}  // namespace pullback::compiler
