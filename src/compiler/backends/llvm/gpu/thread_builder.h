#pragma once

#include <concepts>
#include <map>

#include "compiler/backends/gpu.h"
#include "compiler/backends/llvm/lane_builder.h"

namespace pullback::compiler::llvm_backend {

class ThreadBuilder;

/// A 64-bit unsigned integer, with operators that emit code. Addresses in global memory are words too.
struct Word {
  /// Either side of an operator.
  struct Operand {
    Operand(Word word) : value(word.value) {}
    Operand(uint64_t constant) : number(constant) {}

    llvm::Value* value = nullptr;
    uint64_t number = 0;
  };

  Word operator+(Operand other) const { return apply(llvm::Instruction::Add, other); }
  Word operator-(Operand other) const { return apply(llvm::Instruction::Sub, other); }
  Word operator*(Operand other) const { return apply(llvm::Instruction::Mul, other); }
  Word operator/(Operand other) const { return apply(llvm::Instruction::UDiv, other); }
  Word operator&(Operand other) const { return apply(llvm::Instruction::And, other); }
  Word operator|(Operand other) const { return apply(llvm::Instruction::Or, other); }
  Word operator<<(Operand other) const { return apply(llvm::Instruction::Shl, other); }
  Word operator>>(Operand other) const { return apply(llvm::Instruction::LShr, other); }
  llvm::Value* is(Operand other) const { return compare(llvm::CmpInst::ICMP_EQ, other); }
  llvm::Value* is_not(Operand other) const { return compare(llvm::CmpInst::ICMP_NE, other); }
  llvm::Value* below(Operand other) const { return compare(llvm::CmpInst::ICMP_ULT, other); }
  llvm::Value* above(Operand other) const { return compare(llvm::CmpInst::ICMP_UGT, other); }

  ThreadBuilder* builder;
  llvm::Value* value;

 private:
  llvm::Value* value_of(Operand operand) const;
  Word apply(llvm::Instruction::BinaryOps op, Operand other) const;
  llvm::Value* compare(llvm::CmpInst::Predicate predicate, Operand other) const;
};

/// The words of a kernel's parameter, in the order in which its code first asked for them.
class Arguments {
 public:
  size_t position_of(gpu::Argument argument);
  const std::vector<gpu::Argument>& all() const { return all_; }

 private:
  std::vector<gpu::Argument> all_;
  std::map<gpu::Argument, size_t> positions_;
};

/// Builds the code of one GPU thread.
class ThreadBuilder : public LaneBuilder {
 public:
  using Kind = gpu::Argument::Kind;
  using Store = gpu::Store;
  using Atomic = llvm::AtomicRMWInst::BinOp;

  /// With `arguments`, the function's context is the kernel's parameter.
  explicit ThreadBuilder(llvm::Function& function, Arguments* arguments = nullptr, size_t piece_size = SIZE_MAX)
      : LaneBuilder(function, /*lanes=*/1, /*mask_registers=*/true, piece_size), arguments_(arguments) {}

  template <std::integral Number>
  Word word(Number number) {
    return {this, getInt64(number)};
  }
  /// The bits of an integer or float, with zeros above them.
  Word word(llvm::Value* value);
  llvm::Value* from_word(Word bits, llvm::Type* type);
  Word choose(llvm::Value* condition, Word a, Word b) { return {this, CreateSelect(condition, a.value, b.value)}; }
  Word smaller(Word a, Word b) { return choose(a.below(b), a, b); }

  /// A word that can change.
  struct Variable {
    Word get() const { return {builder, builder->read(slot)}; }
    void set(Word value) const { builder->CreateStore(value.value, slot); }

    ThreadBuilder* builder;
    llvm::AllocaInst* slot;
  };
  Variable variable(Word initial) { return {this, slot_holding(initial.value)}; }
  void when(llvm::Value* condition, Code code, Odds odds = Odds::Even) { branch(condition, code, {}, odds); }
  void for_range(Word begin, Word end, Word step, llvm::function_ref<void(Word)> body);

  Word argument(Kind kind, int index = 0) { return argument({kind, Store::Status, index}); }
  Word address_of(Store store, int index = 0) { return argument({Kind::Address, store, index}); }
  Word room_in(Store store, int index = 0) { return argument({Kind::Size, store, index}); }

  llvm::Value* pointer(Word address) { return CreateIntToPtr(address.value, getPtrTy(kGlobalSpace)); }
  llvm::LoadInst* load(llvm::Type* type, Word address) { return CreateLoad(type, pointer(address)); }
  Word load(Word address) { return word(load(getInt64Ty(), address)); }
  /// Past the caches, for what other threads write meanwhile.
  Word load_fresh(Word address, int bytes = 8) {
    return word(CreateLoad(getIntNTy(8 * bytes), pointer(address), /*isVolatile=*/true));
  }
  void store(Word address, llvm::Value* value) { CreateStore(value, pointer(address)); }
  void store(Word address, Word value, int bytes = 8) { store(address, from_word(value, getIntNTy(8 * bytes))); }
  /// These give the old value. They order nothing, since LLVM drops that here; use `fence`.
  llvm::Value* atomic(Atomic op, Word address, llvm::Value* value);
  Word atomic(Atomic op, Word address, Word value) { return word(atomic(op, address, value.value)); }
  llvm::Value* exchange_if(Word address, llvm::Value* expected, llvm::Value* wanted);
  void fence();
  void barrier();

  Word thread_in_block();
  Word block();
  Word blocks();
  Word thread_in_grid() { return block() * gpu::kBlockThreads + thread_in_block(); }
  /// The word of the lane that is `distance` higher. All the lanes of the warp must come here.
  Word shuffle_down(Word value, int distance);
  /// Word `index` of the block's shared memory, which has one for each warp.
  llvm::Value* shared_word(Word index);

  /// Calls a function of the module, which `body` builds if this is its first use. It is not inlined, since most are
  /// for rare cases.
  using Body = llvm::function_ref<Word(ThreadBuilder&, std::span<const Word>)>;
  Word call_shared(llvm::StringRef name, std::initializer_list<Word> arguments, Body body);
  /// An array of words in the thread's own memory, as an address that `private_word` reads through.
  Word private_array(llvm::ArrayRef<Word> words);
  Word private_word(Word array, Word index);

 private:
  static constexpr unsigned kGlobalSpace = 1;
  static constexpr unsigned kSharedSpace = 3;

  Word argument(gpu::Argument argument);

  Arguments* arguments_;
  std::map<std::pair<llvm::Function*, size_t>, llvm::Value*> loaded_;
  std::map<std::pair<llvm::Function*, size_t>, llvm::AllocaInst*> private_arrays_;  ///< By length.
};

/// The address of a member of `Status::Header`.
#define PULLBACK_STATUS(status, member) ((status) + offsetof(gpu::Status::Header, member))

}  // namespace pullback::compiler::llvm_backend
