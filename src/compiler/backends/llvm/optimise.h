#pragma once

#include <llvm/IR/Module.h>
#include <llvm/Target/TargetMachine.h>

#include <string>

namespace pullback::compiler::llvm_backend {

/// A hash of all that code is made from. The IR itself goes in, so no change to a kernel or to our own compiler can be
/// overlooked.
std::string key_of(const llvm::Module& module, const llvm::TargetMachine& machine,
                   llvm::ArrayRef<llvm::StringRef> settings);

/// Verifies the module, which comes from `kernel`, and runs LLVM's passes on it.
void optimise(llvm::Module& module, llvm::TargetMachine& machine, llvm::StringRef pipeline, const std::string& kernel);

}  // namespace pullback::compiler::llvm_backend
