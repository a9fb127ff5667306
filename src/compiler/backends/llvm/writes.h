#pragma once

#include <span>

#include "compiler/analysis/piles.h"
#include "compiler/backends/llvm/addresses.h"

namespace pullback::compiler::llvm_backend {

/// Emits stores and atomics, each in the cheapest form that its sharing and the spread of its address allow.
class WriteEmitter {
 public:
  WriteEmitter(LaneBuilder& builder, const AnalysedTask& task, const Spreads& spreads, const Promises& promises,
               AddressEmitter& addresses, ValueMap<Lanes>& values);

  /// For groups that follow rows: how many lanes the last of each row has, as an `i32`.
  void set_tail_lanes(llvm::Value* count) { tail_lanes_ = count; }

  /// Emits the write that starts `code`, together with those right after it that differ only in their component, and
  /// gives how many that was. Additions to a stencil may be put off until its last.
  size_t emit(std::span<const Instruction> code, llvm::Value* active);
  /// Hands the sums of the reductions to the launch.
  void finish();

 private:
  using Writes = std::vector<const Access*>;
  struct Reduction {
    llvm::AllocaInst* sum;
    llvm::AllocaInst* cell;
  };

  size_t emit_group(std::span<const Instruction> code, llvm::Value* active);
  Writes group_at(std::span<const Instruction> code) const;
  void emit_point(const Writes& writes, const Address& address);
  void emit_stencil(const Stencil& stencil, llvm::Value* active);

  void reduce(const Writes& writes, const Address& address);
  void write_uniform(const Writes& writes, const Address& address);
  void write_consecutive(const Writes& writes, llvm::Value* first_cell, llvm::Value* mask);
  void store_first(llvm::Value* count, const Access& write, llvm::Value* target, llvm::Value* value);
  void write_strided(const Writes& writes, const Address& address);
  void write_each_lane(const Writes& writes, const Address& address);
  llvm::Value* write_element(const Access& write, llvm::Value* pointer, llvm::Value* value);
  llvm::Value* extreme_of_lanes(const Access& atomic, llvm::Value* mask);
  llvm::Value* combine(const Access& atomic, llvm::Value* value, llvm::Value* old);
  llvm::Value* written_vector(const Access& write);
  llvm::Value* pointer(const Access& write, const Writes& writes, llvm::Value* cell);
  bool needs_atomics(const Access& write) const;

  LaneBuilder& builder_;
  const AnalysedTask& task_;
  const Spreads& spreads_;
  const Promises& promises_;
  AddressEmitter& addresses_;
  ValueMap<Lanes>& values_;
  std::map<int, Pile> piles_ = find_piles(task_);
  llvm::Value* tail_lanes_ = nullptr;
  std::map<int, Reduction> sums_;
  llvm::AllocaInst* outcome_ = nullptr;  ///< Where each path leaves an atomic's result; null if it has none.
};

}  // namespace pullback::compiler::llvm_backend
