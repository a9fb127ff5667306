#include "compiler/backends/llvm/lane_builder.h"

#include <llvm/IR/MDBuilder.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/SaveAndRestore.h>

namespace pullback::compiler::llvm_backend {
namespace {

// About how many instructions one entry of a list takes, with room to spare.
constexpr size_t kEntrySize = 64;

}  // namespace

LaneBuilder::LaneBuilder(llvm::Function& function, int lanes, bool mask_registers, size_t piece_size)
    : IRBuilder(function.getContext(), llvm::ConstantFolder(),
                llvm::IRBuilderCallbackInserter([this](llvm::Instruction*) { ++size_; })),
      function_(&function),
      lanes_(lanes),
      mask_registers_(mask_registers),
      piece_size_(piece_size) {
  begin_function();
}

void LaneBuilder::begin_function() {
  SetInsertPoint(new_block());
  llvm::BasicBlock* body = new_block();
  CreateBr(body);
  SetInsertPoint(body);
}

llvm::Type* LaneBuilder::scalar_type(Type type) {
  if (type == Type::F32) return getFloatTy();
  if (type == Type::F64) return getDoubleTy();
  return getIntNTy(type == Type::Bool ? 1 : 8 * size_of(type));
}

llvm::Type* LaneBuilder::register_type(Type type, Spread spread) {
  if (!spread.is_varying()) return scalar_type(type);
  return type == Type::Bool ? mask_type() : vector_of(scalar_type(type));
}

llvm::Value* LaneBuilder::ramp(int32_t stride) {
  llvm::SmallVector<uint32_t> steps;
  for (int lane = 0; lane < lanes_; ++lane) steps.push_back(static_cast<uint32_t>(stride) * lane);
  return llvm::ConstantDataVector::get(getContext(), steps);
}

llvm::Value* LaneBuilder::widen(Lanes lanes) {
  if (lanes.spread.is_varying()) return lanes.value;
  if (lanes.value->getType()->isIntegerTy(1)) return splat(CreateSExt(lanes.value, mask_type()->getScalarType()));
  return lanes.spread.is_uniform() ? splat(lanes.value) : CreateAdd(splat(lanes.value), ramp(lanes.spread.stride));
}

llvm::Value* LaneBuilder::to_flags(llvm::Value* mask) {
  return mask->getType()->isVectorTy() && !mask_registers_ ? CreateIsNeg(mask) : mask;
}

llvm::Value* LaneBuilder::from_flags(llvm::Value* flags) {
  return flags->getType()->isVectorTy() ? CreateSExt(flags, mask_type()) : flags;
}

llvm::Value* LaneBuilder::to_memory(llvm::Value* value, Type type) {
  return type == Type::Bool ? CreateZExt(to_flags(value), value->getType()->getWithNewBitWidth(8)) : value;
}

llvm::Value* LaneBuilder::from_memory(llvm::Value* value, Type type) {
  return type == Type::Bool ? from_flags(CreateIsNotNull(value)) : value;
}

llvm::Value* LaneBuilder::to_bits(llvm::Value* mask) {
  return CreateZExt(CreateBitCast(to_flags(mask), getIntNTy(lanes_)), getInt32Ty());
}

llvm::Value* LaneBuilder::from_bits(llvm::Value* bits) {
  if (mask_registers_) return CreateBitCast(CreateTrunc(bits, getIntNTy(lanes_)), mask_type());
  return from_flags(CreateIsNotNull(CreateAnd(splat(bits), CreateShl(splat(getInt32(1)), ramp()))));
}

llvm::Value* LaneBuilder::is_first(llvm::Value* mask, int count) {
  return CreateICmpEQ(to_bits(mask), getInt(llvm::APInt::getLowBitsSet(32, count)));
}

llvm::Value* LaneBuilder::lowest_lane(llvm::Value* bits) {
  return CreateBinaryIntrinsic(llvm::Intrinsic::cttz, bits, getTrue());
}

llvm::Value* LaneBuilder::add(llvm::Value* a, llvm::Value* b) {
  return a->getType()->isFPOrFPVectorTy() ? CreateFAdd(a, b) : CreateAdd(a, b);
}

llvm::Value* LaneBuilder::sum_lanes(llvm::Value* vector) {
  if (!vector->getType()->isFPOrFPVectorTy()) return CreateAddReduce(vector);
  llvm::CallInst* sum = CreateFAddReduce(llvm::ConstantFP::getNegativeZero(vector->getType()->getScalarType()), vector);
  sum->setHasAllowReassoc(true);
  return sum;
}

llvm::Value* LaneBuilder::load_lanes(llvm::Type* element, llvm::Value* pointer, llvm::Value* mask) {
  const llvm::Align alignment(element->getScalarSizeInBits() / 8);
  if (mask == all_lanes()) return CreateAlignedLoad(vector_of(element), pointer, alignment);
  return CreateMaskedLoad(vector_of(element), pointer, alignment, to_flags(mask), zero(vector_of(element)));
}

llvm::AllocaInst* LaneBuilder::slot(llvm::Type* type) {
  return llvm::cast<llvm::AllocaInst>(at_entry([&] { return CreateAlloca(type); }));
}

llvm::AllocaInst* LaneBuilder::slot_holding(llvm::Value* value) {
  llvm::AllocaInst* space = slot(value->getType());
  CreateStore(value, space);
  return space;
}

llvm::Value* LaneBuilder::at_entry(llvm::function_ref<llvm::Value*()> emit) {
  const InsertPointGuard guard(*this);
  SetInsertPoint(function_->getEntryBlock().getTerminator());
  return emit();
}

llvm::Value* LaneBuilder::context_entry(size_t offset, llvm::Type* type, size_t index, size_t entry_size) {
  return at_entry([&] {
    llvm::Value* table = CreateLoad(getPtrTy(), context_field(offset));
    return CreateLoad(type, CreateConstGEP1_64(getInt8Ty(), table, index * entry_size));
  });
}

llvm::CallInst* LaneBuilder::call(llvm::StringRef name, llvm::Type* result, llvm::ArrayRef<llvm::Value*> arguments) {
  llvm::SmallVector<llvm::Type*> types;
  for (const llvm::Value* argument : arguments) types.push_back(argument->getType());
  llvm::FunctionType* type = llvm::FunctionType::get(result, types, /*isVarArg=*/false);
  llvm::CallInst* instruction = CreateCall(function_->getParent()->getOrInsertFunction(name, type), arguments);
  instruction->getCalledFunction()->setDoesNotThrow();
  return instruction;
}

void LaneBuilder::branch(llvm::Value* condition, Code then_code, Code else_code, Odds odds) {
  llvm::BasicBlock* then_block = new_block();
  llvm::BasicBlock* else_block = else_code ? new_block() : nullptr;
  llvm::BasicBlock* after = new_block();
  CreateCondBr(condition, then_block, else_code ? else_block : after,
               odds == Odds::Rare ? llvm::MDBuilder(getContext()).createUnlikelyBranchWeights() : nullptr);
  for (const auto& [block, code] : {std::pair(then_block, then_code), std::pair(else_block, else_code)}) {
    if (!code) continue;
    SetInsertPoint(block);
    code();
    CreateBr(after);
  }
  SetInsertPoint(after);
}

// The test is repeated at the bottom, which is the form that LLVM's loop passes want.
void LaneBuilder::repeat_while(llvm::function_ref<llvm::Value*()> condition, Code body) {
  llvm::BasicBlock* start = new_block();
  llvm::BasicBlock* after = new_block();
  CreateCondBr(condition(), start, after);
  SetInsertPoint(start);
  body();
  CreateCondBr(condition(), start, after);
  SetInsertPoint(after);
}

void LaneBuilder::for_each_lane(llvm::Value* mask, llvm::function_ref<void(llvm::Value*)> body) {
  llvm::AllocaInst* remaining = slot_holding(to_bits(mask));
  repeat_while([&] { return CreateIsNotNull(read(remaining)); },
               [&] {
                 llvm::Value* bits = read(remaining);
                 body(lowest_lane(bits));
                 CreateStore(CreateAnd(bits, CreateSub(bits, getInt32(1))), remaining);
               });
}

void LaneBuilder::return_unless(llvm::Value* condition) {
  llvm::BasicBlock* stop = new_block();
  llvm::BasicBlock* go_on = new_block();
  CreateCondBr(condition, go_on, stop);
  SetInsertPoint(stop);
  CreateRet(getInt32(0));
  SetInsertPoint(go_on);
}

llvm::CallInst* LaneBuilder::call_new_function(Code code) {
  llvm::FunctionType* type = llvm::FunctionType::get(getInt32Ty(), {getPtrTy(), getPtrTy()}, /*isVarArg=*/false);
  llvm::Function* piece = llvm::Function::Create(type, llvm::Function::PrivateLinkage, "piece", function_->getParent());
  piece->setAttributes(function_->getAttributes());
  {
    const InsertPointGuard guard(*this);
    const llvm::SaveAndRestore in_piece(function_, piece);
    const llvm::SaveAndRestore empty(size_, size_t{0});
    begin_function();
    code();
    CreateRet(getInt32(1));
  }
  return CreateCall(piece, {context(), function_->getArg(kFrameArgument)});
}

void LaneBuilder::call_piece(Code code) {
  is_in_pieces_ = true;
  return_unless(CreateIsNotNull(call_new_function(code)));
}

void LaneBuilder::in_function_of_its_own(Code code) {
  call_new_function(code)->getCalledFunction()->addFnAttr(llvm::Attribute::AlwaysInline);
}

void LaneBuilder::in_pieces(llvm::function_ref<bool()> more, Code step) {
  const auto fill = [&] {
    while (more() && !is_full()) step();
  };
  fill();
  while (more()) call_piece(fill);
}

void LaneBuilder::for_each(size_t count, llvm::function_ref<void(size_t)> step) {
  const llvm::SaveAndRestore if_long(may_cut_, may_cut_ && count * kEntrySize > piece_size_);
  size_t next = 0;
  in_pieces([&] { return next < count; }, [&] { step(next++); });
}

void LaneBuilder::in_one_piece(Code code) {
  const llvm::SaveAndRestore never(may_cut_, false);
  code();
}

}  // namespace pullback::compiler::llvm_backend
