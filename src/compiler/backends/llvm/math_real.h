// The notation that the mathematical functions are written in.
#pragma once

#include <cmath>
#include <limits>

#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend::math {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// A float or double, scalar or vector, with operators that emit code.
struct Real {
  LaneBuilder* builder;
  llvm::Value* value;

  bool is_single() const { return value->getType()->getScalarType()->isFloatTy(); }
  Real like(double number) const { return {builder, llvm::ConstantFP::get(value->getType(), number)}; }
  Real with(llvm::Value* other) const { return {builder, other}; }
  llvm::Type* retyped(llvm::Type* element) const { return value->getType()->getWithNewType(element); }
  llvm::Value* bits() const {
    return builder->CreateBitCast(value, retyped(builder->getIntNTy(value->getType()->getScalarSizeInBits())));
  }
  Real from_bits(llvm::Value* bits) const { return with(builder->CreateBitCast(bits, value->getType())); }
};

/// Adding this to a double rounds it to a whole number, which then stands in the low bits.
constexpr double kRounder = 0x1.8p52;

inline Real operator+(Real a, Real b) { return a.with(a.builder->CreateFAdd(a.value, b.value)); }
inline Real operator-(Real a, Real b) { return a.with(a.builder->CreateFSub(a.value, b.value)); }
inline Real operator*(Real a, Real b) { return a.with(a.builder->CreateFMul(a.value, b.value)); }
inline Real operator/(Real a, Real b) { return a.with(a.builder->CreateFDiv(a.value, b.value)); }
inline Real operator+(Real a, double b) { return a + a.like(b); }
inline Real operator*(Real a, double b) { return a * a.like(b); }
inline llvm::Value* operator<(Real a, Real b) { return a.builder->CreateFCmpOLT(a.value, b.value); }
inline llvm::Value* operator==(Real a, Real b) { return a.builder->CreateFCmpOEQ(a.value, b.value); }
inline llvm::Value* operator>(Real a, Real b) { return a.builder->CreateFCmpOGT(a.value, b.value); }
inline llvm::Value* operator<(Real a, double b) { return a < a.like(b); }
inline llvm::Value* operator==(Real a, double b) { return a == a.like(b); }
inline llvm::Value* operator>(Real a, double b) { return a > a.like(b); }

inline Real where(llvm::Value* condition, Real a, Real b) {
  return a.with(a.builder->CreateSelect(condition, a.value, b.value));
}
inline Real magnitude(Real a) { return a.with(a.builder->CreateUnaryIntrinsic(llvm::Intrinsic::fabs, a.value)); }
inline Real square_root(Real a) { return a.with(a.builder->CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, a.value)); }
inline Real with_sign_of(Real sign, Real x) { return x.with(x.builder->CreateCopySign(x.value, sign.value)); }
inline Real widened(Real x) { return x.with(x.builder->CreateFPExt(x.value, x.retyped(x.builder->getDoubleTy()))); }
inline Real narrowed(Real x) { return x.with(x.builder->CreateFPTrunc(x.value, x.retyped(x.builder->getFloatTy()))); }
inline llvm::Value* integer_like(llvm::Value* model, int64_t number) {
  return llvm::ConstantInt::getSigned(model->getType(), number);
}

/// NaN passes through both.
inline Real at_most(Real x, double high) { return where(x > high, x.like(high), x); }
inline Real clamp(Real x, double low, double high) { return at_most(where(x < low, x.like(low), x), high); }

/// `x`, negated where the top bit of `bits` is set.
inline Real flipped(Real x, llvm::Value* bits) {
  return x.from_bits(x.builder->CreateXor(x.bits(), x.builder->CreateAnd(bits, x.like(-0.0).bits())));
}

/// A number with more digits than a double has, as a sum that is not carried out.
struct Pair {
  Real high;
  Real low;

  Real rounded() const { return high + low; }
};

/// `a` must be the larger, or a multiple of the last place of `b`.
inline Pair exact_sum(Real a, Real b) {
  const Real high = a + b;
  return {high, (a - high) + b};
}

/// The first 26 bits of a double. The product of two such numbers is exact, with no need for a fused multiply-add.
inline Real upper_half(Real x) {
  llvm::Value* bits = x.bits();
  return x.from_bits(x.builder->CreateAnd(bits, integer_like(bits, -(int64_t{1} << 27))));
}

/// The coefficient of each power in a Taylor series.
using Term = double (*)(int power);

inline double factorial(int n) { return n <= 1 ? 1 : n * factorial(n - 1); }
inline double alternating(int n) { return n % 2 == 0 ? 1 : -1; }

/// `term(0) + term(1) x + ...`
Real polynomial(Real x, int terms, Term term);

/// Close to the best polynomial of that many terms for the whole series, for `x` between `low` and `high`.
Real economized(Real x, double low, double high, int terms, Term term);

/// `usual`, unless any lane is `unusual`: then `amended`, which must give the other lanes their usual value.
Real amended_if(llvm::Value* unusual, Real usual, llvm::function_ref<Real()> amended);

/// The module's table of that name, which is filled on first use.
llvm::Value* constant_table(LaneBuilder& builder, llvm::StringRef name, llvm::function_ref<llvm::Constant*()> contents);

}  // namespace pullback::compiler::llvm_backend::math
