#include "compiler/ir/emitter.h"

namespace pullback::compiler {
namespace {

std::vector<Value> followed_by(std::span<const Value> indices, Value value) {
  std::vector<Value> operands(indices.begin(), indices.end());
  operands.push_back(value);
  return operands;
}

}  // namespace

void Emitter::append(Instruction instruction) {
  block_->instructions.push_back(std::move(instruction));
  ++count_;
}

void Emitter::emit(Instruction instruction) {
  instruction.position = position_;
  append(std::move(instruction));
}

Value Emitter::emit(Type type, Instruction instruction) {
  const Value result = task_->new_value(type);
  instruction.results = {result};
  emit(std::move(instruction));
  return result;
}

Value Emitter::cast(Value value, Type type) {
  return value.type == type ? value : emit(type, {.op = Op::Cast, .operands = {value}});
}

Value Emitter::apply(Op op, Value a, Value b) {
  return emit(is_comparison(op) ? Type::Bool : a.type, {.op = op, .operands = {a, b}});
}

Value Emitter::select(Value condition, Value a, Value b) {
  return emit(a.type, {.op = Op::Select, .operands = {condition, a, b}});
}

Value Emitter::load(Type type, Place place, std::span<const Value> indices) {
  return emit(type, {.op = Op::Load, .operands = {indices.begin(), indices.end()}, .place = place});
}

void Emitter::store(Place place, std::span<const Value> indices, Value value) {
  emit({.op = Op::Store, .operands = followed_by(indices, value), .place = place});
}

Value Emitter::atomic(Op combine, Place place, std::span<const Value> indices, Value value) {
  return emit(value.type,
              {.op = Op::Atomic, .operands = followed_by(indices, value), .place = place, .combine = combine});
}

Variable Emitter::declare(Value initial) {
  const Variable variable = new_variable(initial.type);
  set(variable, initial);
  return variable;
}

Value Emitter::get(Variable variable) {
  return emit(variable.type, {.op = Op::Get, .immediate = static_cast<uint64_t>(variable.id)});
}

void Emitter::set(Variable variable, Value value) {
  emit({.op = Op::Set, .operands = {value}, .immediate = static_cast<uint64_t>(variable.id)});
}

std::vector<Value> Emitter::branch(Value condition, Block then_block, Block else_block) {
  Instruction instruction{.op = Op::If, .operands = {condition}};
  for (const Value yield : then_block.yields) instruction.results.push_back(task_->new_value(yield.type));
  instruction.regions.push_back(std::move(then_block));
  instruction.regions.push_back(std::move(else_block));
  std::vector<Value> results = instruction.results;
  emit(std::move(instruction));
  return results;
}

void Emitter::loop(Value begin, Value end, Block body, bool descending) {
  Instruction instruction{.op = Op::Loop, .operands = {begin, end}, .descending = descending};
  instruction.regions.push_back(std::move(body));
  emit(std::move(instruction));
}

}  // namespace pullback::compiler
