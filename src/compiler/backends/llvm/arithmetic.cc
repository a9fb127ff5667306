#include "compiler/backends/llvm/arithmetic.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/PatternMatch.h>

#include <cmath>

#include "compiler/backends/llvm/halves.h"
#include "compiler/backends/llvm/math.h"
#include "core/fail.h"

namespace pullback::compiler::llvm_backend {
namespace {

using llvm::CmpInst;

llvm::Value* compare(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  constexpr CmpInst::Predicate kPredicates[][3] = {{CmpInst::FCMP_OEQ, CmpInst::ICMP_EQ, CmpInst::ICMP_EQ},
                                                   {CmpInst::FCMP_UNE, CmpInst::ICMP_NE, CmpInst::ICMP_NE},
                                                   {CmpInst::FCMP_OLT, CmpInst::ICMP_SLT, CmpInst::ICMP_ULT},
                                                   {CmpInst::FCMP_OLE, CmpInst::ICMP_SLE, CmpInst::ICMP_ULE}};
  const int kind = is_float(type) ? 0 : is_signed(type) ? 1 : 2;
  return builder.CreateCmp(kPredicates[static_cast<int>(op) - static_cast<int>(Op::Eq)][kind], a, b);
}

llvm::Value* float_arithmetic(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  llvm::Value* zero = LaneBuilder::zero(a->getType());
  switch (op) {
    case Op::Neg: return builder.CreateFNeg(a);
    case Op::Abs: return builder.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, a);
    case Op::Sqrt: return builder.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, a);
    case Op::Floor: return builder.CreateUnaryIntrinsic(llvm::Intrinsic::floor, a);
    case Op::Ceil: return builder.CreateUnaryIntrinsic(llvm::Intrinsic::ceil, a);
    case Op::Round: return builder.CreateUnaryIntrinsic(llvm::Intrinsic::round, a);
    case Op::ToHalf: return builder.CreateFPExt(from_half_bits(builder, to_half_bits(builder, a)), a->getType());
    case Op::Add: return builder.CreateFAdd(a, b);
    case Op::Sub: return builder.CreateFSub(a, b);
    case Op::Mul: return builder.CreateFMul(a, b);
    case Op::Scale: return builder.CreateSelect(builder.CreateFCmpUNE(a, zero), builder.CreateFMul(a, b), zero);
    case Op::Div: return builder.CreateFDiv(a, b);
    case Op::Graft: return a;
    case Op::Rough: return zero;
    default: return emit_math(builder, op, type, a, b);
  }
}

// The divisors that would trap, 0 and -1, are replaced by 1 and their results patched in.
llvm::Value* floor_divide(LaneBuilder& builder, Type type, llvm::Value* a, llvm::Value* b) {
  llvm::Value* zero = LaneBuilder::zero(a->getType());
  llvm::Value* one = llvm::ConstantInt::get(a->getType(), 1);
  llvm::Value* by_zero = builder.CreateIsNull(b);
  if (!is_signed(type)) {
    return builder.CreateSelect(by_zero, zero, builder.CreateUDiv(a, builder.CreateSelect(by_zero, one, b)));
  }
  llvm::Value* by_minus_one = builder.CreateICmpEQ(b, llvm::Constant::getAllOnesValue(a->getType()));
  llvm::Value* divisor = builder.CreateSelect(builder.CreateOr(by_zero, by_minus_one), one, b);
  llvm::Value* quotient = nullptr;
  if (a->getType()->isVectorTy() && size_of(type) <= 4 && !llvm::isa<llvm::Constant>(b)) {
    // Vector units divide no integers, but doubles hold these exactly.
    llvm::Type* wide = builder.vector_of(builder.getDoubleTy());
    llvm::Value* ratio = builder.CreateFDiv(builder.CreateSIToFP(a, wide), builder.CreateSIToFP(divisor, wide));
    quotient = builder.CreateFPToSI(builder.CreateUnaryIntrinsic(llvm::Intrinsic::floor, ratio), a->getType());
  } else {
    quotient = builder.CreateSDiv(a, divisor);
    llvm::Value* remainder = builder.CreateSub(a, builder.CreateMul(quotient, divisor));
    llvm::Value* rounded_up = builder.CreateAnd(builder.CreateIsNotNull(remainder),
                                                builder.CreateIsNeg(builder.CreateXor(remainder, divisor)));
    quotient = builder.CreateAdd(quotient, builder.CreateSExt(rounded_up, a->getType()));
  }
  return builder.CreateSelect(by_zero, zero, builder.CreateSelect(by_minus_one, builder.CreateNeg(a), quotient));
}

