// A float's bits can pass through integers and become a float again, and no rule gives that float's derivative. It is
// zero only if the integers keep no more than the sign and the exponent, as in `frexp`.
#pragma once

#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// A write of an integer that may hold some of a mantissa, or of a float with a derivative by one that is made of it.
struct BitFlow {
  const Instruction* source;
  const Instruction* write;
};

/// From the instructions that turn one of the `varied` floats into its bits. Each write is listed once.
std::vector<BitFlow> find_bit_flows(const Task& task, const ValueMap<bool>& varied);

/// From a load of an integer that holds such bits.
std::vector<BitFlow> find_bit_flows(const Task& task, const Instruction& load);

}  // namespace pullback::compiler
