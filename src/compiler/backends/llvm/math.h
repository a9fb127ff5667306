#pragma once

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// An approximate op, within 3 units in the last place for every input. All are inline in `F32`, and `Exp`, `Log` and
/// `Tanh` in `F64`; the rest call the C library for each lane. A lane's result never depends on its neighbours.
llvm::Value* emit_math(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b);

}  // namespace pullback::compiler::llvm_backend
