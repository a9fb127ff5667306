#pragma once

#include "compiler/analysis/running_sums.h"
#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// Takes the size of `instruction`, with all that is in it, from `room`. False if there is too little.
bool fits(const Instruction& instruction, size_t& room);

/// Emits what is the same on every device: arithmetic, branches and loops.
///
/// Lanes are iterations. A block runs under a mask of active lanes, and only if there is at least one. Arithmetic
/// ignores the mask, since no op can trap; memory obeys it. Values that are not varying stay scalar, as all do on a
/// GPU.
class BlockEmitter {
 protected:
  BlockEmitter(LaneBuilder& builder, const Task& task, std::span<const Spread> indices);
  virtual ~BlockEmitter() = default;

  /// Emits the access, report or use of scratch that starts `code`. Gives how many instructions that took care of.
  virtual size_t emit_effect(std::span<const Instruction> code, llvm::Value* active) = 0;
  /// As it is in memory.
  virtual llvm::Value* parameter(size_t number, Type type) = 0;
  /// Asked now and then in a loop that may be long.
  virtual llvm::Value* may_go_on() = 0;

  void emit_block(const Block& block, llvm::Value* active);
  void emit_poll();
  void define(Value value, llvm::Value* lanes) { values_[value] = {lanes, spreads_.of(value)}; }
  llvm::Type* type_of(Value value) { return builder_.register_type(value.type, spreads_.of(value)); }

  LaneBuilder& builder_;
  const Task& task_;
  Spreads spreads_;
  ValueMap<Lanes> values_;
  ValueMap<const Instruction*> definitions_;

 private:
  /// What a loop carries. If lanes leave at different trips, `result` holds each one's last value; it is `current`
  /// itself unless that is uniform.
  struct Carried {
    llvm::AllocaInst* current;
    llvm::AllocaInst* result;
    llvm::AllocaInst* total = nullptr;  ///< For a running sum: what has moved out of `result`.
  };

  size_t emit_first(std::span<const Instruction> code, llvm::Value* active);
  llvm::Value* compute(const Instruction& instruction);
  void emit_control(const Instruction& owner, llvm::Value* active);
  void emit_branch(const Instruction& branch, llvm::Value* active);
  std::vector<Carried> begin_carried(const Instruction& loop, const RunningSums& sums);
  llvm::Value* with_total(const Carried& sum);
  void move_sums(const RunningSums& sums, const std::vector<Carried>& carried, llvm::Value* done);
  void finish_sums(const RunningSums& sums, const std::vector<Carried>& carried, llvm::Value* done);
  void emit_trip(const Instruction& loop, const std::vector<Carried>& carried, llvm::Value* trip, llvm::Value* mask);
  void emit_loop(const Instruction& loop, llvm::Value* active);

  llvm::AllocaInst* trips_to_poll_;
};

}  // namespace pullback::compiler::llvm_backend
