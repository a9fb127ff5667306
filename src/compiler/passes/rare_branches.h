#pragma once

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// The `immediate` of an `If` whose work is hardly ever needed. No pass moves that out of its arms.
constexpr uint64_t kRare = 1;

inline bool is_rare_branch(const Instruction& instruction) {
  return instruction.op == Op::If && instruction.immediate == kRare;
}

}  // namespace pullback::compiler