// A divisor that all lanes share is mostly a length, and the dividend an index that is at most one period outside it.
llvm::Value* remainder(LaneBuilder& builder, Type type, llvm::Value* a, llvm::Value* b) {
  const auto by_division = [&] {
    return builder.CreateSub(a, builder.CreateMul(b, floor_divide(builder, type, a, b)));
  };
  llvm::Value* period = b->getType()->isVectorTy() ? llvm::getSplatValue(b) : nullptr;
  if (type != Type::I32 || period == nullptr || llvm::isa<llvm::Constant>(b)) return by_division();
  llvm::Value* last = builder.CreateSub(period, builder.getInt32(1));
  // A period above 2^30 is left to the division, since a sum that wraps could land within it.
  llvm::Value* is_usual = builder.CreateICmpULT(last, builder.getInt32(1 << 30));
  llvm::Value* limit = builder.CreateSelect(is_usual, period, builder.getInt32(0));
  llvm::Value* is_power_of_two = builder.CreateAnd(is_usual, builder.CreateIsNull(builder.CreateAnd(period, last)));
  llvm::AllocaInst* result = builder.slot(a->getType());
  builder.branch(
      is_power_of_two, [&] { builder.CreateStore(builder.CreateAnd(a, builder.splat(last)), result); },
      [&] {
        // Without sign, the least of the three is the one within the period, if any is.
        llvm::Value* near = builder.CreateBinaryIntrinsic(llvm::Intrinsic::umin, a, builder.CreateAdd(a, b));
        near = builder.CreateBinaryIntrinsic(llvm::Intrinsic::umin, near, builder.CreateSub(a, b));
        builder.CreateStore(near, result);
        builder.branch(builder.any(builder.from_flags(builder.CreateICmpUGE(near, builder.splat(limit)))),
                       [&] { builder.CreateStore(by_division(), result); });
      });
  return builder.read(result);
}

llvm::Value* integer_arithmetic(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  const auto count = [&] { return builder.CreateAnd(b, 8 * size_of(type) - 1); };
  if (const llvm::APInt* divisor = nullptr;
      llvm::PatternMatch::match(b, llvm::PatternMatch::m_Power2(divisor)) && !divisor->isNegative()) {
    if (op == Op::Mod) return builder.CreateAnd(a, *divisor - 1);
    if (op == Op::FloorDiv && is_signed(type)) return builder.CreateAShr(a, divisor->logBase2());
  }
  switch (op) {
    case Op::Neg: return builder.CreateNeg(a);
    case Op::Abs:
      return is_signed(type) ? builder.CreateBinaryIntrinsic(llvm::Intrinsic::abs, a, builder.getFalse()) : a;
    case Op::Not: return builder.CreateNot(a);
    case Op::Add: return builder.CreateAdd(a, b);
    case Op::Sub: return builder.CreateSub(a, b);
    case Op::Mul: return builder.CreateMul(a, b);
    case Op::FloorDiv: return floor_divide(builder, type, a, b);
    case Op::Mod: return remainder(builder, type, a, b);
    case Op::And: return builder.CreateAnd(a, b);
    case Op::Or: return builder.CreateOr(a, b);
    case Op::Xor: return builder.CreateXor(a, b);
    case Op::Shl: return builder.CreateShl(a, count());
    case Op::Shr: return is_signed(type) ? builder.CreateAShr(a, count()) : builder.CreateLShr(a, count());
    default: fail<InternalError>("{} is not defined on integers", info(op).name);
  }
}

llvm::Value* truncate_to_signed(LaneBuilder& builder, llvm::Value* value, int bits) {
  llvm::Type* type = value->getType()->getWithNewType(builder.getIntNTy(bits));
  llvm::Value* fits = builder.CreateFCmpOLT(builder.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, value),
                                            llvm::ConstantFP::get(value->getType(), std::ldexp(1.0, bits - 1)));
  return builder.CreateSelect(fits, builder.CreateFPToSI(value, type),
                              llvm::ConstantInt::get(type, llvm::APInt::getSignedMinValue(bits)));
}

llvm::Value* float_to_integer(LaneBuilder& builder, llvm::Value* value, Type to, llvm::Type* target) {
  llvm::Value* whole = truncate_to_signed(builder, value, size_of(to) == 8 || to == Type::U32 ? 64 : 32);
  if (to != Type::U64) return builder.CreateTrunc(whole, target);
  llvm::Value* upper_half =
      builder.CreateAnd(builder.CreateFCmpOGE(value, llvm::ConstantFP::get(value->getType(), 0x1p63)),
                        builder.CreateFCmpOLT(value, llvm::ConstantFP::get(value->getType(), 0x1p64)));
  return builder.CreateSelect(upper_half, builder.CreateFPToUI(value, target), whole);
}

}  // namespace

llvm::Value* emit_arithmetic(LaneBuilder& builder, Op op, Type type, llvm::Value* a, llvm::Value* b) {
  if (is_comparison(op)) return builder.from_flags(compare(builder, op, type, a, b));
  if (op == Op::Min) return builder.CreateSelect(compare(builder, Op::Lt, type, a, b), a, b);
  if (op == Op::Max) return builder.CreateSelect(compare(builder, Op::Lt, type, b, a), a, b);
  return is_float(type) ? float_arithmetic(builder, op, type, a, b) : integer_arithmetic(builder, op, type, a, b);
}

llvm::Value* emit_cast(LaneBuilder& builder, llvm::Value* value, Type from, Type to) {
  if (from == to) return value;
  if (to == Type::Bool) return emit_arithmetic(builder, Op::Ne, from, value, LaneBuilder::zero(value->getType()));
  if (from == Type::Bool) value = builder.to_flags(value);
  llvm::Type* target = value->getType()->getWithNewType(builder.scalar_type(to));
  if (is_float(from))
    return is_float(to) ? builder.CreateFPCast(value, target) : float_to_integer(builder, value, to, target);
  if (!is_float(to)) return builder.CreateIntCast(value, target, is_signed(from));
  return is_signed(from) ? builder.CreateSIToFP(value, target) : builder.CreateUIToFP(value, target);
}

}  // namespace pullback::compiler::llvm_backend
