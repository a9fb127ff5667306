#pragma once

#include "compiler/analysis/stencils.h"
#include "compiler/backends/llvm/gpu/records.h"

namespace pullback::compiler::llvm_backend {

/// Emits a thread's loads, stores and atomics, with their checks and logs.
class ElementEmitter {
 public:
  ElementEmitter(ThreadBuilder& builder, RecordEmitter& records, const AnalysedTask& task, const Promises& promises,
                 const ValueMap<Lanes>& values);

  /// Gives what the element held, if the access has a result.
  llvm::Value* emit(const Access& access);
  /// Hands on the thread's share of each reduction.
  void finish();

 private:
  struct Location {
    Word cell;  ///< Zero for one that is refused.
    /// Null if there is no need to check.
    llvm::Value* within_axes = nullptr;
    llvm::Value* admitted = nullptr;
  };
  struct Reduction {
    llvm::AllocaInst* sum;
    ThreadBuilder::Variable key;
  };

  llvm::Value* length(Length length);
  llvm::SmallVector<Word> indices_of(const Access& access);
  const Location& locate(const Access& access);
  Word address_of(const Access& access, Word cell);
  bool admits_strays() const { return task_.signature.index_checks != IndexChecks::Axes; }
  bool lists_strays(const Access& access) const;
  llvm::Value* load(const Access& access, const Location& location);
  llvm::Value* write(const Access& access, const Location& location);
  llvm::Value* is_time_to_spill();
  llvm::Value* update(const Access& atomic, Word address, llvm::Value* value);
  llvm::Value* update_by_exchange(const Access& atomic, Word address, llvm::Value* value);
  llvm::Value* combine(const Access& atomic, llvm::Value* value, llvm::Value* old);

  ThreadBuilder& builder_;
  RecordEmitter& records_;
  const AnalysedTask& task_;
  const Promises& promises_;
  const ValueMap<Lanes>& values_;
  gpu::AccessPlan plan_;
  Stencils stencils_;
  llvm::AllocaInst* lottery_;
  std::map<const Stencil::Point*, Location> locations_;
  std::map<int, Reduction> reductions_;
};

}  // namespace pullback::compiler::llvm_backend
