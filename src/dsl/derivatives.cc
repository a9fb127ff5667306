#include "pullback/kernels/derivatives.h"

#include <algorithm>
#include <iterator>

#include "compiler/derivatives.h"
#include "dsl/trace.h"

namespace pullback::kernels::detail {

std::vector<Local> differentiate(DerivativeKind kind, std::initializer_list<Operand> inputs,
                                 const std::function<std::vector<Local>(std::span<const Local>)>& body, Where where) {
  Trace& trace = Trace::at(where);
  Values arguments;
  for (const Operand& input : inputs) std::ranges::copy(trace.read(input), std::back_inserter(arguments));
  const ptrdiff_t width = std::ssize(arguments);

  std::vector<Local> copies;
  std::vector<Local> results;
  Values entries;
  trace.construct([&] {
    const Values renamed = trace.builder().begin_subroutine(arguments);
    Values numbers;
    trace.differentiated_region([&] {
      auto next = renamed.begin();
      for (const Operand& input : inputs) {
        copies.push_back(trace.hold(input.kind.dtype, {next, next + input.kind.count}));
        next += input.kind.count;
      }
      results = body(copies);
      for (const Local& result : results) std::ranges::copy(trace.read(operand(result)), std::back_inserter(numbers));
    });
    compiler::Builder& builder = Trace::at(where).builder();
    entries = kind == DerivativeKind::Hessian ? end_with_hessian(builder, numbers.front())
                                              : end_with_jacobian(builder, numbers);
  });

  std::vector<Local> blocks;
  auto rows = entries.begin();
  for (const Local& of : kind == DerivativeKind::Hessian ? copies : results) {
    auto corner = rows;
    for (const Operand& by : inputs) {
      Values block;
      for (int row = 0; row < of.kind.count; ++row)
        std::copy_n(corner + row * width, by.kind.count, std::back_inserter(block));
      blocks.push_back(trace.hold(by.kind.dtype, block));
      corner += by.kind.count;
    }
    rows += of.kind.count * width;
  }
  return blocks;
}

}  // namespace pullback::kernels::detail
