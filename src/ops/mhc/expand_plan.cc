#include <utility>

#include "ops/mhc/layout.h"
#include "pullback/mhc.h"

namespace pullback {
namespace {

// `pass` takes the fold, the addresses and a range of tokens.
template <class Pass>
Plan finish(Planner& planner, const Operand& streams, const Operand& row, Pass pass) {
  const mhc::Layout layout(planner, streams);
  layout.check_row(row);
  if (!planner.has_work()) return planner.finish();
  const Schedule schedule(layout.tokens(), planner.total_bytes() / layout.tokens());
  return planner.finish([=, fold = layout.fold(row)](Addresses addresses, std::byte* /*workspace*/) {
    schedule.run([&](int64_t first, int64_t last, int /*worker*/) { pass(fold, addresses, first, last); });
  });
}

}  // namespace

Plan plan_mhc_expand(const MhcExpandArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_expand", spelling);
  const Operand& x = planner.input("x", arguments.x);
  const Operand& y = planner.output("y", arguments.y);
  require_float(planner, x);
  return finish(planner, y, x, [](const mhc::Fold& fold, Addresses addresses, int64_t first, int64_t last) {
    fold.spread(addresses, first, last);
  });
}

Plan plan_mhc_expand_backward(const MhcExpandBackwardArguments& arguments, const Spelling& spelling) {
  Planner planner("mhc_expand_backward", spelling);
  const Operand& grad_y = planner.input("grad_y", arguments.grad_y);
  const Operand& grad_x = planner.output("grad_x", arguments.grad_x);
  return finish(planner, grad_y, grad_x, [](const mhc::Fold& fold, Addresses addresses, int64_t first, int64_t last) {
    fold.sum(addresses, first, last, nullptr, 1, fold.count);
  });
}

}  // namespace pullback
