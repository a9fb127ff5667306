#include "compiler/backends/llvm/halves.h"

#include <llvm/IR/Module.h>

#include <bit>

namespace pullback::compiler::llvm_backend {
namespace {

constexpr const char* kByHand = "pullback.halves_by_hand";

// A `float` has this many more bits of fraction, and its exponent's bias is larger by this much.
constexpr int kFractionShift = 13;
constexpr uint32_t kRebias = (127 - 15) << 23;
constexpr uint32_t kSign = 0x8000;
constexpr uint32_t kLeastNormal = 0x400;
constexpr uint32_t kInfinity = 0x7C00;
constexpr uint32_t kNotANumber = 0x7E00;

bool is_by_hand(LaneBuilder& builder) { return builder.function()->getParent()->getModuleFlag(kByHand) != nullptr; }

llvm::Type* like(llvm::Value* model, llvm::Type* element) { return model->getType()->getWithNewType(element); }

// If that is inexact, the result is odd. A second rounding then gives what a single one would.
llvm::Value* round_to_odd(LaneBuilder& builder, llvm::Value* value) {
  llvm::Value* nearest = builder.CreateFPTrunc(value, like(value, builder.getFloatTy()));
  llvm::Value* size = builder.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, value);
  llvm::Value* rounded =
      builder.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, builder.CreateFPExt(nearest, value->getType()));
  llvm::Type* words = like(value, builder.getInt32Ty());
  llvm::Value* truncated = builder.CreateSub(builder.CreateBitCast(nearest, words),
                                             builder.CreateZExt(builder.CreateFCmpOGT(rounded, size), words));
  return builder.CreateBitCast(
      builder.CreateOr(truncated, builder.CreateZExt(builder.CreateFCmpONE(rounded, size), words)), nearest->getType());
}

llvm::Value* narrow_by_hand(LaneBuilder& builder, llvm::Value* value) {
  llvm::Type* words = like(value, builder.getInt32Ty());
  const auto word = [&](uint32_t bits) { return llvm::ConstantInt::get(words, bits); };
  const auto bits_of = [&](float number) { return word(std::bit_cast<uint32_t>(number)); };
  llvm::Value* size = builder.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, value);
  llvm::Value* bits = builder.CreateBitCast(size, words);
  const auto if_below = [&](float limit, llvm::Value* then_bits, llvm::Value* else_bits) {
    return builder.CreateSelect(builder.CreateICmpSLT(bits, bits_of(limit)), then_bits, else_bits);
  };
  // The last place of a `float` near a half is that of a subnormal `F16`, so the addition does the rounding.
  llvm::Value* raised = builder.CreateFAdd(size, llvm::ConstantFP::get(value->getType(), 0.5));
  llvm::Value* subnormal = builder.CreateSub(builder.CreateBitCast(raised, words), bits_of(0.5F));
  llvm::Value* is_odd = builder.CreateAnd(builder.CreateLShr(bits, kFractionShift), 1);
  llvm::Value* bias = builder.CreateAdd(is_odd, word((1U << (kFractionShift - 1)) - 1 - kRebias));
  llvm::Value* normal = builder.CreateLShr(builder.CreateAdd(bits, bias), kFractionShift);
  llvm::Value* special = builder.CreateSelect(builder.CreateFCmpUNO(size, size), word(kNotANumber), word(kInfinity));
  llvm::Value* sign = builder.CreateAnd(builder.CreateLShr(builder.CreateBitCast(value, words), 16), kSign);
  return builder.CreateOr(sign, if_below(0x1p-14F, subnormal, if_below(0x1p16F, normal, special)));
}

llvm::Value* widen_by_hand(LaneBuilder& builder, llvm::Value* bits) {
  llvm::Type* floats = like(bits, builder.getFloatTy());
  const auto word = [&](uint32_t number) { return llvm::ConstantInt::get(bits->getType(), number); };
  llvm::Value* magnitude = builder.CreateAnd(bits, kSign - 1);
  const auto if_below = [&](uint32_t limit, llvm::Value* then_bits, llvm::Value* else_bits) {
    return builder.CreateSelect(builder.CreateICmpSLT(magnitude, word(limit)), then_bits, else_bits);
  };
  llvm::Value* subnormal =
      builder.CreateFMul(builder.CreateSIToFP(magnitude, floats), llvm::ConstantFP::get(floats, 0x1p-24));
  llvm::Value* normal = builder.CreateAdd(builder.CreateShl(magnitude, kFractionShift),
                                          if_below(kInfinity, word(kRebias), word(2 * kRebias)));
  llvm::Value* sign = builder.CreateShl(builder.CreateAnd(bits, kSign), 16);
  return builder.CreateBitCast(
      builder.CreateOr(sign, if_below(kLeastNormal, builder.CreateBitCast(subnormal, bits->getType()), normal)),
      floats);
}

}  // namespace

void convert_halves_by_hand(llvm::Module& module) { module.addModuleFlag(llvm::Module::Error, kByHand, 1); }

llvm::Value* to_half_bits(LaneBuilder& builder, llvm::Value* value) {
  if (value->getType()->getScalarType()->isDoubleTy()) value = round_to_odd(builder, value);
  llvm::Type* bits = like(value, builder.getInt16Ty());
  if (is_by_hand(builder)) return builder.CreateTrunc(narrow_by_hand(builder, value), bits);
  return builder.CreateBitCast(builder.CreateFPTrunc(value, like(value, builder.getHalfTy())), bits);
}

llvm::Value* from_half_bits(LaneBuilder& builder, llvm::Value* bits) {
  if (is_by_hand(builder)) return widen_by_hand(builder, builder.CreateZExt(bits, like(bits, builder.getInt32Ty())));
  return builder.CreateFPExt(builder.CreateBitCast(bits, like(bits, builder.getHalfTy())),
                             like(bits, builder.getFloatTy()));
}

}  // namespace pullback::compiler::llvm_backend
