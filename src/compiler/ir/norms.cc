#include "compiler/ir/norms.h"

#include <cmath>

namespace pullback::compiler {
namespace {

template <class T>
T norm(Type type, std::span<const Scalar> operands) {
  const auto sum_scaled_by = [&](T factor) {
    T sum = 0;
    for (const Scalar operand : operands.subspan(1)) {
      const T scaled = static_cast<T>(operand.as_double(type)) * factor;
      sum += scaled * scaled;
    }
    return sum + static_cast<T>(operands[0].as_double(type)) * factor * factor;
  };
  constexpr NormScaling kScaling = norm_scaling(sizeof(T) == sizeof(float));
  const T sum = sum_scaled_by(1);
  const auto factor = static_cast<T>(sum < kScaling.least_sum ? kScaling.up : std::isinf(sum) ? kScaling.down : 1);
  return std::sqrt(sum_scaled_by(factor)) / factor;
}

}  // namespace

Scalar evaluate_norm(Type type, std::span<const Scalar> operands) {
  return Scalar::of_float(type, type == Type::F32 ? norm<float>(type, operands) : norm<double>(type, operands));
}

}  // namespace pullback::compiler
