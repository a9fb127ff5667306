#include "compiler/backends/llvm/scratch.h"

#include <llvm/IR/Module.h>

#include "compiler/backends/backend.h"
#include "compiler/backends/llvm/symbols.h"

namespace pullback::compiler::llvm_backend {
namespace {

int64_t bytes_of(LaneBuilder& builder, llvm::Type* type) {
  return static_cast<int64_t>(builder.GetInsertBlock()->getModule()->getDataLayout().getTypeStoreSize(type));
}

}  // namespace

ScratchEmitter::ScratchEmitter(LaneBuilder& builder, int slot_size)
    : builder_(builder),
      slot_size_(slot_size),
      cell_type_(slot_size == 8 ? builder.getInt64Ty() : builder.getInt32Ty()),
      top_(builder.slot_holding(field(offsetof(Context, stack)))),
      kept_bytes_(builder.slot(builder.getInt64Ty())) {}

llvm::Value* ScratchEmitter::field(size_t offset) {
  return builder_.CreateLoad(builder_.getPtrTy(), builder_.context_field(offset));
}

llvm::Value* ScratchEmitter::bytes_between(llvm::Value* begin, llvm::Value* end) {
  return builder_.CreatePtrDiff(builder_.getInt8Ty(), end, begin);
}

llvm::Value* ScratchEmitter::group_entry() {
  return builder_.CreateGEP(builder_.getPtrTy(), field(offsetof(Context, kept_groups)), group_);
}

void ScratchEmitter::begin_group(llvm::Value* group, uint32_t sure_slots) {
  group_ = group;
  sure_slots_ = 0;
  builder_.CreateStore(builder_.getInt64(0), kept_bytes_);
  if (sure_slots != 0) reserve_kept(builder_.getInt32(sure_slots - 1));
  sure_slots_ = sure_slots;
}

void ScratchEmitter::end_group() {
  if (!keeps_) return;
  llvm::Value* start = field(offsetof(Context, kept_next));
  builder_.CreateStore(start, group_entry());
  builder_.CreateStore(builder_.CreatePtrAdd(start, builder_.read(kept_bytes_)),
                       builder_.context_field(offsetof(Context, kept_next)));
}

void ScratchEmitter::push(llvm::Value* value) {
  llvm::Value* size = builder_.getInt64(bytes_of(builder_, value->getType()));
  llvm::Value* room = bytes_between(builder_.read(top_), field(offsetof(Context, stack_end)));
  const auto grow = [&] {
    llvm::Value* used = bytes_between(field(offsetof(Context, stack)), builder_.read(top_));
    builder_.return_unless(builder_.CreateIsNotNull(builder_.call(
        kGrowStackSymbol, builder_.getInt32Ty(), {builder_.context(), used, builder_.CreateAdd(used, size)})));
    builder_.CreateStore(builder_.CreatePtrAdd(field(offsetof(Context, stack)), used), top_);
  };
  builder_.branch(builder_.CreateICmpULT(room, size), grow, {}, Odds::Rare);
  builder_.CreateAlignedStore(value, builder_.read(top_), llvm::Align(1));
  builder_.CreateStore(builder_.CreatePtrAdd(builder_.read(top_), size), top_);
}

llvm::Value* ScratchEmitter::pop(llvm::Type* type) {
  llvm::Value* top = builder_.CreatePtrAdd(builder_.read(top_), builder_.getInt64(-bytes_of(builder_, type)));
  builder_.CreateStore(top, top_);
  return builder_.CreateAlignedLoad(type, top, llvm::Align(1));
}

void ScratchEmitter::reserve_kept(llvm::Value* last_slot) {
  const auto* known = llvm::dyn_cast<llvm::ConstantInt>(last_slot);
  if (known != nullptr && known->getZExtValue() < sure_slots_) return;
  llvm::Value* rows = builder_.CreateAdd(builder_.CreateZExt(last_slot, builder_.getInt64Ty()), builder_.getInt64(1));
  llvm::Value* needed = builder_.CreateMul(rows, builder_.getInt64(int64_t{slot_size_} * builder_.lanes()));
  llvm::Value* used = builder_.read(kept_bytes_);
  llvm::Value* room = bytes_between(field(offsetof(Context, kept_next)), field(offsetof(Context, kept_end)));
  const auto grow = [&] {
    builder_.return_unless(builder_.CreateIsNotNull(
        builder_.call(kGrowKeptSymbol, builder_.getInt32Ty(), {builder_.context(), used, needed})));
  };
  builder_.branch(builder_.CreateICmpULT(room, needed), grow, {}, Odds::Rare);
  builder_.CreateStore(builder_.CreateBinaryIntrinsic(llvm::Intrinsic::umax, used, needed), kept_bytes_);
}

// The start of a uniform slot's row, or each lane's cell.
llvm::Value* ScratchEmitter::slot_pointer(llvm::Value* base, Lanes slot) {
  llvm::Value* number = slot.spread.is_uniform() ? slot.value : builder_.widen(slot);
  llvm::Type* wide = number->getType()->getWithNewBitWidth(64);
  llvm::Value* cell =
      builder_.CreateMul(builder_.CreateZExt(number, wide), llvm::ConstantInt::get(wide, builder_.lanes()));
  if (!slot.spread.is_uniform()) cell = builder_.CreateAdd(cell, builder_.CreateZExt(builder_.ramp(), wide));
  return builder_.CreateGEP(cell_type_, base, cell);
}

void ScratchEmitter::keep(Lanes value, Type type, Lanes slot, llvm::Value* active) {
  keeps_ = true;
  const llvm::Align alignment(4);
  llvm::Value* image = builder_.to_memory(builder_.widen(value), type);
  image = builder_.CreateBitCast(image, builder_.vector_of(builder_.getIntNTy(8 * size_of(type))));
  image = builder_.CreateZExt(image, builder_.vector_of(cell_type_));
  reserve_kept(slot.spread.is_uniform() ? slot.value
                                        : builder_.CreateIntMaxReduce(builder_.or_zero(active, builder_.widen(slot))));
  llvm::Value* pointer = slot_pointer(field(offsetof(Context, kept_next)), slot);
  if (!slot.spread.is_uniform()) {
    builder_.CreateMaskedScatter(image, pointer, alignment, builder_.to_flags(active));
    return;
  }
  // Inactive lanes that made other trips may have the same slot in use. A constant slot is the same for all.
  if (!llvm::isa<llvm::Constant>(slot.value)) {
    llvm::Value* row = builder_.CreateAlignedLoad(image->getType(), pointer, alignment);
    image = builder_.blend(active, image, row);
  }
  builder_.CreateAlignedStore(image, pointer, alignment);
}

llvm::Value* ScratchEmitter::restore(Type type, Spread spread, Lanes slot, llvm::Value* active) {
  const llvm::Align alignment(4);
  llvm::Type* row = builder_.vector_of(cell_type_);
  llvm::Value* pointer = slot_pointer(builder_.CreateLoad(builder_.getPtrTy(), group_entry()), slot);
  llvm::Value* image = nullptr;
  if (slot.spread.is_uniform()) {
    image = builder_.CreateAlignedLoad(row, pointer, alignment);
  } else {
    image = builder_.CreateMaskedGather(row, pointer, alignment, builder_.to_flags(active), LaneBuilder::zero(row));
  }
  image = builder_.CreateTrunc(image, builder_.vector_of(builder_.getIntNTy(8 * size_of(type))));
  image = builder_.CreateBitCast(image, builder_.vector_of(builder_.memory_type(type)));
  return builder_.from_memory(spread.is_varying() ? image : builder_.CreateExtractElement(image, uint64_t{0}), type);
}

}  // namespace pullback::compiler::llvm_backend
