// An `F16` is an `i16` in memory and a `float` everywhere else. All of these take scalars and vectors.
#pragma once

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

/// For a CPU without instructions that convert. LLVM would call the C library there.
void convert_halves_by_hand(llvm::Module& module);

/// From a `float` or a `double`, to nearest even.
llvm::Value* to_half_bits(LaneBuilder& builder, llvm::Value* value);
llvm::Value* from_half_bits(LaneBuilder& builder, llvm::Value* bits);

/// Between an element of `type` and the form that it is combined in. Only an `F16` changes.
inline llvm::Value* narrow(LaneBuilder& builder, llvm::Value* value, Type type) {
  return type == Type::F16 ? to_half_bits(builder, value) : value;
}
inline llvm::Value* widen(LaneBuilder& builder, llvm::Value* element, Type type) {
  return type == Type::F16 ? from_half_bits(builder, element) : element;
}

}  // namespace pullback::compiler::llvm_backend
