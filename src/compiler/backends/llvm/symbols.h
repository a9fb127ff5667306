#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace pullback::compiler::llvm_backend {

// The functions that generated code calls. These are `Monitor`'s, with the context as first argument.
constexpr const char* kAdmitSymbol = "pullback.admit";
constexpr const char* kSpillSymbol = "pullback.spill";
constexpr const char* kGrowStackSymbol = "pullback.grow_stack";
constexpr const char* kGrowKeptSymbol = "pullback.grow_kept";
constexpr const char* kReportSymbol = "pullback.report";
constexpr const char* kPollSymbol = "pullback.poll";

/// The address of each.
std::map<std::string, uintptr_t> runtime_symbols();

}  // namespace pullback::compiler::llvm_backend
