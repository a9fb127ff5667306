#include "compiler/ir/evaluate.h"

#include <cmath>

#include "core/fail.h"

namespace pullback::compiler {
namespace {

template <class T>
bool compare(Op op, T a, T b) {
  switch (op) {
    case Op::Eq: return a == b;
    case Op::Ne: return a != b;
    case Op::Lt: return a < b;
    default: return a <= b;
  }
}

// `fmod` is exact, and rounds the quotient towards zero. This says whether that was up.
template <class T>
bool truncates_up(T a, T b) {
  return std::fmod(a, b) * std::copysign(T{1}, b) < 0;
}

template <class T>
T float_remainder(T a, T b) {
  return std::copysign(std::fmod(a, b) + (truncates_up(a, b) ? b : 0), b);
}

// The quotient that goes with that remainder, where `floor(a / b)` may be one more.
template <class T>
T float_floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T near = (a - std::fmod(a, b)) / b - (truncates_up(a, b) ? 1 : 0);
  const T below = std::floor(near);
  return std::copysign(near - below > T{0.5} ? below + 1 : below, a / b);
}

template <class T>
T evaluate_float(Op op, T a, T b) {
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Sqrt:
    case Op::NormRoot: return std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Log: return std::log(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tan: return std::tan(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Round: return std::round(a);
    case Op::ToHalf: return static_cast<T>(Scalar::of_float(Type::F16, a).as_double(Type::F16));
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Scale: return a == 0 ? 0 : a * b;
    case Op::Div: return a / b;
    case Op::FloorDiv: return float_floor_divide(a, b);
    case Op::Mod: return float_remainder(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Atan2: return std::atan2(a, b);
    case Op::Graft: return a;
    case Op::Rough: return 0;
    case Op::Min: return a < b ? a : b;
    case Op::Max: return a > b ? a : b;
    default: fail<InternalError>("{} is not defined on floats", info(op).name);
  }
}

uint64_t floor_divide(Type type, Scalar a, Scalar b) {
  if (b.bits == 0) return 0;
  if (!is_signed(type)) return a.bits / b.bits;
  if (b.as_int() == -1) return -a.bits;
  const bool rounded_up = a.as_int() % b.as_int() != 0 && (a.as_int() < 0) != (b.as_int() < 0);
  return a.as_int() / b.as_int() - (rounded_up ? 1 : 0);
}

uint64_t evaluate_integer(Op op, Type type, Scalar a, Scalar b) {
  const bool less = is_signed(type) ? a.as_int() < b.as_int() : a.bits < b.bits;
  const uint64_t count = b.bits & (8 * size_of(type) - 1);
  switch (op) {
    case Op::Neg: return -a.bits;
    case Op::Abs: return is_signed(type) && a.as_int() < 0 ? -a.bits : a.bits;
    case Op::Not: return type == Type::Bool ? a.bits ^ 1 : ~a.bits;
    case Op::Add: return a.bits + b.bits;
    case Op::Sub: return a.bits - b.bits;
    case Op::Mul: return a.bits * b.bits;
    case Op::FloorDiv: return floor_divide(type, a, b);
    case Op::Mod: return a.bits - b.bits * floor_divide(type, a, b);
    case Op::Min: return less ? a.bits : b.bits;
    case Op::Max: return less ? b.bits : a.bits;
    case Op::And: return a.bits & b.bits;
    case Op::Or: return a.bits | b.bits;
    case Op::Xor: return a.bits ^ b.bits;
    case Op::Shl: return a.bits << count;
    case Op::Shr: return is_signed(type) ? static_cast<uint64_t>(a.as_int() >> count) : a.bits >> count;
    default: fail<InternalError>("{} is not defined on integers", info(op).name);
  }
}

}  // namespace

Scalar evaluate(Op op, Type type, Scalar a, Scalar b) {
  if (!is_float(type)) {
    if (is_comparison(op)) return {is_signed(type) ? compare(op, a.as_int(), b.as_int()) : compare(op, a.bits, b.bits)};
    return Scalar::of_int(type, static_cast<int64_t>(evaluate_integer(op, type, a, b)));
  }
  const double x = a.as_double(type);
  const double y = b.as_double(type);
  if (is_comparison(op)) return {compare(op, x, y)};
  if (type == Type::F64) return Scalar::of_float(type, evaluate_float(op, x, y));
  return Scalar::of_float(type, evaluate_float(op, static_cast<float>(x), static_cast<float>(y)));
}

Scalar convert(Scalar value, Type from, Type to) {
  if (from == Type::U64 && to == Type::F32) return Scalar::of_float(to, static_cast<float>(value.bits));
  if (is_float(from) || (from == Type::U64 && is_float(to))) return Scalar::of_float(to, value.as_double(from));
  return Scalar::of_int(to, value.as_int());
}

}  // namespace pullback::compiler
