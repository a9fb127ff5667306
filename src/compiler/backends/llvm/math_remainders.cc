// A remainder is always a float, so it can be found exactly: by long division in doubles, with digits of 25 bits.
#include "compiler/backends/llvm/math_remainders.h"

namespace pullback::compiler::llvm_backend::math {
namespace {

constexpr double kBase = 0x1p25;

Real floor(Real x) { return x.with(x.builder->CreateUnaryIntrinsic(llvm::Intrinsic::floor, x.value)); }

llvm::Value* any(LaneBuilder& builder, llvm::Value* flags) {
  return flags->getType()->isVectorTy() ? builder.any(builder.from_flags(flags)) : flags;
}

// For a quotient of one digit, whose products with the halves of `y` are exact. A single's second half is zero.
Real reduce(Real x, Real y, bool was_single) {
  const Real digit = floor(x / y);
  const Real high = was_single ? y : upper_half(y);
  const Real rest = was_single ? x - digit * y : (x - digit * high) - digit * (y - high);
  return where(x < y, x, where(rest < 0.0, rest + y, rest));
}

// Scales the divisor up until the quotient is one digit, and then takes a digit at each step back down.
Real reduce_by_digits(Real x, Real y, bool was_single) {
  LaneBuilder& builder = *x.builder;
  llvm::AllocaInst* divisor_slot = builder.slot_holding(y.value);
  llvm::AllocaInst* rest_slot = builder.slot_holding(x.value);
  const auto divisor = [&] { return y.with(builder.read(divisor_slot)); };
  const auto rest = [&] { return x.with(builder.read(rest_slot)); };
  const auto is_small = [&] { return builder.CreateAnd(divisor() * kBase < x, y > 0.0); };
  builder.repeat_while(
      [&] { return any(builder, is_small()); },
      [&] { builder.CreateStore(where(is_small(), divisor() * kBase, divisor()).value, divisor_slot); });
  builder.repeat_while([&] { return any(builder, divisor() > y); },
                       [&] {
                         builder.CreateStore(reduce(rest(), divisor(), was_single).value, rest_slot);
                         builder.CreateStore(where(divisor() > y, divisor() * (1 / kBase), y).value, divisor_slot);
                       });
  return reduce(rest(), y, was_single);
}

// C's `fmod`.
Real truncated_remainder(Real a, Real b) {
  const bool single = a.is_single();
  const Real x = magnitude(single ? widened(a) : a);
  const Real y = magnitude(single ? widened(b) : b);
  const Real rest = amended_if(y * kBase < x, reduce(x, y, single), [&] { return reduce_by_digits(x, y, single); });
  return with_sign_of(a, single ? narrowed(rest) : rest);
}

llvm::Value* have_opposite_signs(Real a, Real b) { return with_sign_of(b, a.like(1)) * a < 0.0; }

}  // namespace

Real remainder(Real a, Real b) {
  const Real rest = truncated_remainder(a, b);
  return with_sign_of(b, where(have_opposite_signs(rest, b), rest + b, rest));
}

Real floor_quotient(Real a, Real b) {
  const Real rest = truncated_remainder(a, b);
  const Real truncated = (a - rest) / b;
  const Real near = where(have_opposite_signs(rest, b), truncated + -1.0, truncated);
  const Real whole = where(near - floor(near) > 0.5, floor(near) + 1.0, floor(near));
  return where(b == 0.0, a / b, with_sign_of(a / b, whole));
}

}  // namespace pullback::compiler::llvm_backend::math
