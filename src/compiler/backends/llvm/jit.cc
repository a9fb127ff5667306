#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/TargetSelect.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "compiler/backends/llvm/codegen.h"
#include "compiler/backends/llvm/object_cache.h"
#include "compiler/backends/llvm/symbols.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

namespace orc = llvm::orc;

constexpr int kMaxLanes = 16;
constexpr int kAvx512Lanes = 16;

// In groups. The idle lanes of a longer row no longer matter.
constexpr int64_t kLongRow = 16;

// The time that LLVM takes to allocate registers well grows with the square of this, and is several seconds here.
// Larger functions get its quick allocator, and run several times slower.
constexpr size_t kMostOptimisedBlocks = 4000;

// Our own passes have done the rest. The instruction combiner is left out since it would turn masks into `i1`.
constexpr const char* kPipeline =
    "function(mem2reg,early-cse,simplifycfg,loop-mssa(licm),early-cse<memssa>,instsimplify,adce,simplifycfg)";

void check(llvm::Error error) {
  if (error) fail<InternalError>("LLVM: {}", llvm::toString(std::move(error)));
}

template <class T>
T check(llvm::Expected<T> outcome) {
  check(outcome.takeError());
  return std::move(*outcome);
}

// Part of the cache's keys: change it with the options below.
constexpr const char* kTargetOptionsVersion = "1";

orc::JITTargetMachineBuilder host_target() {
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  });
  orc::JITTargetMachineBuilder target = check(orc::JITTargetMachineBuilder::detectHost());
  target.setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  target.getOptions().AllowFPOpFusion = llvm::FPOpFusion::Strict;
  // Without this LLVM expands a masked gather into a branch per lane, which is worse than any CPU's instruction.
  if (target.getTargetTriple().isX86()) target.addFeatures({"+fast-gather"});
  return target;
}

// Machine code in memory, which all tasks with the same LLVM IR share.
struct Code {
  using Entry = void (*)(Context*, int64_t, int64_t);

  explicit Code(orc::ResourceTrackerSP owned) : resources(std::move(owned)) {}
  Code(const Code&) = delete;
  Code& operator=(const Code&) = delete;
  ~Code() { llvm::consumeError(resources->remove()); }

  orc::ResourceTrackerSP resources;
  Entry entry = nullptr;
};

class CompiledTask final : public Executable {
 public:
  explicit CompiledTask(std::shared_ptr<const Code> code) : code_(std::move(code)) {}

  void run(Context& context, int64_t first_group, int64_t end_group) const override {
    code_->entry(&context, first_group, end_group);
  }

 private:
  std::shared_ptr<const Code> code_;
};

class LlvmBackend final : public Backend {
 public:
  LlvmBackend(int lanes, const std::optional<CacheOptions>& cache)
      : machine_(check(host_target().createTargetMachine())),
        jit_(check(orc::LLJITBuilder().setJITTargetMachineBuilder(host_target()).create())),
        lanes_(lanes != 0 ? lanes : native_lanes()) {
    if (cache) cache_.emplace(*cache);
    orc::SymbolMap symbols;
    for (const auto& [name, address] : llvm_backend::runtime_symbols()) {
      symbols[jit_->mangleAndIntern(name)] = {orc::ExecutorAddr(address), llvm::JITSymbolFlags::Callable};
    }
    check(jit_->getMainJITDylib().define(orc::absoluteSymbols(std::move(symbols))));
  }

  // Rows give regular addresses, which is worth some idle lanes at the end of each.
  Tiling tiling(const Task& task) const override {
    if (task.axes.empty() || task.ordered || lanes_ == 1) return {};
    const auto is_fixed = [](const Task::Axis& axis) {
      return axis.begin.kind == Bound::Kind::Constant && axis.end.kind == Bound::Kind::Constant;
    };
    const Task::Axis& last = task.axes.back();
    if (task.axes.size() == 1 || !std::all_of(task.axes.begin() + 1, task.axes.end(), is_fixed)) return {lanes_, false};
    const int64_t row = int64_t{last.end.value} - last.begin.value;
    return {.lanes = lanes_,
            .flat = 2 * row <= lanes_ || (task.joins_rows && row % lanes_ != 0 && row < kLongRow * lanes_)};
  }

