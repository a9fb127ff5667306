#pragma once

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// Emits the stack and the kept values.
///
/// All lanes share one stack pointer and push whole registers. That works because a reverse loop makes the same trips
/// under the same masks as the loop that pushed, in the opposite order.
class ScratchEmitter {
 public:
  ScratchEmitter(LaneBuilder& builder, int slot_size);

  /// `sure_slots` is how many slots the group is sure to need, which saves a test for each of them.
  void begin_group(llvm::Value* group, uint32_t sure_slots);
  void end_group();

  void push(llvm::Value* value);
  llvm::Value* pop(llvm::Type* type);
  void keep(Lanes value, Type type, Lanes slot, llvm::Value* active);
  llvm::Value* restore(Type type, Spread spread, Lanes slot, llvm::Value* active);

 private:
  llvm::Value* field(size_t offset);
  llvm::Value* bytes_between(llvm::Value* begin, llvm::Value* end);
  llvm::Value* group_entry();
  llvm::Value* slot_pointer(llvm::Value* base, Lanes slot);
  void reserve_kept(llvm::Value* last_slot);

  LaneBuilder& builder_;
  int slot_size_;
  llvm::Type* cell_type_;
  llvm::AllocaInst* top_;
  llvm::AllocaInst* kept_bytes_;
  llvm::Value* group_ = nullptr;
  uint32_t sure_slots_ = 0;
  bool keeps_ = false;
};

}  // namespace pullback::compiler::llvm_backend
