#pragma once

#include <span>

#include "compiler/backends/llvm/addresses.h"

namespace pullback::compiler::llvm_backend {

/// Emits loads, each in the cheapest form that the spread of its address allows.
class LoadEmitter {
 public:
  LoadEmitter(LaneBuilder& builder, const AnalysedTask& task, const Spreads& spreads, AddressEmitter& addresses,
              ValueMap<Lanes>& values)
      : builder_(builder), task_(task), spreads_(spreads), addresses_(addresses), values_(values) {}

  /// Defines the result of `load`, unless an earlier call has, and those of others that are cheaper to make with it.
  void emit(const Access& load, llvm::Value* active);

 private:
  using Loads = std::vector<const Access*>;

  bool is_done(const Access& load) const { return values_.at(load.instruction->result()).value != nullptr; }
  Loads row_around(const Access& load) const;
  void emit_point(const Loads& loads, const Address& address);
  void emit_row(const Loads& row, llvm::Value* active);
  void transpose_row(const Loads& row, const Address& start, int width);

  llvm::Value* load_uniform(const Access& load, const Address& address);
  llvm::Value* load_consecutive(const Access& load, llvm::Value* first_cell, llvm::Value* mask);
  llvm::Value* load_strided(const Access& load, const Address& address);
  llvm::Value* gather(const Access& load, const Address& address);
  void give(const Access& load, llvm::Value* value) { builder_.CreateStore(value, outcomes_.at(&load)); }

  LaneBuilder& builder_;
  const AnalysedTask& task_;
  const Spreads& spreads_;
  AddressEmitter& addresses_;
  ValueMap<Lanes>& values_;
  std::map<const Access*, llvm::AllocaInst*> outcomes_;  ///< Where each path leaves a load's result.
};

}  // namespace pullback::compiler::llvm_backend
