#pragma once

#include "compiler/backends/llvm/gpu/thread_builder.h"

namespace pullback::compiler::llvm_backend {

void emit_fixed_kernel(ThreadBuilder& builder, gpu::FixedKernel kernel);

}  // namespace pullback::compiler::llvm_backend
