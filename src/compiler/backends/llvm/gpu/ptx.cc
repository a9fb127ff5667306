// Wraps a thread's code in a kernel, and has NVPTX turn that into text, which the driver compiles for its device.
#include <llvm/ADT/SmallString.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>

#include <mutex>

#include "compiler/backends/llvm/gpu/fixed_kernels.h"
#include "compiler/backends/llvm/gpu/threads.h"
#include "compiler/backends/llvm/object_cache.h"
#include "compiler/backends/llvm/optimise.h"
#include "compiler/backends/llvm/target.h"
#include "core/fail.h"

namespace pullback::compiler::gpu {
namespace {

using llvm_backend::ThreadBuilder;

constexpr const char* kTriple = "nvptx64-nvidia-cuda";
// The oldest that CUDA 13 still compiles for, in the PTX that drivers for CUDA 12.0 read.
constexpr const char* kArchitecture = "sm_75";
constexpr const char* kFeatures = "+ptx80";
constexpr const char* kPipeline =
    "always-inline,globaldce,function(sroa,early-cse,simplifycfg,instcombine<no-verify-fixpoint>,loop-mssa(licm),"
    "early-cse<memssa>,adce,simplifycfg)";

std::unique_ptr<llvm::TargetMachine> make_machine() {
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  std::string problem;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(kTriple, problem);
  if (target == nullptr) fail<InternalError>("LLVM: {}", problem);
  llvm::TargetOptions options;
  // That gives each operation an explicit rounding, without which the driver would fuse them.
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;
  return std::unique_ptr<llvm::TargetMachine>(
      target->createTargetMachine(kTriple, kArchitecture, kFeatures, options, llvm::Reloc::PIC_));
}

llvm::Function& declare_thread(llvm::Module& module) {
  llvm::Type* pointer = llvm::PointerType::getUnqual(module.getContext());
  auto* type = llvm::FunctionType::get(llvm::Type::getInt32Ty(module.getContext()), {pointer, pointer}, false);
  llvm::Function& function = *llvm::Function::Create(type, llvm::Function::InternalLinkage, "thread", module);
  function.setDoesNotThrow();
  function.setConvergent();
  return function;
}

// The kernel gives the thread its arguments and its frame.
void add_entry(llvm::Function& thread, size_t arguments, size_t frame_bytes, int block_size, bool needs_registers) {
  llvm::Module& module = *thread.getParent();
  llvm::LLVMContext& context = module.getContext();
  llvm::IRBuilder<> builder(context);
  llvm::Function& entry =
      *llvm::Function::Create(llvm::FunctionType::get(builder.getVoidTy(), {builder.getPtrTy()}, /*isVarArg=*/false),
                              llvm::Function::ExternalLinkage, kEntryName, module);
  entry.setDoesNotThrow();
  entry.setConvergent();
  const auto annotate = [&](llvm::StringRef name, llvm::Metadata* value) {
    module.getOrInsertNamedMetadata("nvvm.annotations")
        ->addOperand(llvm::MDNode::get(
            context, {llvm::ValueAsMetadata::get(&entry), llvm::MDString::get(context, name), value}));
  };
  const auto number = [&](int value) { return llvm::ConstantAsMetadata::get(builder.getInt32(value)); };
  annotate("kernel", number(1));
  annotate("maxntidx", number(block_size));
  // Otherwise the driver would rather spill than run fewer blocks at once.
  if (needs_registers) annotate("minctasm", number(1));
  if (arguments <= kMaxDirectArguments) {
    entry.addParamAttr(
        0, llvm::Attribute::getWithByValType(context, llvm::ArrayType::get(builder.getInt64Ty(), arguments)));
    entry.addParamAttr(0, llvm::Attribute::getWithAlignment(context, llvm::Align(sizeof(uint64_t))));
    // Otherwise each thread would copy the parameter in order to pass it to a piece.
    annotate("grid_constant", llvm::MDNode::get(context, {number(1)}));
  }
  builder.SetInsertPoint(llvm::BasicBlock::Create(context, "", &entry));
  llvm::AllocaInst* frame = builder.CreateAlloca(llvm::ArrayType::get(builder.getInt8Ty(), frame_bytes));
  frame->setAlignment(llvm::Align(sizeof(uint64_t)));
  builder.CreateCall(&thread, {entry.getArg(0), frame});
  builder.CreateRetVoid();
  thread.addFnAttr(llvm::Attribute::AlwaysInline);
}

// LLVM 19 gives 1.0 for a true bit that it should take as -1.
void mend_conversions_of_bits(llvm::Module& module) {
  for (llvm::Function& function : module) {
    for (llvm::Instruction& each : llvm::make_early_inc_range(llvm::instructions(function))) {
      if (!llvm::isa<llvm::SIToFPInst>(each) || !each.getOperand(0)->getType()->isIntegerTy(1)) continue;
      each.replaceAllUsesWith(llvm::IRBuilder<>(&each).CreateSelect(
          each.getOperand(0), llvm::ConstantFP::get(each.getType(), -1), llvm::ConstantFP::get(each.getType(), 0)));
      each.eraseFromParent();
    }
  }
}

class PtxCompiler final : public Compiler {
 public:
  PtxCompiler(size_t piece_size, const std::optional<CacheOptions>& cache)
      : piece_size_(piece_size != 0 ? piece_size : llvm_backend::kPieceSize) {
    if (cache) cache_.emplace(*cache);
  }

