// Each function reduces its argument to a small interval, where a Taylor series is accurate to a fraction of a unit
// in the last place.
#include "compiler/backends/llvm/math.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "compiler/backends/llvm/symbols.h"

namespace pullback::compiler::llvm_backend {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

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
llvm::Value* operator==(Real a, double b) { return a.builder->CreateFCmpOEQ(a.value, a.like(b).value); }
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

// `term(0) + term(1) x + ...`
Real polynomial(Real x, int terms, double (*term)(int)) {
  Real sum = x.like(term(terms - 1));
  for (int power = terms - 2; power >= 0; --power) sum = sum * x + term(power);
  return sum;
}

double factorial(int n) { return n <= 1 ? 1 : n * factorial(n - 1); }
double alternating(int n) { return n % 2 == 0 ? 1 : -1; }

// What differs between the two float types.
struct Format {
  int fraction_bits;
  int bias;
  int exp_terms;
  int log_terms;
  // ln 2 in two parts. The first is short enough that its product with an exponent is exact.
  double ln2_high;
  double ln2_low;

  // Adding this rounds to a whole number, which then stands in the low bits.
  double rounder() const { return std::ldexp(1.5, fraction_bits); }
};

constexpr Format kSingle{23, 127, 6, 4, 355.0 / 512, std::numbers::ln2 - 355.0 / 512};
constexpr Format kDouble{52, 1023, 12, 10, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33};
// Doubles, with series just long enough for a result that is rounded to a float.
constexpr Format kDoubleForSingle{52, 1023, 7, 6, kDouble.ln2_high, kDouble.ln2_low};

Real widened(Real x) { return x.with(x.builder->CreateFPExt(x.value, x.retyped(x.builder->getDoubleTy()))); }
Real narrowed(Real x) { return x.with(x.builder->CreateFPTrunc(x.value, x.retyped(x.builder->getFloatTy()))); }
Real with_sign_of(Real sign, Real x) { return x.with(x.builder->CreateCopySign(x.value, sign.value)); }

// exp(x) = 2^exponent * (1 + excess).
struct Exponential {
  llvm::Value* exponent;
  Real excess;
};

Exponential reduce_exponential(const Format& format, Real x) {
  const Real shifted = x * std::numbers::log2e + format.rounder();
  const Real n = shifted + -format.rounder();
  const Real r = x - n * format.ln2_high - n * format.ln2_low;
  return {x.builder->CreateSub(shifted.bits(), x.like(format.rounder()).bits()),
          r + r * r * polynomial(r, format.exp_terms, [](int k) { return 1 / factorial(k + 2); })};
}

Real power_of_two(const Format& format, Real model, llvm::Value* exponent) {
  llvm::Value* biased = model.builder->CreateAdd(exponent, integer_like(exponent, format.bias));
  return model.from_bits(model.builder->CreateShl(biased, format.fraction_bits));
}

// Scaled in two steps, so that results can be subnormal or overflow.
Real exp(const Format& format, Real x) {
  const double beyond_range = (format.bias + format.fraction_bits + 2) * std::numbers::ln2;
  const auto [exponent, excess] = reduce_exponential(format, clamp(x, -beyond_range, beyond_range));
  llvm::Value* half = x.builder->CreateAShr(exponent, 1);
  return (excess + 1) * power_of_two(format, x, half) * power_of_two(format, x, x.builder->CreateSub(exponent, half));
}

// tanh |x| = e / (e + 2) for e = exp(2 |x|) - 1, which does not cancel near zero.
Real tanh(const Format& format, Real x) {
  const auto [exponent, excess] = reduce_exponential(format, clamp(magnitude(x) * 2, 0, 40));
  const Real scale = power_of_two(format, x, exponent);
  const Real e = scale * excess + (scale + -1);
  return with_sign_of(x, e / (e + 2));
}

// x = 2^exponent * (1 + f) with 1 + f within a factor of sqrt 2 of 1, and log(1 + f) = 2 atanh(f / (2 + f)).
Real log(const Format& format, Real x) {
  LaneBuilder& builder = *x.builder;
  const int digits = format.fraction_bits;
  llvm::Value* subnormal = x < std::ldexp(1.0, 1 - format.bias);
  llvm::Value* bits = where(subnormal, x * std::ldexp(1.0, digits), x).bits();
  llvm::Value* exponent = builder.CreateAShr(builder.CreateSub(bits, x.like(std::numbers::sqrt2 / 2).bits()), digits);
  const Real f = x.from_bits(builder.CreateSub(bits, builder.CreateShl(exponent, digits))) + -1;
  const Real n =
      x.with(builder.CreateSIToFP(builder.CreateTrunc(exponent, x.retyped(builder.getInt32Ty())), x.value->getType())) -
      where(subnormal, x.like(digits), x.like(0));
  const Real s = f / (f + 2);
  const Real z = s * s;
  const Real fraction = f - s * (f - z * polynomial(z, format.log_terms, [](int k) { return 2.0 / (2 * k + 3); }));
  const Real ordinary = n * format.ln2_high + (fraction + n * format.ln2_low);
  const Real special = where(x < 0, x.like(kNaN), where(x == 0, x.like(-kInfinity), x));
  return where(builder.CreateAnd(x > 0, x < kInfinity), ordinary, special);
}

// In double, since the product magnifies the logarithm's error. The cases are those of C's `pow`.
Real pow(Real x, Real y) {
  LaneBuilder& builder = *x.builder;
  const Real size = narrowed(exp(kDoubleForSingle, widened(y) * log(kDoubleForSingle, widened(magnitude(x)))));
  const auto is_whole = [&](Real a) {
    return builder.CreateFCmpOEQ(builder.CreateUnaryIntrinsic(llvm::Intrinsic::floor, a.value), a.value);
  };
  llvm::Value* is_odd = builder.CreateAnd(is_whole(y), builder.CreateNot(is_whole(y * 0.5)));
  llvm::Value* is_complex = builder.CreateAnd({x<0, x> - kInfinity, builder.CreateNot(is_whole(y))});
  llvm::Value* is_one = builder.CreateOr({y == 0, x == 1, builder.CreateAnd(x == -1, magnitude(y) == kInfinity)});
  return where(is_one, x.like(1), where(is_complex, x.like(kNaN), where(is_odd, with_sign_of(x, size), size)));
}

// On doubles that will be rounded to floats. Reflections bring the angle within a sixteenth of a turn of zero.
Real atan2(Real y, Real x) {
  LaneBuilder& builder = *x.builder;
  constexpr double kPi = std::numbers::pi;
  // Beyond every float, so infinities keep their meaning.
  const Real across = clamp(magnitude(x), 0, 1e100);
  const Real up = clamp(magnitude(y), 0, 1e100);
  llvm::Value* steep = up - across > 0;
  const Real low = where(steep, across, up);
  const Real high = where(steep, up, across);
  llvm::Value* diagonal = low - high * (std::numbers::sqrt2 - 1) > 0;
  const Real t = where(diagonal, low - high, low) / where(diagonal, low + high, where(high == 0, x.like(1), high));
  Real angle = t * polynomial(t * t, 10, [](int k) { return alternating(k) / (2 * k + 1); });
  angle = where(diagonal, angle + kPi / 4, angle);
  angle = where(steep, x.like(kPi / 2) - angle, angle);
  return with_sign_of(y, where(builder.CreateIsNeg(x.bits()), x.like(kPi) - angle, angle));
}

Real arcsine_or_arccosine(Op op, Real x) {
  const Real other = x.with(x.builder->CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, (x.like(1) - x * x).value));
  return op == Op::Asin ? atan2(x, other) : atan2(other, x);
}

