// Sine, cosine and tangent. Whole quarter turns are taken from the angle's magnitude, which leaves at most pi / 4.
#include "compiler/backends/llvm/math_angles.h"

#include <llvm/IR/Module.h>

#include <array>
#include <numbers>

namespace pullback::compiler::llvm_backend::math {
namespace {

// Angles up to this size are reduced inline, with pi / 2 in parts. All parts but the last have 33 bits, so that their
// products with the number of quarter turns are exact.
constexpr double kLargestNearAngle = 0x1p20;
constexpr std::array kQuarterTurn = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};

// The bits of 2 / pi, after a word of zeros for those before the point.
constexpr std::array<uint64_t, 20> kTwoOverPi = {
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
    0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
    0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
    0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};

// An angle as quarter turns, of which only the last two bits count, and a remainder.
struct Reduced {
  llvm::Value* quadrant;
  Pair rest;
};

Reduced reduce_near(Real size) {
  const Real shifted = size * (2 / std::numbers::pi) + kRounder;
  const Real n = shifted + -kRounder;
  const Pair second = exact_sum(size - n * kQuarterTurn[0], n * -kQuarterTurn[1]);
  const Pair third = exact_sum(second.high, n * -kQuarterTurn[2]);
  return {shifted.bits(), {third.high, (second.low - n * kQuarterTurn[3]) + third.low}};
}

// The upper 64 bits of the product.
llvm::Value* multiply_high(LaneBuilder& builder, llvm::Value* a, llvm::Value* b) {
  const auto upper = [&](llvm::Value* word) { return builder.CreateLShr(word, 32); };
  const auto lower = [&](llvm::Value* word) { return builder.CreateAnd(word, UINT32_MAX); };
  llvm::Value* a0 = lower(a);
  llvm::Value* a1 = upper(a);
  llvm::Value* b0 = lower(b);
  llvm::Value* b1 = upper(b);
  const auto multiply_add = [&](llvm::Value* left, llvm::Value* right, llvm::Value* addend) {
    return builder.CreateAdd(builder.CreateMul(left, right), addend);
  };
  llvm::Value* first = multiply_add(a1, b0, upper(builder.CreateMul(a0, b0)));
  llvm::Value* second = multiply_add(a0, b1, lower(first));
  llvm::Value* third = multiply_add(a1, b1, upper(first));
  return builder.CreateAdd(third, upper(second));
}

// The 192 bits of 2 / pi that matter for an angle with this biased exponent. Earlier ones give whole turns.
std::array<llvm::Value*, 3> window_of_two_over_pi(LaneBuilder& builder, llvm::Value* exponent) {
  llvm::Type* word = builder.getInt64Ty();
  llvm::Value* table = constant_table(builder, "pullback_two_over_pi",
                                      [&] { return llvm::ConstantDataArray::get(builder.getContext(), kTwoOverPi); });
  // The angle's last place is 2^(exponent - 1075), and bit 62 of the table is worth 2.
  llvm::Value* start = builder.CreateSub(exponent, builder.getInt64(1075 - 62));
  llvm::Value* first = builder.CreateGEP(word, table, builder.CreateLShr(start, 6));
  llvm::Value* previous = builder.CreateLoad(word, first);
  std::array<llvm::Value*, 3> window{};
  for (size_t i = 0; i < window.size(); ++i) {
    llvm::Value* next = builder.CreateLoad(word, builder.CreateConstGEP1_64(word, first, i + 1));
    window[i] = builder.CreateIntrinsic(llvm::Intrinsic::fshl, {word}, {previous, next, start});
    previous = next;
  }
  return window;
}

// Payne and Hanek's method, on a scalar. It finds 126 bits after the point of size * 2 / pi, which is enough since no
// double is within 2^-62 of a whole number of quarter turns.
Reduced reduce_far(Real size) {
  LaneBuilder& builder = *size.builder;
  constexpr uint64_t kLeadingBit = uint64_t{1} << 52;
  llvm::Value* mantissa = builder.CreateOr(builder.CreateAnd(size.bits(), kLeadingBit - 1), kLeadingBit);
  const auto window = window_of_two_over_pi(builder, builder.CreateLShr(size.bits(), 52));
  llvm::Value* lowest = multiply_high(builder, mantissa, window[2]);
  llvm::Value* low = builder.CreateAdd(builder.CreateMul(mantissa, window[1]), lowest);
  llvm::Value* high = builder.CreateZExt(builder.CreateICmpULT(low, lowest), builder.getInt64Ty());
  high = builder.CreateAdd(high, multiply_high(builder, mantissa, window[1]));
  high = builder.CreateAdd(high, builder.CreateMul(mantissa, window[0]));
  llvm::Value* quadrant = builder.CreateLShr(builder.CreateAdd(high, builder.getInt64(uint64_t{1} << 61)), 62);

  // The fraction, read as signed, in three parts that doubles hold exactly.
  const auto part = [&](llvm::Value* whole, double unit) {
    return size.with(builder.CreateSIToFP(whole, builder.getDoubleTy())) * unit;
  };
  const Real first = part(builder.CreateAShr(builder.CreateShl(high, 2), 12), 0x1p-52);
  llvm::Value* middle = builder.CreateShl(builder.CreateAnd(high, 1023), 42);
  const Pair turns = exact_sum(first, part(builder.CreateOr(middle, builder.CreateLShr(low, 22)), 0x1p-104));
  const Real last = part(builder.CreateAnd(low, (1 << 22) - 1), 0x1p-126);

  // pi / 2, with 26 bits in the high part.
  constexpr double kHigh = 0x1.921fb5p0;
  constexpr double kLow = 0x1.110b4611a6263p-26;
  const Real upper = upper_half(turns.high);
  const Real lower = (turns.high - upper) + (turns.low + last);
  return {quadrant, exact_sum(upper * kHigh, upper * kLow + lower * (std::numbers::pi / 2))};
}

double sine_term(int k) { return -alternating(k) / factorial(2 * k + 3); }

struct SineAndCosine {
  Pair sine;
  Pair cosine;
};

SineAndCosine sine_and_cosine(Pair angle) {
  // A little over (pi / 4)^2, since the number of quarter turns comes from a rounded product.
  constexpr double kLargestSquare = 0.617;
  const auto [r, low] = angle;
  const Real z = r * r;
  const Pair parabola = exact_sum(r.like(1), z * -0.5);
  const Real odd = economized(z, 0, kLargestSquare, 7, sine_term);
  const Real even = economized(z, 0, kLargestSquare, 6, [](int k) { return alternating(k) / factorial(2 * k + 4); });
  return {{r, low * parabola.high + r * z * odd}, {parabola.high, (parabola.low - r * low) + z * z * even}};
}

// A short first guess, corrected by its exact remainder.
Real quotient(Pair above, Pair below) {
  const Real whole = below.rounded();
  const Real inverse = whole.like(1) / whole;
  const Real guess = upper_half(above.rounded() * inverse);
  const Real upper = upper_half(whole);
  return guess + (((above.high - guess * upper) + above.low) - guess * ((below.high - upper) + below.low)) * inverse;
}

llvm::Value* is_even(LaneBuilder& builder, llvm::Value* quadrant) {
  return builder.CreateIsNull(builder.CreateAnd(quadrant, 1));
}

// `x`, negated where that bit of `quadrant` is set.
Real flipped_by_bit(Real x, llvm::Value* quadrant, int bit) {
  return flipped(x, x.builder->CreateShl(quadrant, x.value->getType()->getScalarSizeInBits() - 1 - bit));
}

// A cosine is the sine of an angle that is a quarter turn larger.
llvm::Value* quadrant_for(Op op, LaneBuilder& builder, llvm::Value* quadrant) {
  return op == Op::Cos ? builder.CreateAdd(quadrant, integer_like(quadrant, 1)) : quadrant;
}

Real of_reduced(Op op, const Reduced& angle) {
  LaneBuilder& builder = *angle.rest.high.builder;
  const auto [sine, cosine] = sine_and_cosine(angle.rest);
  llvm::Value* quadrant = quadrant_for(op, builder, angle.quadrant);
  llvm::Value* even = is_even(builder, quadrant);
  const auto choose = [&](Pair a, Pair b) { return Pair{where(even, a.high, b.high), where(even, a.low, b.low)}; };
  if (op == Op::Tan) return flipped_by_bit(quotient(choose(sine, cosine), choose(cosine, sine)), quadrant, 0);
  return flipped_by_bit(where(even, sine.rounded(), cosine.rounded()), quadrant, 1);
}

// The tangent stays in double, since the errors of a sine and a cosine in float would add up to more than 3 units.
Real of_near_single(Op op, Real size) {
  LaneBuilder& builder = *size.builder;
  const Real wide = widened(size);
  const Real shifted = wide * (2 / std::numbers::pi) + kRounder;
  const Real n = shifted + -kRounder;
  const Real first = wide - n * kQuarterTurn[0];
  const Real rest = first - n * (kQuarterTurn[1] + kQuarterTurn[2]);
  if (op == Op::Tan) {
    // Lambert's continued fraction, r / (1 - z / (3 - z / (5 - z / (7 - z / 9)))), as one ratio.
    const Real z = rest * rest;
    const Real above = rest * ((z + -105) * z + 945);
    const Real below = (z * 15 + -420) * z + 945;
    llvm::Value* even = is_even(builder, shifted.bits());
    const Real numerator = where(even, above, below);
    return narrowed(flipped_by_bit(numerator / where(even, below, above), shifted.bits(), 0));
  }
  llvm::Value* quadrant =
      quadrant_for(op, builder, builder.CreateTrunc(shifted.bits(), size.retyped(builder.getInt32Ty())));
  const Real r = narrowed(rest);
  const Real z = r * r;
  const Real sine = r + r * z * polynomial(z, 4, sine_term);
  const Real cosine = polynomial(z, 6, [](int k) { return alternating(k) / factorial(2 * k); });
  return flipped_by_bit(where(is_even(builder, quadrant), sine, cosine), quadrant, 1);
}

// The module's one function for far angles. It takes the magnitude as a double, and the op.
llvm::Function* far_function(llvm::Module& module) {
  constexpr const char* kName = "pullback_far_angle";
  if (llvm::Function* known = module.getFunction(kName)) return known;
  llvm::Type* real = llvm::Type::getDoubleTy(module.getContext());
  auto* type = llvm::FunctionType::get(real, {real, llvm::Type::getInt32Ty(module.getContext())}, /*isVarArg=*/false);
  llvm::Function* function = llvm::Function::Create(type, llvm::Function::InternalLinkage, kName, module);
  function->addFnAttr(llvm::Attribute::NoInline);
  function->setDoesNotThrow();
  function->setDoesNotAccessMemory();
  function->setWillReturn();

  LaneBuilder builder(*function, /*lanes=*/1, /*mask_registers=*/false, /*piece_size=*/SIZE_MAX);
  const Real size{&builder, function->getArg(0)};
  const auto is = [&](Op op) {
    return builder.CreateICmpEQ(function->getArg(1), builder.getInt32(static_cast<int>(op)));
  };
  Reduced angle = reduce_far(size);
  angle.quadrant = builder.CreateAdd(angle.quadrant, builder.CreateZExt(is(Op::Cos), builder.getInt64Ty()));
  const Real sine = of_reduced(Op::Sin, angle);
  const Real result = where(is(Op::Tan), of_reduced(Op::Tan, angle), sine);
  builder.CreateRet(where(size == kInfinity, size.like(kNaN), result).value);
  return function;
}

Real of_far_scalar(Op op, Real size) {
  LaneBuilder& builder = *size.builder;
  llvm::Function* function = far_function(*builder.function()->getParent());
  llvm::Value* result = builder.CreateCall(function, {widened(size).value, builder.getInt32(static_cast<int>(op))});
  return size.with(builder.CreateFPCast(result, size.value->getType()));
}

// Vectors go through memory, a lane at a time, which keeps the code small.
Real with_far_lanes(Op op, Real size, llvm::Value* far, Real near) {
  LaneBuilder& builder = *size.builder;
  llvm::Type* element = size.value->getType()->getScalarType();
  llvm::AllocaInst* sizes = builder.slot_holding(size.value);
  llvm::AllocaInst* results = builder.slot_holding(near.value);
  builder.for_each_lane(builder.from_flags(far), [&](llvm::Value* lane) {
    const Real result =
        of_far_scalar(op, size.with(builder.CreateLoad(element, builder.CreateGEP(element, sizes, lane))));
    builder.CreateStore(result.value, builder.CreateGEP(element, results, lane));
  });
  return size.with(builder.read(results));
}

}  // namespace

Real trigonometric(Op op, Real x) {
  const Real size = magnitude(x);
  const Real near = x.is_single() ? of_near_single(op, size) : of_reduced(op, reduce_near(size));
  llvm::Value* far = size > kLargestNearAngle;
  const Real result = amended_if(far, near, [&] {
    return far->getType()->isVectorTy() ? with_far_lanes(op, size, far, near) : of_far_scalar(op, size);
  });
  return op == Op::Cos ? result : flipped(result, x.bits());
}

}  // namespace pullback::compiler::llvm_backend::math
