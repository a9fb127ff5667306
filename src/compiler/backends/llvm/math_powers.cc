// Exponentials, logarithms and powers.
#include "compiler/backends/llvm/math_powers.h"

#include <numbers>
#include <vector>

namespace pullback::compiler::llvm_backend::math {
namespace {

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

const Format& format_of(Real x) { return x.is_single() ? kSingle : kDouble; }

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

// In two steps, so that results can be subnormal or overflow.
Real scaled(const Format& format, Real x, llvm::Value* exponent) {
  llvm::Value* half = x.builder->CreateAShr(exponent, 1);
  const Real partly = x * power_of_two(format, x, half);
  return partly * power_of_two(format, x, x.builder->CreateSub(exponent, half));
}

Real exp(const Format& format, Real x) {
  const double beyond_range = (format.bias + format.fraction_bits + 2) * std::numbers::ln2;
  const auto [exponent, excess] = reduce_exponential(format, clamp(x, -beyond_range, beyond_range));
  return scaled(format, excess + 1, exponent);
}

// x = 2^exponent * mantissa. Whatever the bits of x, the mantissa is within a factor of sqrt 2 of 1.
struct Factors {
  Real exponent;
  Real mantissa;
};

Factors factors_of(const Format& format, Real x) {
  LaneBuilder& builder = *x.builder;
  const int digits = format.fraction_bits;
  llvm::Value* subnormal = x < std::ldexp(1.0, 1 - format.bias);
  llvm::Value* bits = where(subnormal, x * std::ldexp(1.0, digits), x).bits();
  llvm::Value* exponent = builder.CreateAShr(builder.CreateSub(bits, x.like(std::numbers::sqrt2 / 2).bits()), digits);
  llvm::Value* whole = builder.CreateTrunc(exponent, x.retyped(builder.getInt32Ty()));
  return {x.with(builder.CreateSIToFP(whole, x.value->getType())) - where(subnormal, x.like(digits), x.like(0)),
          x.from_bits(builder.CreateSub(bits, builder.CreateShl(exponent, digits)))};
}

llvm::Value* is_positive_and_finite(Real x) { return x.builder->CreateAnd(x > 0, x < kInfinity); }

// log(1 + f) = 2 atanh(f / (2 + f)).
Real log(const Format& format, Real x) {
  const auto [n, mantissa] = factors_of(format, x);
  const Real f = mantissa + -1;
  const Real s = f / (f + 2);
  const Real z = s * s;
  const Real fraction = f - s * (f - z * polynomial(z, format.log_terms, [](int k) { return 2.0 / (2 * k + 3); }));
  const Real ordinary = n * format.ln2_high + (fraction + n * format.ln2_low);
  const Real special = where(x < 0, x.like(kNaN), where(x == 0, x.like(-kInfinity), x));
  return where(is_positive_and_finite(x), ordinary, special);
}

// The table holds log(kSteps / step), for each step that is the nearest to kSteps / mantissa for some mantissa.
constexpr int kSteps = 256;
constexpr int kFirstStep = 181;
constexpr int kLastStep = 362;

// Each entry is a multiple of 2^-32, as `ln2_high` is, and then the rest. The series of 2 atanh is summed in whole
// numbers, so that the table does not depend on the C library.
llvm::Constant* logarithm_table(llvm::LLVMContext& context) {
  constexpr int kPoint = 100;
  constexpr int kRestBits = kPoint - 32;
  std::vector<double> entries;
  for (int step = kFirstStep; step <= kLastStep; ++step) {
    const int above = kSteps - step;
    const int below = kSteps + step;
    __int128_t sum = 0;
    __int128_t power = (__int128_t{2} << kPoint) * above / below;
    for (int odd = 1; power != 0; odd += 2) {
      sum += power / odd;
      power = power * above * above / below / below;
    }
    const __int128_t rest = sum % (__int128_t{1} << kRestBits);
    for (const __int128_t part : {sum - rest, rest}) entries.push_back(std::ldexp(static_cast<double>(part), -kPoint));
  }
  return llvm::ConstantDataArray::get(context, entries);
}

Pair tabled_logarithm(Real model, llvm::Value* step) {
  LaneBuilder& builder = *model.builder;
  llvm::Value* table =
      constant_table(builder, "pullback_logarithms", [&] { return logarithm_table(builder.getContext()); });
  llvm::Value* row = builder.CreateShl(builder.CreateSub(step, integer_like(step, kFirstStep)), 1);
  const auto column = [&](int index) {
    llvm::Type* type = model.value->getType();
    llvm::Value* first = builder.CreateConstGEP1_32(builder.getDoubleTy(), table, index);
    llvm::Value* address = builder.CreateGEP(builder.getDoubleTy(), first, row);
    if (!type->isVectorTy()) return model.with(builder.CreateLoad(type, address));
    return model.with(builder.CreateMaskedGather(type, address, llvm::Align(sizeof(double))));
  };
  return {column(0), column(1)};
}

// To about 66 bits, of which the high part has 26. With c = step / kSteps near 1 / mantissa,
// log x = exponent * ln 2 + log(1 / c) + log(1 + r), where r = mantissa * c - 1 is small enough to fit a double
// exactly.
Pair long_logarithm(Real x) {
  LaneBuilder& builder = *x.builder;
  const auto [n, mantissa] = factors_of(kDouble, x);
  const Real shifted = x.like(1) / mantissa + kRounder / kSteps;
  const Real c = shifted + -kRounder / kSteps;
  const Pair tabled = tabled_logarithm(x, builder.CreateTrunc(shifted.bits(), x.retyped(builder.getInt32Ty())));
  const Real upper = upper_half(mantissa);
  const Real r = (upper * c + -1) + (mantissa - upper) * c;

  // With r rounded to a multiple of 2^-20, the large terms add up without error.
  const Real coarse = (r + kRounder * 0x1p-20) + -kRounder * 0x1p-20;
  const Real fine = r - coarse;
  const Real large = (n * kDouble.ln2_high + tabled.high) + (coarse - coarse * coarse * 0.5);
  constexpr double kLargest = std::numbers::sqrt2 / 2 / kSteps;
  const Real series = economized(r, -kLargest, kLargest, 5, [](int k) { return alternating(k) / (k + 3); });
  const Real small = (n * kDouble.ln2_low + tabled.low - fine * (r + coarse) * 0.5) + r * r * r * series;
  const Real high = upper_half(large + fine);
  return {high, (large - high) + fine + small};
}

// exp(x) = 2^exponent * mantissa.
struct Power {
  llvm::Value* exponent;
  Real mantissa;
};

// The error before the last rounding is under half a unit, so a result that a double can hold comes out exactly.
Power long_exponential(Pair x) {
  const Real shifted = x.high * std::numbers::log2e + kRounder;
  const Real n = shifted + -kRounder;
  const Pair reduced{x.high - n * kDouble.ln2_high, x.low - n * kDouble.ln2_low};
  const Real r = reduced.rounded();
  // The low part adds a little.
  constexpr double kLargest = std::numbers::ln2 / 2 + 0x1p-9;
  const Real series = economized(r, -kLargest, kLargest, 11, [](int k) { return 1 / factorial(k + 2); });
  const Pair linear = exact_sum(r.like(1), reduced.high);
  return {r.builder->CreateSub(shifted.bits(), r.like(kRounder).bits()),
          linear.high + ((linear.low + reduced.low) + r * r * series)};
}

// Without `floor`, which is a call on some CPUs.
llvm::Value* is_whole(Real x) {
  const double all_whole = std::ldexp(1.0, format_of(x).fraction_bits);
  const Real size = at_most(magnitude(x), all_whole);
  return (size + all_whole) + -all_whole == size;
}

// C's `pow`, from |x|^y.
Real with_special_cases(Real x, Real y, Real size) {
  LaneBuilder& builder = *x.builder;
  llvm::Value* whole = is_whole(y);
  llvm::Value* is_odd = builder.CreateAnd(whole, builder.CreateNot(is_whole(y * 0.5)));
  llvm::Value* is_complex = builder.CreateAnd({is_positive_and_finite(x * -1), builder.CreateNot(whole)});
  llvm::Value* is_one = builder.CreateOr({y == 0, x == 1, builder.CreateAnd(x == -1, magnitude(y) == kInfinity)});
  return where(is_one, x.like(1), where(is_complex, x.like(kNaN), where(is_odd, with_sign_of(x, size), size)));
}

Real long_pow(Real x, Real y) {
  LaneBuilder& builder = *x.builder;
  const Real base = magnitude(x);
  const Pair logarithm = long_logarithm(base);
  const Real upper = upper_half(y);
  const Pair product{upper * logarithm.high, (y - upper) * logarithm.high + y * logarithm.low};
  const Power power = long_exponential(product);

  // The result is a normal number within the first bound, and zero or infinite beyond the second.
  constexpr double kNormalRange = 700;
  constexpr double kFiniteRange = 800;
  const Real usual = x.from_bits(builder.CreateAdd(power.mantissa.bits(), builder.CreateShl(power.exponent, 52)));
  llvm::Value* is_usual = builder.CreateAnd(is_positive_and_finite(x), magnitude(product.high) < kNormalRange);
  return amended_if(builder.CreateNot(is_usual), usual, [&] {
    const Real rough = where(is_positive_and_finite(base), product.high, y * where(x == 0, x.like(-kInfinity), base));
    const Real extreme = where(rough < 0, x.like(0), rough * kInfinity);
    return with_special_cases(
        x, y, where(magnitude(rough) < kFiniteRange, scaled(kDouble, power.mantissa, power.exponent), extreme));
  });
}

}  // namespace

Real exp(Real x) { return exp(format_of(x), x); }
Real log(Real x) { return log(format_of(x), x); }

// tanh |x| = e / (e + 2) for e = exp(2 |x|) - 1, which does not cancel near zero.
Real tanh(Real x) {
  const Format& format = format_of(x);
  const auto [exponent, excess] = reduce_exponential(format, clamp(magnitude(x) * 2, 0, 40));
  const Real scale = power_of_two(format, x, exponent);
  const Real e = scale * excess + (scale + -1);
  return with_sign_of(x, e / (e + 2));
}

// The product with y magnifies the logarithm's error, so both need more digits than the result has.
Real pow(Real x, Real y) {
  if (!x.is_single()) return long_pow(x, y);
  const Real logarithm = log(kDoubleForSingle, widened(magnitude(x)));
  return with_special_cases(x, y, narrowed(exp(kDoubleForSingle, widened(y) * logarithm)));
}

}  // namespace pullback::compiler::llvm_backend::math
