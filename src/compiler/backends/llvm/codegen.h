#pragma once

#include "compiler/backends/backend.h"

namespace llvm {
class Function;
}

namespace pullback::compiler::llvm_backend {

/// Fills `function`, which takes the arguments of `Executable::run`.
void emit_task(llvm::Function& function, const AnalysedTask& task, Tiling tiling, const Promises& promises,
               bool mask_registers);

}  // namespace pullback::compiler::llvm_backend
