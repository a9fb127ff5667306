#include "compiler/backends/llvm/target.h"

#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/Instructions.h>
#include <llvm/MC/MCSubtargetInfo.h>

#include <algorithm>

#include "compiler/backends/llvm/check.h"
#include "compiler/backends/llvm/codegen.h"
#include "compiler/backends/llvm/frame.h"
#include "compiler/backends/llvm/halves.h"
#include "compiler/backends/llvm/optimise.h"

namespace pullback::compiler::llvm_backend {
namespace {

constexpr int kAvx512Lanes = 16;

// Our own passes have done the rest. The instruction combiner is left out since it would turn masks into `i1`.
constexpr const char* kPipeline =
    "function(mem2reg,early-cse,simplifycfg,loop-mssa(licm),early-cse<memssa>,instsimplify,adce,simplifycfg)";

// Part of the cache's keys: change it with the options in the constructor, and with `add_barriers`.
constexpr const char* kTargetOptionsVersion = "2";

llvm::Function& declare_entry(llvm::Module& module) {
  llvm::LLVMContext& context = module.getContext();
  llvm::Type* pointer = llvm::PointerType::getUnqual(context);
  llvm::Type* group = llvm::Type::getInt64Ty(context);
  llvm::FunctionType* type =
      llvm::FunctionType::get(llvm::Type::getInt32Ty(context), {pointer, pointer, group, group}, /*isVarArg=*/false);
  llvm::Function& function = *llvm::Function::Create(type, llvm::Function::ExternalLinkage, "task", module);
  function.setDoesNotThrow();
  for (const Argument argument : {kContextArgument, kFrameArgument}) {
    function.addParamAttr(argument, llvm::Attribute::NoAlias);
  }
  return function;
}

// LLVM's schedulers compare all the memory accesses between two barriers in pairs, spills included.
void add_barriers(llvm::BasicBlock& block) {
  constexpr size_t kMaxBetweenBarriers = 256;
  auto* nothing = llvm::InlineAsm::get(llvm::FunctionType::get(llvm::Type::getVoidTy(block.getContext()), false), "",
                                       "~{memory}", /*hasSideEffects=*/true);
  size_t count = 0;
  for (auto next = block.getFirstInsertionPt(); next != block.end(); ++next) {
    if (++count % kMaxBetweenBarriers == 0) llvm::CallInst::Create(nothing, "", next);
  }
}

}  // namespace

Target::Target(llvm::orc::JITTargetMachineBuilder cpu, size_t piece_size) : piece_size_(piece_size) {
  cpu.setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
  cpu.getOptions().AllowFPOpFusion = llvm::FPOpFusion::Strict;
  // Without this LLVM expands a masked gather into a branch per lane, which is worse than any CPU's instruction.
  if (cpu.getTargetTriple().isX86()) cpu.addFeatures({"+fast-gather"});
  machine_ = check(cpu.createTargetMachine());
}

bool Target::has_avx512() const { return machine_->getTargetFeatureString().contains("+avx512bw"); }

int Target::native_lanes() const {
  if (has_avx512()) return kAvx512Lanes;
  TaskModule probe;
  const llvm::TypeSize bits = machine_->getTargetTransformInfo(declare_entry(probe.module))
                                  .getRegisterBitWidth(llvm::TargetTransformInfo::RGK_FixedWidthVector);
  return std::clamp(static_cast<int>(bits.getFixedValue() / 32), 1, kMaxLanes);
}

std::unique_ptr<TaskModule> Target::emit(const AnalysedTask& task, Tiling tiling, const Promises& promises) const {
  auto emitted = std::make_unique<TaskModule>();
  emitted->module.setDataLayout(machine_->createDataLayout());
  emitted->module.setTargetTriple(machine_->getTargetTriple().str());
  if (machine_->getTargetTriple().isX86() && !machine_->getMCSubtargetInfo()->checkFeatures("+f16c"))
    convert_halves_by_hand(emitted->module);
  emitted->entry = &declare_entry(emitted->module);
  emit_task(*emitted->entry, task, tiling, promises, /*mask_registers=*/has_avx512() && tiling.lanes >= kAvx512Lanes,
            piece_size_);
  emitted->frame_bytes = share_through_frame(emitted->module);
  return emitted;
}

std::string Target::key_of(const llvm::Module& module) const {
  return llvm_backend::key_of(module, *machine_, {kPipeline, kTargetOptionsVersion});
}

std::unique_ptr<llvm::MemoryBuffer> Target::compile(llvm::Module& module, const std::string& kernel) const {
  optimise(module, *machine_, kPipeline, kernel);
  for (llvm::Function& function : module) std::ranges::for_each(function, add_barriers);
  return check(llvm::orc::SimpleCompiler(*machine_)(module));
}

}  // namespace pullback::compiler::llvm_backend
