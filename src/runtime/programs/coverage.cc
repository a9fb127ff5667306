#include "runtime/programs/coverage.h"

#include <algorithm>
#include <set>

namespace pullback::runtime {

Coverage::Coverage(const compiler::Access& access, const compiler::Task& task) : always_runs_(access.arms.empty()) {
  std::set<int32_t> loop_indices;
  for (const compiler::Value index : task.body.arguments) loop_indices.insert(index.id);
  const auto definitions = find_definitions(task);
  const auto is_leaf = [&](compiler::Value value) {
    return definitions.at(value) != nullptr && definitions.at(value)->op <= compiler::Op::Param;
  };
  for (const compiler::Instruction* loop : access.loops) {
    const compiler::Block& body = loop->regions[0];
    always_runs_ = always_runs_ && is_leaf(loop->operands[0]) && is_leaf(loop->operands[1]) && is_leaf(body.yields[0]);
    loop_indices.insert(body.arguments[0].id);
  }
  for (size_t axis = 0; axis < access.indices.size(); ++axis) {
    const auto& terms = access.indices[axis].terms;
    const auto varies = [&](const auto& term) { return !is_leaf(compiler::Value{term.first}); };
    if (std::ranges::count_if(terms, varies) != 1) continue;
    const auto [atom, factor] = *std::ranges::find_if(terms, varies);
    if (factor == 1 && loop_indices.erase(atom) != 0) stepping_axes_ |= 1U << axis;
  }
}

bool Coverage::fills(const Box& box) const {
  for (int axis = 0; axis < box.rank; ++axis) {
    if (box.sides[axis].end - box.sides[axis].begin != 1 && (stepping_axes_ >> axis & 1) == 0) return false;
  }
  return always_runs_;
}

}  // namespace pullback::runtime
