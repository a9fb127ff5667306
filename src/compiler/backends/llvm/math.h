#pragma once

#include <span>

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// An approximate op, within 3 units in the last place for every input, with C's special cases. It calls nothing
/// outside the module and has the same bits on every target, NaNs aside. A lane's result never depends on its
/// neighbours.
llvm::Value* emit_math(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b);

/// `NormRoot`, with the bits of `evaluate_norm`.
llvm::Value* emit_norm(LaneBuilder& builder, std::span<llvm::Value* const> operands);

}  // namespace pullback::compiler::llvm_backend
