#pragma once

#include <map>
#include <string>

#include "compiler/ir/op.h"
#include "compiler/ir/type.h"

namespace pullback::compiler::llvm_backend {

// The functions that generated code calls. These are `Monitor`'s, with the context as first argument.
constexpr const char* kAdmitSymbol = "pullback.admit";
constexpr const char* kGrowStackSymbol = "pullback.grow_stack";
constexpr const char* kGrowKeptSymbol = "pullback.grow_kept";
constexpr const char* kReportSymbol = "pullback.report";
constexpr const char* kPollSymbol = "pullback.poll";

/// An approximate op from the C library. It takes two arguments, even if it needs one.
std::string math_symbol(Op op, Type type);

/// The address of each.
std::map<std::string, uintptr_t> runtime_symbols();

}  // namespace pullback::compiler::llvm_backend
