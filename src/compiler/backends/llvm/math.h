#pragma once

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// An approximate op, within 3 units in the last place for every input, with C's special cases. It calls nothing
/// outside the module and has the same bits on every target, NaNs aside. A lane's result never depends on its
/// neighbours.
llvm::Value* emit_math(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b);

}  // namespace pullback::compiler::llvm_backend
