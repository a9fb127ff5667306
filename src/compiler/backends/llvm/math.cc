// Each function reduces its argument to a small interval, where a Taylor series is accurate to a fraction of a unit
// in the last place.
#include "compiler/backends/llvm/math.h"

#include <initializer_list>
#include <limits>
#include <numbers>
#include <ranges>

#include "compiler/backends/llvm/symbols.h"

namespace pullback::compiler::llvm_backend {
namespace {

// A float or double, scalar or vector, with operators that emit code.
struct Real {
  LaneBuilder* builder;
  llvm::Value* value;

  Real like(double number) const { return {builder, llvm::ConstantFP::get(value->getType(), number)}; }
  Real with(llvm::Value* other) const { return {builder, other}; }
  llvm::Type* retyped(llvm::Type* element) const { return value->getType()->getWithNewType(element); }
  llvm::Value* bits() const {
    return builder->CreateBitCast(value, retyped(builder->getIntNTy(value->getType()->getScalarSizeInBits())));
  }
  Real from_bits(llvm::Value* bits) const { return with(builder->CreateBitCast(bits, value->getType())); }
};

Real operator+(Real a, Real b) { return a.with(a.builder->CreateFAdd(a.value, b.value)); }
Real operator-(Real a, Real b) { return a.with(a.builder->CreateFSub(a.value, b.value)); }
Real operator*(Real a, Real b) { return a.with(a.builder->CreateFMul(a.value, b.value)); }
Real operator/(Real a, Real b) { return a.with(a.builder->CreateFDiv(a.value, b.value)); }
Real operator+(Real a, double b) { return a + a.like(b); }
Real operator*(Real a, double b) { return a * a.like(b); }
llvm::Value* operator<(Real a, double b) { return a.builder->CreateFCmpOLT(a.value, a.like(b).value); }
llvm::Value* operator>(Real a, double b) { return a.builder->CreateFCmpOGT(a.value, a.like(b).value); }
Real where(llvm::Value* condition, Real a, Real b) {
  return a.with(a.builder->CreateSelect(condition, a.value, b.value));
}
Real magnitude(Real a) { return a.with(a.builder->CreateUnaryIntrinsic(llvm::Intrinsic::fabs, a.value)); }
llvm::Value* integer_like(llvm::Value* model, int64_t number) {
  return llvm::ConstantInt::getSigned(model->getType(), number);
}

// NaN passes through.
Real clamp(Real x, double low, double high) { return where(x < low, x.like(low), where(x > high, x.like(high), x)); }

Real polynomial(Real x, std::initializer_list<double> from_constant_term) {
  Real sum = x.like(*std::prev(from_constant_term.end()));
  for (const double coefficient : std::views::reverse(from_constant_term) | std::views::drop(1))
    sum = sum * x + coefficient;
  return sum;
}

// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
constexpr double kLn2High = 355.0 / 512;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;

// exp(x) = 2^exponent * (1 + excess).
struct Exponential {
  llvm::Value* exponent;
  Real excess;
};

Exponential reduce_exponential(Real x) {
  // Adding this rounds to a whole number, which then stands in the low bits.
  constexpr double kRounder = 0x1.8p23;
  const Real shifted = x * std::numbers::log2e + kRounder;
  const Real n = shifted + -kRounder;
  const Real r = x - n * kLn2High - n * kLn2Low;
  return {x.builder->CreateSub(shifted.bits(), x.like(kRounder).bits()),
          r + r * r * polynomial(r, {1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040})};
}

Real power_of_two(Real model, llvm::Value* exponent) {
  return model.from_bits(model.builder->CreateShl(model.builder->CreateAdd(exponent, integer_like(exponent, 127)), 23));
}

// Scaled in two steps, so that results can be subnormal or overflow.
Real exp(Real x) {
  const auto [exponent, excess] = reduce_exponential(clamp(x, -104, 89));
  llvm::Value* half = x.builder->CreateAShr(exponent, 1);
  return (excess + 1) * power_of_two(x, half) * power_of_two(x, x.builder->CreateSub(exponent, half));
}

// tanh |x| = e / (e + 2) for e = exp(2 |x|) - 1, which does not cancel near zero.
Real tanh(Real x) {
  const auto [exponent, excess] = reduce_exponential(clamp(magnitude(x) * 2, 0, 40));
  const Real scale = power_of_two(x, exponent);
  const Real e = scale * excess + (scale + -1);
  return x.with(x.builder->CreateCopySign((e / (e + 2)).value, x.value));
}

// x = 2^exponent * (1 + f) with 1 + f within a factor of sqrt 2 of 1, and log(1 + f) = 2 atanh(f / (2 + f)).
Real log(Real x) {
  LaneBuilder& builder = *x.builder;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  llvm::Value* subnormal = x < std::numeric_limits<float>::min();
  llvm::Value* bits = where(subnormal, x * 0x1p23, x).bits();
  llvm::Value* exponent = builder.CreateAShr(builder.CreateSub(bits, x.like(std::numbers::sqrt2 / 2).bits()), 23);
  const Real f = x.from_bits(builder.CreateSub(bits, builder.CreateShl(exponent, 23))) + -1;
  const Real n = x.with(builder.CreateSIToFP(exponent, x.value->getType())) - where(subnormal, x.like(23), x.like(0));
  const Real s = f / (f + 2);
  const Real z = s * s;
  const Real fraction = f - s * (f - z * polynomial(z, {2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9}));
  const Real ordinary = n * kLn2High + (fraction + n * kLn2Low);
  const Real special = where(x < 0, x.like(std::numeric_limits<double>::quiet_NaN()),
                             where(builder.CreateFCmpOEQ(x.value, x.like(0).value), x.like(-kInfinity), x));
  return where(builder.CreateAnd(x > 0, x < kInfinity), ordinary, special);
}

llvm::Value* call_library(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  if (!a->getType()->isVectorTy()) {
    llvm::CallInst* call = builder.call(math_symbol(op, type), a->getType(), {a, b});
    call->getCalledFunction()->setDoesNotAccessMemory();
    call->getCalledFunction()->setWillReturn();
    call->getCalledFunction()->setSpeculatable();
    return call;
  }
  llvm::Value* results = a;
  for (int lane = 0; lane < builder.lanes(); ++lane) {
    llvm::Value* result =
        call_library(builder, op, type, builder.CreateExtractElement(a, lane), builder.CreateExtractElement(b, lane));
    results = builder.CreateInsertElement(results, result, lane);
  }
  return results;
}

// The reduction by quarter turns is done in double, with pi / 2 in two parts; it is exact enough up to this size.
constexpr double kLargestReducedAngle = 0x1p20;

Real sine_or_cosine(Op op, Real x) {
  LaneBuilder& builder = *x.builder;
  constexpr double kRounder = 0x1.8p52;
  constexpr double kQuarterTurnHigh = 0x1.921fb544p0;
  constexpr double kQuarterTurnLow = 0x1.0b4611a626331p-34;
  const Real wide = x.with(builder.CreateFPExt(x.value, x.retyped(builder.getDoubleTy())));
  const Real shifted = wide * (2 / std::numbers::pi) + kRounder;
  const Real n = shifted + -kRounder;
  const Real r =
      x.with(builder.CreateFPTrunc((wide - n * kQuarterTurnHigh - n * kQuarterTurnLow).value, x.value->getType()));
  llvm::Value* quadrant = builder.CreateTrunc(shifted.bits(), x.retyped(builder.getInt32Ty()));
  if (op == Op::Cos) quadrant = builder.CreateAdd(quadrant, integer_like(quadrant, 1));

  const Real z = r * r;
  const Real sine = r + r * z * polynomial(z, {-1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880});
  const Real cosine = polynomial(z, {1, -1.0 / 2, 1.0 / 24, -1.0 / 720, 1.0 / 40320, -1.0 / 3628800});
  const Real unsigned_result = where(builder.CreateIsNull(builder.CreateAnd(quadrant, 1)), sine, cosine);
  const Real near =
      x.from_bits(builder.CreateXor(unsigned_result.bits(), builder.CreateShl(builder.CreateAnd(quadrant, 2), 30)));

  llvm::Value* far = magnitude(x) > kLargestReducedAngle;
  llvm::AllocaInst* result = builder.slot_holding(near.value);
  builder.branch(
      far->getType()->isVectorTy() ? builder.any(builder.from_flags(far)) : far,
      [&] {
        builder.CreateStore(where(far, x.with(call_library(builder, op, Type::F32, x.value, x.value)), near).value,
                            result);
      },
      {}, Odds::Rare);
  return x.with(builder.read(result));
}

}  // namespace

llvm::Value* emit_math(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  const Real x{&builder, a};
  if (type == Type::F32) {
    if (op == Op::Exp) return exp(x).value;
    if (op == Op::Log) return log(x).value;
    if (op == Op::Tanh) return tanh(x).value;
    if (op == Op::Sin || op == Op::Cos) return sine_or_cosine(op, x).value;
  }
  return call_library(builder, op, type, a, b);
}

}  // namespace pullback::compiler::llvm_backend
