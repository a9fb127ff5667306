#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>
#include <llvm/IR/IRBuilder.h>

#include <cstddef>

#include "compiler/analysis/spreads.h"
#include "compiler/backends/llvm/frame.h"

namespace pullback::compiler::llvm_backend {

/// An IR value across a group. Unless it is varying, `value` is a scalar: that of lane 0.
struct Lanes {
  llvm::Value* value = nullptr;
  Spread spread;
};

enum class Odds : uint8_t { Even, Rare };

/// LLVM's builder, with the vocabulary of masked vector code.
///
/// A *mask* is also how a varying `Bool` is held. With mask registers it is a vector of `i1`. Without them that would
/// be packed and unpacked at each basic block, so it has 32-bit lanes of all ones or all zeros.
///
/// LLVM takes time in the square of a function's size, so once one is full, code goes into further functions called
/// *pieces*. A piece may use any value or slot that it could use if it stood where it is called.
class LaneBuilder : public llvm::IRBuilder<llvm::ConstantFolder, llvm::IRBuilderCallbackInserter> {
 public:
  LaneBuilder(llvm::Function& function, int lanes, bool mask_registers, size_t piece_size);

  int lanes() const { return lanes_; }
  bool has_mask_registers() const { return mask_registers_; }
  llvm::Type* scalar_type(Type type);
  llvm::Type* memory_type(Type type) { return type == Type::Bool ? getInt8Ty() : scalar_type(type); }
  llvm::Type* vector_of(llvm::Type* element) const { return llvm::FixedVectorType::get(element, lanes_); }
  llvm::Type* mask_type() { return vector_of(mask_registers_ ? getInt1Ty() : getInt32Ty()); }
  llvm::Type* register_type(Type type, Spread spread);

  llvm::Value* splat(llvm::Value* scalar) { return CreateVectorSplat(lanes_, scalar); }
  /// 0, `stride`, 2 `stride`, ...
  llvm::Value* ramp(int32_t stride = 1);
  llvm::Value* widen(Lanes lanes);
  /// `lanes` in the form that `spread` has, which must be its own or varying.
  llvm::Value* as(Spread spread, Lanes lanes) { return spread.is_varying() ? widen(lanes) : lanes.value; }

  /// Between a `Bool` as we hold it and as `i1`. Scalars pass through.
  llvm::Value* to_flags(llvm::Value* mask);
  llvm::Value* from_flags(llvm::Value* flags);
  llvm::Value* to_memory(llvm::Value* value, Type type);
  llvm::Value* from_memory(llvm::Value* value, Type type);
  /// One bit for each lane, in an `i32`.
  llvm::Value* to_bits(llvm::Value* mask);
  llvm::Value* from_bits(llvm::Value* bits);
  llvm::Value* all_lanes() { return llvm::Constant::getAllOnesValue(mask_type()); }
  llvm::Value* any(llvm::Value* mask) { return CreateIsNotNull(to_bits(mask)); }
  llvm::Value* all(llvm::Value* mask) { return is_first(mask, lanes_); }
  /// Whether just the first `count` lanes are in `mask`.
  llvm::Value* is_first(llvm::Value* mask, int count);
  llvm::Value* lowest_lane(llvm::Value* bits);
  llvm::Value* blend(llvm::Value* mask, llvm::Value* a, llvm::Value* b) { return CreateSelect(to_flags(mask), a, b); }
  llvm::Value* or_zero(llvm::Value* mask, llvm::Value* value) { return blend(mask, value, zero(value->getType())); }
  llvm::Value* add(llvm::Value* a, llvm::Value* b);
  llvm::Value* sum_lanes(llvm::Value* vector);
  /// Consecutive elements, with zeros outside `mask`.
  llvm::Value* load_lanes(llvm::Type* element, llvm::Value* pointer, llvm::Value* mask);
  static llvm::Value* zero(llvm::Type* type) { return llvm::Constant::getNullValue(type); }

  /// Stack space, which becomes a register if it is only read and written whole.
  llvm::AllocaInst* slot(llvm::Type* type);
  llvm::AllocaInst* slot_holding(llvm::Value* value);
  llvm::Value* read(llvm::AllocaInst* slot) { return CreateLoad(slot->getAllocatedType(), slot); }
  /// Emits code that runs once per call of the current function, before everything else in it.
  llvm::Value* at_entry(llvm::function_ref<llvm::Value*()> emit);
  llvm::Function* function() const { return function_; }
  llvm::Value* context() const { return function_->getArg(kContextArgument); }
  llvm::Value* context_field(size_t offset) { return CreateConstGEP1_64(getInt8Ty(), context(), offset); }
  /// Entry `index` of the table that a field of the context points to, read once per call.
  llvm::Value* context_entry(size_t offset, llvm::Type* type, size_t index, size_t entry_size);
  llvm::CallInst* call(llvm::StringRef name, llvm::Type* result, llvm::ArrayRef<llvm::Value*> arguments);

  using Code = llvm::function_ref<void()>;
  void branch(llvm::Value* condition, Code then_code, Code else_code = {}, Odds odds = Odds::Even);
  void repeat_while(llvm::function_ref<llvm::Value*()> condition, Code body);
  void for_each_lane(llvm::Value* mask, llvm::function_ref<void(llvm::Value* lane)> body);
  /// Ends the whole task, from any piece.
  void return_unless(llvm::Value* condition);

  size_t piece_size() const { return piece_size_; }
  /// Emits `step` for as long as there is `more`, in as many pieces as that takes.
  void in_pieces(llvm::function_ref<bool()> more, Code step);
  /// The same for a list, which stays in one piece if it is short.
  void for_each(size_t count, llvm::function_ref<void(size_t)> step);
  void in_one_piece(Code code);
  /// `return_unless` then ends only this code. The function is inlined again.
  void in_function_of_its_own(Code code);
  bool is_in_pieces() const { return is_in_pieces_; }

 private:
  llvm::BasicBlock* new_block() { return llvm::BasicBlock::Create(getContext(), "", function_); }
  void begin_function();
  llvm::CallInst* call_new_function(Code code);
  void call_piece(Code code);
  bool is_full() const { return may_cut_ && size_ >= piece_size_; }

  llvm::Function* function_;
  size_t size_ = 0;  ///< Of `function_`, in instructions.
  bool may_cut_ = true;
  bool is_in_pieces_ = false;
  int lanes_;
  bool mask_registers_;
  size_t piece_size_;
};

}  // namespace pullback::compiler::llvm_backend