  Code compile(const AnalysedTask& task, const Promises& promises,
               const std::function<bool(const std::string&)>& is_loaded) override {
    const auto emit = [&](ThreadBuilder& builder) { emit_thread(builder, task, promises); };
    const bool needs_registers = task.task.is_reverse || promises.variant.concurrency == Concurrency::Exact;
    return make(task.signature.name, piece_size_, llvm_backend::threads_per_block(task.task), needs_registers, emit,
                is_loaded);
  }

  Code compile(FixedKernel kernel) override {
    const auto emit = [&](ThreadBuilder& builder) { emit_fixed_kernel(builder, kernel); };
    return make("for memory", SIZE_MAX, kBlockThreads, /*needs_registers=*/false, emit,
                [](const std::string&) { return false; });
  }

  bool remembers(const std::string& fact) override { return cache_ && cache_->find(key_of_fact(fact)); }
  void remember(const std::string& fact) override {
    if (cache_) cache_->add(key_of_fact(fact), fact);
  }

 private:
  static std::string key_of_fact(const std::string& fact) { return llvm_backend::digest({"fact", fact}); }

  Code make(const std::string& name, size_t piece_size, int block_size, bool needs_registers,
            llvm::function_ref<void(ThreadBuilder&)> emit, const std::function<bool(const std::string&)>& is_loaded) {
    llvm::LLVMContext context;
    llvm::Module module("pullback", context);
    module.setDataLayout(machine_->createDataLayout());
    module.setTargetTriple(kTriple);
    llvm_backend::Arguments arguments;
    llvm::Function& thread = declare_thread(module);
    ThreadBuilder builder(thread, &arguments, piece_size);
    emit(builder);
    // What lives across a call, such as one that reports a bad index, needs them too.
    const bool makes_calls = std::ranges::any_of(
        module, [&](const llvm::Function& function) { return &function != &thread && !function.isDeclaration(); });
    add_entry(thread, arguments.all().size(), llvm_backend::share_through_frame(module), block_size,
              needs_registers || makes_calls);

    Code code{.key = llvm_backend::key_of(module, *machine_, {kPipeline}), .arguments = arguments.all()};
    code.is_in_pieces = builder.is_in_pieces();
    if (is_loaded(code.key)) return code;
    if (const std::unique_ptr<llvm::MemoryBuffer> cached = cache_ ? cache_->find(code.key) : nullptr) {
      code.ptx = cached->getBuffer();
      return code;
    }
    llvm_backend::optimise(module, *machine_, kPipeline, name);
    mend_conversions_of_bits(module);
    llvm::SmallString<0> text;
    llvm::raw_svector_ostream stream(text);
    llvm::legacy::PassManager passes;
    if (machine_->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::AssemblyFile))
      fail<InternalError>("LLVM cannot emit PTX");
    passes.run(module);
    code.ptx = text.str();
    if (cache_) cache_->add(code.key, code.ptx);
    return code;
  }

  std::unique_ptr<llvm::TargetMachine> machine_ = make_machine();
  size_t piece_size_;
  std::optional<llvm_backend::ObjectCache> cache_;
};

}  // namespace

std::unique_ptr<Compiler> make_compiler(size_t piece_size, const std::optional<CacheOptions>& cache) {
  return std::make_unique<PtxCompiler>(piece_size, cache);
}

}  // namespace pullback::compiler::gpu
