#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/TargetSelect.h>

#include <algorithm>
#include <bit>
#include <mutex>

#include "compiler/backends/llvm/codegen.h"
#include "compiler/backends/llvm/symbols.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

namespace orc = llvm::orc;

constexpr int kMaxLanes = 16;

// In groups. The idle lanes of a longer row no longer matter.
constexpr int64_t kLongRow = 16;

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

orc::JITTargetMachineBuilder host_target() {
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  });
  orc::JITTargetMachineBuilder target = check(orc::JITTargetMachineBuilder::detectHost());
  target.getOptions().AllowFPOpFusion = llvm::FPOpFusion::Strict;
  // Without this LLVM expands a masked gather into a branch per lane, which is worse than any CPU's instruction.
  if (target.getTargetTriple().isX86()) target.addFeatures({"+fast-gather"});
  return target;
}

class CompiledTask final : public Executable {
 public:
  using Entry = void (*)(Context*, int64_t, int64_t);

  CompiledTask(orc::ResourceTrackerSP code, Entry entry) : code_(std::move(code)), entry_(entry) {}
  ~CompiledTask() override { llvm::consumeError(code_->remove()); }

  void run(Context& context, int64_t first_group, int64_t end_group) const override {
    entry_(&context, first_group, end_group);
  }

 private:
  orc::ResourceTrackerSP code_;
  Entry entry_;
};

class LlvmBackend final : public Backend {
 public:
  explicit LlvmBackend(int lanes)
      : machine_(check(host_target().createTargetMachine())),
        jit_(check(orc::LLJITBuilder().setJITTargetMachineBuilder(host_target()).create())),
        lanes_(lanes != 0 ? lanes : native_lanes()) {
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
    auto context = std::make_unique<llvm::LLVMContext>();
    auto module = std::make_unique<llvm::Module>("pullback", *context);
    module->setDataLayout(machine_->createDataLayout());
    module->setTargetTriple(machine_->getTargetTriple().str());
    const std::string name = fmt::format("task{}", compiled_++);
    llvm::Function& function = declare(*module, name);
    llvm_backend::emit_task(function, task, tiling(task.task), promises);

    std::string problems;
    llvm::raw_string_ostream stream(problems);
    if (llvm::verifyFunction(function, &stream)) {
      fail<InternalError>("invalid LLVM IR for kernel {}: {}", task.signature.name, problems);
    }
    optimise(*module);
    orc::ResourceTrackerSP code = jit_->getMainJITDylib().createResourceTracker();
    check(jit_->addIRModule(code, orc::ThreadSafeModule(std::move(module), std::move(context))));
    return std::make_unique<CompiledTask>(std::move(code), check(jit_->lookup(name)).toPtr<CompiledTask::Entry>());
  }

 private:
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

  // As many floats as the vectors that LLVM prefers on this CPU hold.
  int native_lanes() const {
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
  int64_t compiled_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_llvm_backend(int lanes) {
  if (lanes != 0 && (lanes < 0 || lanes > kMaxLanes || !std::has_single_bit(static_cast<unsigned>(lanes)))) {
    fail("lanes is {} but must be a power of two up to {}, or 0 for this CPU's width", lanes, kMaxLanes);
  }
  return std::make_unique<LlvmBackend>(lanes);
}

}  // namespace pullback::compiler
