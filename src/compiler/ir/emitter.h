#pragma once

#include <span>
#include <utility>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Appends instructions to a block of a task, exactly as asked. Front ends use `Builder`, which knows the type rules.
class Emitter {
 public:
  Emitter(Task& task, Block& block) : task_(&task), block_(&block) {}

  Task& task() const { return *task_; }
  Block& block() const { return *block_; }
  void move_to(Block& block) { block_ = &block; }
  /// How many instructions it has appended, to whichever block.
  size_t count() const { return count_; }
  int32_t position() const { return position_; }
  void set_position(int32_t position) { position_ = position; }

  /// Appends an instruction that already has its position.
  void append(Instruction instruction);
  /// Appends an instruction at the current position.
  void emit(Instruction instruction);
  /// The same, giving it one result.
  Value emit(Type type, Instruction instruction);

  Value constant(Type type, Scalar value) { return emit(type, {.op = Op::Const, .immediate = value.bits}); }
  Value number(Type type, double value) { return constant(type, Scalar::of_float(type, value)); }
  Value cast(Value value, Type type);
  Value apply(Op op, Value a) { return emit(a.type, {.op = op, .operands = {a}}); }
  Value apply(Op op, Value a, Value b);
  Value select(Value condition, Value a, Value b);

  Value load(Type type, Place place, std::span<const Value> indices);
  void store(Place place, std::span<const Value> indices, Value value);
  Value atomic(Op combine, Place place, std::span<const Value> indices, Value value);

  Variable new_variable(Type type) { return {task_->value_count++, type}; }
  Variable declare(Value initial);
  Value get(Variable variable);
  void set(Variable variable, Value value);

  /// A block filled by `fill`, which emits into it.
  template <class Fill>
  Block region(const Fill& fill) {
    Block block;
    Block* outer = std::exchange(block_, &block);
    const int32_t position = position_;
    fill();
    block_ = outer;
    position_ = position;
    return block;
  }

  template <class Fill>
  void when(Value condition, const Fill& fill) {
    branch(condition, region(fill), {});
  }
  /// Gives the results, one for each yield of the arms.
  std::vector<Value> branch(Value condition, Block then_block, Block else_block);
  /// A loop without carried values. `body` already has the index as its argument, and yields whether to go on.
  void loop(Value begin, Value end, Block body, bool descending = false);

 private:
  Task* task_;
  Block* block_;
  int32_t position_ = 0;
  size_t count_ = 0;
};

/// Empties `block` and passes each of its instructions to `rewrite`, which emits what should stand in its place.
template <class Rewrite>
void rewrite_block(Task& task, Block& block, const Rewrite& rewrite) {
  std::vector<Instruction> old = std::exchange(block.instructions, {});
  Emitter emitter(task, block);
  for (Instruction& instruction : old) {
    emitter.set_position(instruction.position);
    rewrite(emitter, instruction);
  }
}

/// The same for `block` and all the blocks within it, innermost first.
template <class Rewrite>
void rewrite_nested(Task& task, Block& block, const Rewrite& rewrite) {
  rewrite_block(task, block, [&](Emitter& emitter, Instruction& instruction) {
    for (Block& region : instruction.regions) rewrite_nested(task, region, rewrite);
    rewrite(emitter, instruction);
  });
}

}  // namespace pullback::compiler
