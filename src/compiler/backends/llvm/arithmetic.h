#pragma once

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// What `evaluate` defines, on operands that are both scalars or both vectors. Nothing is fused or reordered, so a
/// value has the same bits wherever it is computed: the reverse pass depends on that to take the same branches.
llvm::Value* emit_arithmetic(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b);

/// What `convert` defines.
llvm::Value* emit_cast(LaneBuilder& builder, llvm::Value* value, Type from, Type to);

}  // namespace pullback::compiler::llvm_backend
