#include "compiler/backends/llvm/gpu/thread_builder.h"

#include <llvm/IR/IntrinsicsNVPTX.h>
#include <llvm/IR/Module.h>

namespace pullback::compiler::llvm_backend {
namespace {

constexpr llvm::AtomicOrdering kRelaxed = llvm::AtomicOrdering::Monotonic;
constexpr int kWarpThreads = 32;

}  // namespace

llvm::Value* Word::value_of(Operand operand) const {
  return operand.value != nullptr ? operand.value : builder->getInt64(operand.number);
}

Word Word::apply(llvm::Instruction::BinaryOps op, Operand other) const {
  return {builder, builder->CreateBinOp(op, value, value_of(other))};
}

llvm::Value* Word::compare(llvm::CmpInst::Predicate predicate, Operand other) const {
  return builder->CreateICmp(predicate, value, value_of(other));
}

size_t Arguments::position_of(gpu::Argument argument) {
  const auto [entry, is_new] = positions_.try_emplace(argument, all_.size());
  if (is_new) all_.push_back(argument);
  return entry->second;
}

Word ThreadBuilder::word(llvm::Value* value) {
  return {this, CreateZExt(CreateBitCast(value, getIntNTy(value->getType()->getScalarSizeInBits())), getInt64Ty())};
}

llvm::Value* ThreadBuilder::from_word(Word bits, llvm::Type* type) {
  return CreateBitCast(CreateTrunc(bits.value, getIntNTy(type->getScalarSizeInBits())), type);
}

void ThreadBuilder::for_range(Word begin, Word end, Word step, llvm::function_ref<void(Word)> body) {
  const Variable index = variable(begin);
  repeat_while([&] { return index.get().below(end); },
               [&] {
                 body(index.get());
                 index.set(index.get() + step);
               });
}

Word ThreadBuilder::argument(gpu::Argument argument) {
  const size_t position = arguments_->position_of(argument);
  llvm::Value*& value = loaded_[{function(), position}];
  if (value == nullptr)
    value = at_entry([&] { return CreateLoad(getInt64Ty(), context_field(position * sizeof(uint64_t))); });
  return {this, value};
}

llvm::Value* ThreadBuilder::atomic(Atomic op, Word address, llvm::Value* value) {
  return CreateAtomicRMW(op, pointer(address), value, {}, kRelaxed);
}

llvm::Value* ThreadBuilder::exchange_if(Word address, llvm::Value* expected, llvm::Value* wanted) {
  return CreateExtractValue(CreateAtomicCmpXchg(pointer(address), expected, wanted, {}, kRelaxed, kRelaxed), 0);
}

void ThreadBuilder::fence() { CreateIntrinsic(llvm::Intrinsic::nvvm_membar_gl, {}, {}); }

void ThreadBuilder::barrier() { CreateIntrinsic(llvm::Intrinsic::nvvm_barrier0, {}, {}); }

Word ThreadBuilder::thread_in_block() {
  return word(CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_tid_x, {}, {}));
}

Word ThreadBuilder::block() { return word(CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {}, {})); }

Word ThreadBuilder::blocks() { return word(CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_nctaid_x, {}, {})); }

Word ThreadBuilder::shuffle_down(Word value, int distance) {
  const auto half = [&](Word bits) {
    return word(CreateIntrinsic(
        llvm::Intrinsic::nvvm_shfl_sync_down_i32, {},
        {getInt32(~0U), from_word(bits, getInt32Ty()), getInt32(distance), getInt32(kWarpThreads - 1)}));
  };
  const Word low = half(value);
  return low | (half(value >> 32) << 32);
}

llvm::Value* ThreadBuilder::shared_word(Word index) {
  constexpr const char* kName = "pullback_shared";
  llvm::Module& module = *function()->getParent();
  llvm::GlobalVariable* words = module.getNamedGlobal(kName);
  if (words == nullptr) {
    llvm::Type* type = llvm::ArrayType::get(getInt64Ty(), gpu::kBlockThreads / kWarpThreads);
    words = new llvm::GlobalVariable(module, type, /*isConstant=*/false, llvm::GlobalValue::InternalLinkage,
                                     llvm::UndefValue::get(type), kName, nullptr, llvm::GlobalValue::NotThreadLocal,
                                     kSharedSpace);
  }
  return CreateGEP(getInt64Ty(), words, index.value);
}

Word ThreadBuilder::call_shared(llvm::StringRef name, std::initializer_list<Word> arguments, Body body) {
  llvm::Module& module = *function()->getParent();
  const std::string full_name = "pullback_" + name.str();
  llvm::Function* callee = module.getFunction(full_name);
  if (callee == nullptr) {
    const llvm::SmallVector<llvm::Type*> types(arguments.size(), getInt64Ty());
    callee = llvm::Function::Create(llvm::FunctionType::get(getInt64Ty(), types, /*isVarArg=*/false),
                                    llvm::Function::InternalLinkage, full_name, module);
    callee->addFnAttr(llvm::Attribute::NoInline);
    // Some have barriers in them, which no pass may move into or out of a branch.
    callee->setConvergent();
    callee->setDoesNotThrow();
    ThreadBuilder inner(*callee);
    std::vector<Word> given;
    for (llvm::Argument& each : callee->args()) given.push_back({&inner, &each});
    inner.CreateRet(body(inner, given).value);
  }
  llvm::SmallVector<llvm::Value*> values;
  for (const Word each : arguments) values.push_back(each.value);
  return {this, CreateCall(callee, values)};
}

Word ThreadBuilder::private_array(llvm::ArrayRef<Word> words) {
  llvm::AllocaInst*& array = private_arrays_[{function(), words.size()}];
  if (array == nullptr) array = slot(llvm::ArrayType::get(getInt64Ty(), words.size()));
  for (size_t i = 0; i < words.size(); ++i) CreateStore(words[i].value, CreateConstGEP1_64(getInt64Ty(), array, i));
  return {this, CreatePtrToInt(array, getInt64Ty())};
}

Word ThreadBuilder::private_word(Word array, Word index) {
  return word(CreateLoad(getInt64Ty(), CreateIntToPtr((array + index * sizeof(uint64_t)).value, getPtrTy())));
}

}  // namespace pullback::compiler::llvm_backend
