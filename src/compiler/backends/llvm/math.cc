// Each function reduces its argument to a small interval, where a polynomial is accurate to a fraction of a unit in
// the last place. Only operations that IEEE 754 defines exactly are used, so every target gives the same bits.
#include "compiler/backends/llvm/math.h"

#include "compiler/backends/llvm/math_angles.h"
#include "compiler/backends/llvm/math_arcs.h"
#include "compiler/backends/llvm/math_powers.h"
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
    case Op::Sin:
    case Op::Cos:
    case Op::Tan: return math::trigonometric(op, x).value;
    case Op::Asin: return math::asin(x).value;
    case Op::Acos: return math::acos(x).value;
    case Op::Atan2: return math::atan2(x, y).value;
    default: fail<InternalError>("{} is not defined on {}", info(op).name, name_of(type));
  }
}

}  // namespace pullback::compiler::llvm_backend
