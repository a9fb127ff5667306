// `NormRoot` takes any number of operands: it is the root of the first plus the squares of the others. If that sum is
// out of range it is worked out again from scaled operands, so a norm is in range whenever its true value is.
#pragma once

#include <span>
#include <vector>

#include "compiler/ir/type.h"

namespace pullback::compiler {

struct NormScaling {
  double least_sum;  ///< Below this, a square that matters may have lost digits.
  double up;
  double down;
};

constexpr NormScaling norm_scaling(bool single) {
  return single ? NormScaling{0x1p-100, 0x1p100, 0x1p-70} : NormScaling{0x1p-960, 0x1p600, 0x1p-600};
}

Scalar evaluate_norm(Type type, std::span<const Scalar> operands);

template <class Operands, class Read>
Scalar evaluate_norm(Type type, const Operands& operands, const Read& read) {
  std::vector<Scalar> values;
  values.reserve(operands.size());
  for (const auto& operand : operands) values.push_back(read(operand));
  return evaluate_norm(type, values);
}

}  // namespace pullback::compiler
