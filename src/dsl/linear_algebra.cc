#include "pullback/kernels/linear_algebra.h"

#include "compiler/library/decompositions.h"
#include "dsl/trace.h"

namespace pullback::kernels::detail {

namespace library = compiler::library;

std::array<Local, 3> decompose(Decompose how, DType dtype, Operand matrix, Where where) {
  constexpr library::Decompose kMethods[] = {library::Decompose::Svd, library::Decompose::Polar,
                                             library::Decompose::SymEig, library::Decompose::Eig};
  Trace& trace = Trace::at(where);
  const std::vector<Values> results =
      library::decompose(trace.builder(), kMethods[static_cast<int>(how)], trace.read(matrix), type_of(dtype));
  std::array<Local, 3> locals;
  for (size_t k = 0; k < results.size(); ++k) locals[k] = trace.hold(dtype, results[k]);
  return locals;
}

Local solve(DType dtype, Operand matrix, Operand right, Where where) {
  Trace& trace = Trace::at(where);
  const Values entries = trace.read(matrix);
  return trace.hold(dtype, library::solve(trace.builder(), entries, trace.read(right), type_of(dtype)));
}

}  // namespace pullback::kernels::detail
