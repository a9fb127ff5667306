#pragma once

#include <llvm/ExecutionEngine/Orc/JITTargetMachineBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Target/TargetMachine.h>

#include <memory>
#include <string>

#include "compiler/backends/backend.h"

namespace pullback::compiler::llvm_backend {

constexpr int kMaxLanes = 16;

/// In instructions. Calls between pieces cost little beside this many, and LLVM's time is still linear.
constexpr size_t kPieceSize = 4000;

/// A task as LLVM IR.
struct TaskModule {
  llvm::LLVMContext context;
  llvm::Module module{"pullback", context};
  llvm::Function* entry = nullptr;
  size_t frame_bytes = 0;
};

/// Makes machine code for one kind of CPU, which need not be this one. All that depends on the CPU is here.
class Target {
 public:
  /// A compiled task. It gives zero if the monitor stopped it.
  using Entry = int (*)(Context* context, std::byte* frame, int64_t first_group, int64_t end_group);

  explicit Target(llvm::orc::JITTargetMachineBuilder cpu, size_t piece_size = kPieceSize);

  /// As many floats as the vectors that LLVM prefers on this CPU hold.
  int native_lanes() const;
  std::unique_ptr<TaskModule> emit(const AnalysedTask& task, Tiling tiling, const Promises& promises) const;
  /// A hash of all that `compile` makes its result from.
  std::string key_of(const llvm::Module& module) const;
  /// Gives an object file, whose undefined symbols are among `runtime_symbols`.
  std::unique_ptr<llvm::MemoryBuffer> compile(llvm::Module& module, const std::string& kernel) const;

 private:
  bool has_avx512() const;

  std::unique_ptr<llvm::TargetMachine> machine_;
  size_t piece_size_;
};

}  // namespace pullback::compiler::llvm_backend
