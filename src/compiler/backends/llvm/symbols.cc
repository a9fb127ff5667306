#include "compiler/backends/llvm/symbols.h"

#include <fmt/core.h>

#include <cmath>

#include "compiler/backends/backend.h"

namespace pullback::compiler::llvm_backend {
namespace {

using Symbols = std::map<std::string, uintptr_t>;

uint32_t admit(Context* context, int access, const int32_t* indices, int lanes, uint32_t active) {
  return context->monitor->admit(access, indices, lanes, active);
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

template <class T>
void add_math(Symbols& symbols, Type type) {
  const std::pair<Op, T (*)(T, T)> functions[] = {
      {Op::Exp, [](T x, T) { return std::exp(x); }},      {Op::Log, [](T x, T) { return std::log(x); }},
      {Op::Sin, [](T x, T) { return std::sin(x); }},      {Op::Cos, [](T x, T) { return std::cos(x); }},
      {Op::Tan, [](T x, T) { return std::tan(x); }},      {Op::Tanh, [](T x, T) { return std::tanh(x); }},
      {Op::Asin, [](T x, T) { return std::asin(x); }},    {Op::Acos, [](T x, T) { return std::acos(x); }},
      {Op::Pow, [](T x, T y) { return std::pow(x, y); }}, {Op::Atan2, [](T y, T x) { return std::atan2(y, x); }},
  };
  for (const auto& [op, function] : functions) symbols[math_symbol(op, type)] = reinterpret_cast<uintptr_t>(function);
}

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

std::string math_symbol(Op op, Type type) { return fmt::format("pullback.{}.{}", info(op).name, name_of(type)); }

Symbols runtime_symbols() {
  Symbols symbols = {{kAdmitSymbol, reinterpret_cast<uintptr_t>(&admit)},
                     {kGrowStackSymbol, reinterpret_cast<uintptr_t>(&grow_stack)},
                     {kGrowKeptSymbol, reinterpret_cast<uintptr_t>(&grow_kept)},
                     {kReportSymbol, reinterpret_cast<uintptr_t>(&report)},
                     {kPollSymbol, reinterpret_cast<uintptr_t>(&poll)}};
  add_math<float>(symbols, Type::F32);
  add_math<double>(symbols, Type::F64);
  add_rounding<float>(symbols, "f");
  add_rounding<double>(symbols, "");
  return symbols;
}

}  // namespace pullback::compiler::llvm_backend
