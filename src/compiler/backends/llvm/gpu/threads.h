#pragma once

#include "compiler/backends/llvm/gpu/thread_builder.h"

namespace pullback::compiler::llvm_backend {

/// Emits what each thread of a task's launch does. A large task adds pieces to the module, and then needs
/// `share_through_frame`.
void emit_thread(ThreadBuilder& builder, const AnalysedTask& task, const Promises& promises);

int threads_per_block(const Task& task);

}  // namespace pullback::compiler::llvm_backend
