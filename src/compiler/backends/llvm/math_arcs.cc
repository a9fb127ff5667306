// The inverse trigonometric functions. Each finds a number of eighths of a turn, and a small angle to add to them.
#include "compiler/backends/llvm/math_arcs.h"

#include <numbers>

namespace pullback::compiler::llvm_backend::math {
namespace {

// The high part ends in three zero bits, so its small multiples are exact.
constexpr double kEighthTurnHigh = std::numbers::pi / 4;
constexpr double kEighthTurnLow = 0x1.1a62633145c07p-55;

// On doubles that will be rounded to floats. Reflections bring the angle within a sixteenth of a turn of zero.
Real short_atan2(Real y, Real x) {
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

Real other_leg(Real x) { return square_root(x.like(1) - x * x); }

// eighths * pi / 4 + t + t z series
Real angle_from(Real eighths, Real t, Real z, Real series) {
  const Pair sum = exact_sum(eighths * kEighthTurnHigh, t);
  return sum.high + ((sum.low + eighths * kEighthTurnLow) + t * z * series);
}

// The coefficient of x^(2 k + 3) in asin x.
double arcsine_term(int k) {
  double product = 1;
  for (int i = 0; i <= k; ++i) product *= (2.0 * i + 1) / (2 * i + 2);
  return product / (2 * k + 3);
}

// Beyond a half, asin |x| = pi / 2 - 2 asin sqrt((1 - |x|) / 2). And acos x = pi / 2 - asin x.
Real arcsine_or_arccosine(Op op, Real x) {
  const Real size = magnitude(x);
  llvm::Value* large = size > 0.5;
  const Real folded = (x.like(1) - size) * 0.5;
  const Real z = where(large, folded, x * x);
  const Real t = where(large, square_root(folded) * -2, size);
  const Real eighths = where(large, x.like(2), x.like(0));
  const Real series = economized(z, 0, 0.25, 13, arcsine_term);
  if (op == Op::Asin) return with_sign_of(x, angle_from(eighths, t, z, series));
  return angle_from(x.like(2) - flipped(eighths, x.bits()), flipped(t * -1, x.bits()), z, series);
}

}  // namespace

Real asin(Real x) {
  if (!x.is_single()) return arcsine_or_arccosine(Op::Asin, x);
  const Real wide = widened(x);
  return narrowed(short_atan2(wide, other_leg(wide)));
}

Real acos(Real x) {
  if (!x.is_single()) return arcsine_or_arccosine(Op::Acos, x);
  const Real wide = widened(x);
  return narrowed(short_atan2(other_leg(wide), wide));
}

Real atan2(Real y, Real x) {
  if (x.is_single()) {
    const Real wide = widened(y);
    return narrowed(short_atan2(wide, widened(x)));
  }
  const Real across = magnitude(x);
  const Real up = magnitude(y);
  llvm::Value* steep = up > across;
  const Real low = where(steep, across, up);
  const Real high = where(steep, up, across);
  // From a slope of a half the angle is measured from the diagonal, and `low - high` is exact.
  llvm::Value* diagonal = low > where(low == kInfinity, x.like(0), high * 0.5);
  // Keeps the sum finite.
  const Real scale = where(high > 1, x.like(0.5), x.like(1));
  const Real ratio = where(diagonal, (low - high) * scale, low) / where(diagonal, low * scale + high * scale, high);
  // Two zeros or two infinities have no ratio.
  const Real t = where(low == high, x.like(0), ratio);
  const Real z = t * t;
  const Real series = economized(z, 0, 0.25, 13, [](int k) { return -alternating(k) / (2 * k + 3); });

  // The angle is measured from the nearest axis, in a direction that changes from one octant to the next.
  const Real mirror = flipped(where(steep, x.like(-1), x.like(1)), x.bits());
  const Real axis = where(steep, x.like(2), x.like(2) - with_sign_of(x, x.like(2)));
  return with_sign_of(y, angle_from(axis + where(diagonal, mirror, x.like(0)), t * mirror, z, series));
}

}  // namespace pullback::compiler::llvm_backend::math
