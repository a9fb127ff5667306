#include <algorithm>

#include "core/rounding.h"
#include "nodes.h"

namespace pullback::random_programs {
namespace {

using NodeKind = compiler::Node::Kind;

std::vector<LevelSpec> draw_tree(Dice& dice, std::vector<int64_t> rest) {
  std::vector<LevelSpec> tree;
  if (dice.chance(25)) {
    tree.push_back({NodeKind::Dynamic, std::vector<int64_t>(rest.size())});
    const int axis = dice.below(std::ssize(rest));
    std::swap(tree.back().lengths[axis], rest[axis]);
    if (rest.size() == 1) return tree;
  }
  for (int count = dice.below(3); count > 0; --count) {
    tree.insert(tree.begin(), {dice.pick({NodeKind::Dense, NodeKind::Dense, NodeKind::Bitmasked, NodeKind::Pointer})});
    for (int64_t& extent : rest) {
      tree.front().lengths.push_back(extent == 0 ? 0 : dice.between(1, 4));
      if (extent != 0) extent = divide_up(extent, tree.front().lengths.back());
    }
  }
  const bool is_sparse = std::ranges::count(tree, NodeKind::Dense, &LevelSpec::kind) != std::ssize(tree);
  const NodeKind top = is_sparse && dice.chance(30) ? NodeKind::Dense : NodeKind::Pointer;
  // So many blocks take more than one level of a page table.
  if (top == NodeKind::Pointer && rest[0] != 0 && dice.chance(30)) rest[0] = 1 << 20;
  tree.insert(tree.begin(), {top, rest});
  return tree;
}

}  // namespace

Program make_sparse(Program program, uint64_t seed) {
  // An index that leaves a sparse field's axis means no other element.
  if (program.leaves_range) return program;
  Dice dice(seed);
  for (FieldSpec& field : program.fields) {
    if (field.shape.empty() || dice.chance(20)) continue;
    field.tree = draw_tree(dice, field.shape);
    const auto size = std::ssize(field.initial);
    const int64_t begin = dice.chance(30) ? 0 : dice.below(size);
    const int64_t end = dice.chance(50) ? size : begin + dice.below(size - begin);
    std::fill(field.initial.begin() + begin, field.initial.begin() + end, 0);
  }
  return program;
}

}  // namespace pullback::random_programs
