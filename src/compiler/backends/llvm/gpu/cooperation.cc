#include "compiler/backends/llvm/gpu/cooperation.h"

#include <llvm/IR/IntrinsicsNVPTX.h>
#include <llvm/IR/Module.h>

#include <string>

#include "compiler/backends/llvm/arithmetic.h"
#include "compiler/ir/blocks.h"

namespace pullback::compiler::llvm_backend {
namespace {

constexpr unsigned kSharedSpace = 3;
constexpr llvm::AtomicOrdering kRelaxed = llvm::AtomicOrdering::Monotonic;

llvm::Value* shuffle(ThreadBuilder& builder, llvm::Value* mask, llvm::Value* value, llvm::Value* lane) {
  const auto half = [&](Word bits) {
    return builder.word(builder.CreateIntrinsic(
        llvm::Intrinsic::nvvm_shfl_sync_idx_i32, {},
        {mask, builder.from_word(bits, builder.getInt32Ty()), lane, builder.getInt32(kWarpSize - 1)}));
  };
  const Word own = builder.word(value);
  Word received = half(own);
  if (value->getType()->getScalarSizeInBits() > 32) received = received | (half(own >> 32) << 32);
  return builder.from_word(received, value->getType());
}

llvm::Value* shared_element(ThreadBuilder& builder, const Buffer& buffer, Place place, llvm::Value* position) {
  llvm::Module& module = *builder.function()->getParent();
  const std::string name = "pullback_shared_" + std::to_string(place.buffer) + "_" + std::to_string(place.component);
  llvm::Type* element = builder.memory_type(buffer.type);
  llvm::GlobalVariable* array = module.getNamedGlobal(name);
  if (array == nullptr) {
    llvm::Type* type = llvm::ArrayType::get(element, buffer.extent(1).value);
    array = new llvm::GlobalVariable(module, type, /*isConstant=*/false, llvm::GlobalValue::InternalLinkage,
                                     llvm::UndefValue::get(type), name, nullptr, llvm::GlobalValue::NotThreadLocal,
                                     kSharedSpace);
  }
  return builder.CreateGEP(element, array, position);
}

llvm::Value* update(ThreadBuilder& builder, Op combine, Type type, llvm::Value* element, llvm::Value* value) {
  if (combine == Op::Add) {
    const auto add = is_float(type) ? llvm::AtomicRMWInst::FAdd : llvm::AtomicRMWInst::Add;
    return builder.CreateAtomicRMW(add, element, value, {}, kRelaxed);
  }
  llvm::Type* bits = builder.getIntNTy(8 * size_of(type));
  llvm::AllocaInst* seen = builder.slot_holding(builder.CreateLoad(bits, element, /*isVolatile=*/true));
  llvm::AllocaInst* pending = builder.slot_holding(builder.getTrue());
  const auto old = [&] { return builder.CreateBitCast(builder.read(seen), value->getType()); };
  const auto attempt = [&] {
    llvm::Value* expected = builder.read(seen);
    llvm::Value* wanted = builder.CreateBitCast(emit_arithmetic(builder, combine, type, value, old()), bits);
    llvm::Value* outcome = builder.CreateAtomicCmpXchg(element, expected, wanted, {}, kRelaxed, kRelaxed);
    builder.CreateStore(builder.CreateExtractValue(outcome, 0), seen);
    builder.CreateStore(builder.CreateICmpNE(builder.read(seen), expected), pending);
  };
  builder.repeat_while([&] { return builder.read(pending); }, attempt);
  return old();
}

}  // namespace

llvm::Value* emit_meeting(ThreadBuilder& builder, const Instruction& meeting, const ValueMap<Lanes>& values) {
  const auto operand = [&](size_t i) { return values.at(meeting.operands[i]).value; };
  switch (meeting_of(meeting)) {
    case Meeting::Count:
      return builder.CreateIntrinsic(llvm::Intrinsic::nvvm_barrier0_popc, {},
                                     {builder.CreateZExt(operand(0), builder.getInt32Ty())});
    case Meeting::Ballot:
      return builder.CreateIntrinsic(llvm::Intrinsic::nvvm_vote_ballot_sync, {}, {operand(0), operand(1)});
    case Meeting::Shuffle: return shuffle(builder, operand(0), operand(1), operand(2));
    default: builder.barrier(); return nullptr;
  }
}

llvm::Value* emit_shared_access(ThreadBuilder& builder, const Buffer& buffer, const Instruction& access,
                                const ValueMap<Lanes>& values) {
  llvm::Value* element = shared_element(builder, buffer, access.place, values.at(access.operands[1]).value);
  if (access.op == Op::Load)
    return builder.from_memory(builder.CreateLoad(builder.memory_type(buffer.type), element), buffer.type);
  llvm::Value* value = builder.to_memory(values.at(access.operands.back()).value, buffer.type);
  if (access.op == Op::Atomic) return update(builder, access.combine, buffer.type, element, value);
  builder.CreateStore(value, element);
  return nullptr;
}

}  // namespace pullback::compiler::llvm_backend