  std::unique_ptr<Executable> compile(const AnalysedTask& task, const Promises& promises) override {
    llvm::LLVMContext context;
    llvm::Module module("pullback", context);
    module.setDataLayout(machine_->createDataLayout());
    module.setTargetTriple(machine_->getTargetTriple().str());
    llvm::Function& function = declare(module, "task");
    const Tiling groups = tiling(task.task);
    llvm_backend::emit_task(function, task, groups, promises, has_avx512() && groups.lanes >= kAvx512Lanes);

    const std::string key = key_of(module);
    if (const auto found = loaded_.find(key); found != loaded_.end()) {
      if (std::shared_ptr<const Code> code = found->second.lock()) return std::make_unique<CompiledTask>(code);
    }
    function.setName("task_" + key);
    std::unique_ptr<llvm::MemoryBuffer> object = cache_ ? cache_->find(key) : nullptr;
    if (!object) {
      object = generate(function, task.signature.name);
      if (cache_) cache_->add(key, object->getBuffer());
    }
    const auto code = std::make_shared<Code>(jit_->getMainJITDylib().createResourceTracker());
    check(jit_->addObjectFile(code->resources, std::move(object)));
    code->entry = check(jit_->lookup(function.getName())).toPtr<Code::Entry>();
    loaded_[key] = code;
    return std::make_unique<CompiledTask>(code);
  }

 private:
  // The IR itself is hashed, so no change to a kernel or to our own compiler can be overlooked.
  std::string key_of(const llvm::Module& module) const {
    std::string bitcode;
    llvm::raw_string_ostream stream(bitcode);
    llvm::WriteBitcodeToFile(module, stream);
    llvm::SmallVector<llvm::StringRef> parts;
    machine_->getTargetFeatureString().split(parts, ',');
    llvm::sort(parts);
    parts.append({machine_->getTargetCPU(), LLVM_VERSION_STRING, kPipeline, kTargetOptionsVersion, bitcode});
    return llvm_backend::digest(parts);
  }

  std::unique_ptr<llvm::MemoryBuffer> generate(llvm::Function& function, const std::string& kernel) const {
    std::string problems;
    llvm::raw_string_ostream stream(problems);
    if (llvm::verifyFunction(function, &stream))
      fail<InternalError>("invalid LLVM IR for kernel {}: {}", kernel, problems);
    optimise(*function.getParent());
    if (function.size() <= kMostOptimisedBlocks) return check(orc::SimpleCompiler(*machine_)(*function.getParent()));
    const auto hasty = check(host_target().setCodeGenOptLevel(llvm::CodeGenOptLevel::None).createTargetMachine());
    return check(orc::SimpleCompiler(*hasty)(*function.getParent()));
  }

  llvm::Function& declare(llvm::Module& module, const std::string& name) const {
    llvm::LLVMContext& context = module.getContext();
    llvm::Type* group = llvm::Type::getInt64Ty(context);
    llvm::FunctionType* type = llvm::FunctionType::get(
        llvm::Type::getVoidTy(context), {llvm::PointerType::getUnqual(context), group, group}, /*isVarArg=*/false);
    llvm::Function& function = *llvm::Function::Create(type, llvm::Function::ExternalLinkage, name, module);
    function.setDoesNotThrow();
    function.addParamAttr(0, llvm::Attribute::NoAlias);
    return function;
  }

  bool has_avx512() const { return machine_->getTargetFeatureString().contains("+avx512bw"); }

  // As many floats as the vectors that LLVM prefers on this CPU hold.
  int native_lanes() const {
    if (has_avx512()) return kAvx512Lanes;
    llvm::LLVMContext context;
    llvm::Module module("probe", context);
    const llvm::TypeSize bits = machine_->getTargetTransformInfo(declare(module, "probe"))
                                    .getRegisterBitWidth(llvm::TargetTransformInfo::RGK_FixedWidthVector);
    return std::clamp(static_cast<int>(bits.getFixedValue() / 32), 1, kMaxLanes);
  }

  void optimise(llvm::Module& module) const {
    llvm::LoopAnalysisManager loops;
    llvm::FunctionAnalysisManager functions;
    llvm::CGSCCAnalysisManager components;
    llvm::ModuleAnalysisManager modules;
    llvm::PassBuilder builder(machine_.get());
    builder.registerModuleAnalyses(modules);
    builder.registerCGSCCAnalyses(components);
    builder.registerFunctionAnalyses(functions);
    builder.registerLoopAnalyses(loops);
    builder.crossRegisterProxies(loops, functions, components, modules);
    llvm::ModulePassManager passes;
    check(builder.parsePassPipeline(passes, kPipeline));
    passes.run(module, modules);
  }

  std::unique_ptr<llvm::TargetMachine> machine_;
  std::unique_ptr<orc::LLJIT> jit_;
  int lanes_;
  std::optional<llvm_backend::ObjectCache> cache_;
  std::map<std::string, std::weak_ptr<const Code>> loaded_;
};

}  // namespace

std::unique_ptr<Backend> make_llvm_backend(int lanes, const std::optional<CacheOptions>& cache) {
  if (lanes != 0 && (lanes < 0 || lanes > kMaxLanes || !std::has_single_bit(static_cast<unsigned>(lanes)))) {
    fail("lanes is {} but must be a power of two up to {}, or 0 for this CPU's width", lanes, kMaxLanes);
  }
  return std::make_unique<LlvmBackend>(lanes, cache);
}

}  // namespace pullback::compiler
