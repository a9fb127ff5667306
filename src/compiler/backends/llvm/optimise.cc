#include "compiler/backends/llvm/optimise.h"

#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Passes/PassBuilder.h>

#include "compiler/backends/llvm/check.h"
#include "compiler/backends/llvm/object_cache.h"

namespace pullback::compiler::llvm_backend {

std::string key_of(const llvm::Module& module, const llvm::TargetMachine& machine,
                   llvm::ArrayRef<llvm::StringRef> settings) {
  std::string bitcode;
  llvm::raw_string_ostream stream(bitcode);
  llvm::WriteBitcodeToFile(module, stream);
  llvm::SmallVector<llvm::StringRef> parts;
  machine.getTargetFeatureString().split(parts, ',');
  llvm::sort(parts);
  parts.append({machine.getTargetCPU(), LLVM_VERSION_STRING, bitcode});
  parts.append(settings.begin(), settings.end());
  return digest(parts);
}

void optimise(llvm::Module& module, llvm::TargetMachine& machine, llvm::StringRef pipeline, const std::string& kernel) {
  std::string problems;
  llvm::raw_string_ostream stream(problems);
  if (llvm::verifyModule(module, &stream)) fail<InternalError>("invalid LLVM IR for kernel {}: {}", kernel, problems);

  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager components;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);
  llvm::ModulePassManager passes;
  check(builder.parsePassPipeline(passes, pipeline));
  passes.run(module, modules);
}

}  // namespace pullback::compiler::llvm_backend
