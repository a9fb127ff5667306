#pragma once

#include "compiler/backends/backend.h"

namespace llvm {
class Function;
}

namespace pullback::compiler::llvm_backend {

/// Fills `function`, which is a `Target::Entry`. A large task adds pieces to its module, and then needs
/// `share_through_frame`.
void emit_task(llvm::Function& function, const AnalysedTask& task, Tiling tiling, const Promises& promises,
               bool mask_registers, size_t piece_size);

}  // namespace pullback::compiler::llvm_backend
