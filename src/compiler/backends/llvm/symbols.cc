#include "compiler/backends/llvm/symbols.h"

#include <cmath>

#include "compiler/backends/backend.h"

namespace pullback::compiler::llvm_backend {
namespace {

using Symbols = std::map<std::string, uintptr_t>;

uint32_t admit(Context* context, int access, const int32_t* indices, int lanes, uint32_t active) {
  return context->monitor->admit(*context, access, indices, lanes, active);
}

void spill(Context* context, int access, const int32_t* indices, int lanes, uint32_t active) {
  context->monitor->spill(*context, access, indices, lanes, active);
}

int grow_stack(Context* context, size_t used, size_t needed) {
  return context->monitor->grow_stack(*context, used, needed) ? 1 : 0;
}

int grow_kept(Context* context, size_t used, size_t needed) {
  return context->monitor->grow_kept(*context, used, needed) ? 1 : 0;
}

void report(Context* context, int message, const Scalar* values, int64_t iteration) {
  context->monitor->report(message, values, iteration);
}

int poll(Context* context) { return context->monitor->poll(*context) ? 1 : 0; }

// LLVM calls these by their C names on a CPU without such instructions, as x86 is before SSE4.1. They are given here
// since a host program need not have loaded the C library's where all can see them.
template <class T>
void add_rounding(Symbols& symbols, const std::string& suffix) {
  const std::pair<const char*, T (*)(T)> functions[] = {{"floor", [](T x) { return std::floor(x); }},
                                                        {"ceil", [](T x) { return std::ceil(x); }},
                                                        {"round", [](T x) { return std::round(x); }}};
  for (const auto& [name, function] : functions) symbols[name + suffix] = reinterpret_cast<uintptr_t>(function);
}

}  // namespace

Symbols runtime_symbols() {
  Symbols symbols = {{kAdmitSymbol, reinterpret_cast<uintptr_t>(&admit)},
                     {kSpillSymbol, reinterpret_cast<uintptr_t>(&spill)},
                     {kGrowStackSymbol, reinterpret_cast<uintptr_t>(&grow_stack)},
                     {kGrowKeptSymbol, reinterpret_cast<uintptr_t>(&grow_kept)},
                     {kReportSymbol, reinterpret_cast<uintptr_t>(&report)},
                     {kPollSymbol, reinterpret_cast<uintptr_t>(&poll)}};
  add_rounding<float>(symbols, "f");
  add_rounding<double>(symbols, "");
  return symbols;
}

}  // namespace pullback::compiler::llvm_backend
