// Each function reduces its argument to a small interval, where a polynomial is accurate to a fraction of a unit in
// the last place. Only operations that IEEE 754 defines exactly are used, so every target gives the same bits.
#include "compiler/backends/llvm/math.h"

#include "compiler/backends/llvm/math_angles.h"
#include "compiler/backends/llvm/math_arcs.h"
#include "compiler/backends/llvm/math_powers.h"
#include "compiler/backends/llvm/math_remainders.h"
#include "compiler/ir/norms.h"
#include "core/fail.h"

namespace pullback::compiler::llvm_backend {

llvm::Value* emit_math(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  const math::Real x{&builder, a};
  const math::Real y{&builder, b};
  switch (op) {
    case Op::Exp: return math::exp(x).value;
    case Op::Log: return math::log(x).value;
    case Op::Tanh: return math::tanh(x).value;
    case Op::Pow: return math::pow(x, y).value;
    case Op::Mod: return math::remainder(x, y).value;
    case Op::FloorDiv: return math::floor_quotient(x, y).value;
    case Op::Sin:
    case Op::Cos:
    case Op::Tan: return math::trigonometric(op, x).value;
    case Op::Asin: return math::asin(x).value;
    case Op::Acos: return math::acos(x).value;
    case Op::Atan2: return math::atan2(x, y).value;
    default: fail<InternalError>("{} is not defined on {}", info(op).name, name_of(type));
  }
}

llvm::Value* emit_norm(LaneBuilder& builder, std::span<llvm::Value* const> operands) {
  const math::Real extra{&builder, operands[0]};
  const auto sum_scaled_by = [&](math::Real factor) {
    // LLVM drops an addition of this zero, but not of the other.
    math::Real sum = extra.like(-0.0);
    for (llvm::Value* operand : operands.subspan(1)) {
      const math::Real scaled = extra.with(operand) * factor;
      sum = sum + scaled * scaled;
    }
    const auto* constant = llvm::dyn_cast<llvm::Constant>(extra.value);
    return constant != nullptr && constant->isNullValue() ? sum : sum + extra * factor * factor;
  };
  const NormScaling scaling = norm_scaling(extra.is_single());
  const math::Real sum = sum_scaled_by(extra.like(1));
  llvm::Value* is_small = sum < scaling.least_sum;
  llvm::Value* is_large = sum == math::kInfinity;
  const auto rescaled = [&] {
    const math::Real factor =
        where(is_small, sum.like(scaling.up), where(is_large, sum.like(scaling.down), sum.like(1)));
    return square_root(sum_scaled_by(factor)) / factor;
  };
  return amended_if(builder.CreateOr(is_small, is_large), square_root(sum), rescaled).value;
}

}  // namespace pullback::compiler::llvm_backend