// Vectors go through memory, a lane at a time, which keeps the code small.
llvm::Value* call_library(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  if (!a->getType()->isVectorTy()) {
    llvm::CallInst* call = builder.call(math_symbol(op, type), a->getType(), {a, b});
    call->getCalledFunction()->setDoesNotAccessMemory();
    call->getCalledFunction()->setWillReturn();
    call->getCalledFunction()->setSpeculatable();
    return call;
  }
  llvm::Type* element = a->getType()->getScalarType();
  llvm::AllocaInst* firsts = builder.slot_holding(a);
  llvm::AllocaInst* seconds = builder.slot_holding(b);
  builder.for_each_lane(builder.all_lanes(), [&](llvm::Value* lane) {
    llvm::Value* first = builder.CreateGEP(element, firsts, lane);
    llvm::Value* left = builder.CreateLoad(element, first);
    llvm::Value* right = builder.CreateLoad(element, builder.CreateGEP(element, seconds, lane));
    builder.CreateStore(call_library(builder, op, type, left, right), first);
  });
  return builder.read(firsts);
}

// The reduction by quarter turns is done in double, with pi / 2 in two parts; it is exact enough up to this size.
constexpr double kLargestReducedAngle = 0x1p20;

Real trigonometric(Op op, Real x) {
  LaneBuilder& builder = *x.builder;
  constexpr double kQuarterTurnHigh = 0x1.921fb544p0;
  constexpr double kQuarterTurnLow = 0x1.0b4611a626331p-34;
  const Real wide = widened(x);
  const Real shifted = wide * (2 / std::numbers::pi) + kDouble.rounder();
  const Real n = shifted + -kDouble.rounder();
  const Real r = narrowed(wide - n * kQuarterTurnHigh - n * kQuarterTurnLow);
  llvm::Value* quadrant = builder.CreateTrunc(shifted.bits(), x.retyped(builder.getInt32Ty()));
  if (op == Op::Cos) quadrant = builder.CreateAdd(quadrant, integer_like(quadrant, 1));

  const Real z = r * r;
  const Real sine = r - r * z * polynomial(z, 4, [](int k) { return alternating(k) / factorial(2 * k + 3); });
  const Real cosine = polynomial(z, 6, [](int k) { return alternating(k) / factorial(2 * k); });
  llvm::Value* even = builder.CreateIsNull(builder.CreateAnd(quadrant, 1));
  Real near = where(even, sine, cosine);
  if (op == Op::Tan) {
    near = near / where(even, cosine, sine * -1);
  } else {
    near = x.from_bits(builder.CreateXor(near.bits(), builder.CreateShl(builder.CreateAnd(quadrant, 2), 30)));
  }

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
  const Real y{&builder, b};
  const Format& format = type == Type::F32 ? kSingle : kDouble;
  if (op == Op::Exp) return exp(format, x).value;
  if (op == Op::Log) return log(format, x).value;
  if (op == Op::Tanh) return tanh(format, x).value;
  if (type == Type::F32) {
    if (op == Op::Pow) return pow(x, y).value;
    if (op == Op::Atan2) return narrowed(atan2(widened(x), widened(y))).value;
    if (op == Op::Asin || op == Op::Acos) return narrowed(arcsine_or_arccosine(op, widened(x))).value;
    if (op == Op::Sin || op == Op::Cos || op == Op::Tan) return trigonometric(op, x).value;
  }
  return call_library(builder, op, type, a, b);
}

}  // namespace pullback::compiler::llvm_backend
