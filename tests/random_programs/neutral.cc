#include <algorithm>

#include "nodes.h"

namespace pullback::random_programs {
namespace {

// Whether evaluating it once more changes nothing.
bool is_repeatable(const Node& node) {
  return node.kind != Kind::Random && node.kind != Kind::Exchange && node.kind != Kind::Call &&
         std::ranges::all_of(node.children, is_repeatable);
}

// Zero, with a derivative that is infinite on the way.
Node singular_zero(const Node& value, Dice& dice) {
  const Node nothing = apply(Op::Sub, {value, value});
  if (dice.chance(50)) return apply(Op::Mul, {real(0), apply(Op::Sqrt, {nothing})});
  return apply(Op::NormRoot, {apply(Op::Mul, {nothing, nothing})});
}

void disguise(Node& value, Dice& dice) {
  const Node never = apply(Op::Lt, {leaf(Kind::Parameter, Sort::Whole), whole(0)});
  const int way = dice.below(is_repeatable(value) ? 4 : 2);
  if (way == 0) value = {Kind::Call, Sort::Real, {statement(Kind::Block, {statement(Kind::Return, {value})}), real(1)}};
  if (way == 1) value = apply(Op::Mul, {apply(Op::Add, {value, real(0)}), real(1)});
  if (way == 2) value = apply(Op::Add, {value, singular_zero(value, dice)});
  if (way == 3) value = {Kind::Select, Sort::Real, {never, apply(Op::Div, {value, real(0)}), value}};
}

void add_to(Node& node, Dice& dice) {
  for (Node& child : node.children) {
    if (child.sort == Sort::Statement) add_to(child, dice);
  }
  const bool assigns = node.kind == Kind::Assign || node.kind == Kind::Update;
  if (!assigns || node.children[1].sort != Sort::Real || node.children[1].kind == Kind::Fixed || !dice.chance(40))
    return;
  if (node.kind == Kind::Update && node.op == Op::Add && is_repeatable(node) && dice.chance(60)) {
    const Node zero = dice.chance(25)   ? real(0)
                      : dice.chance(50) ? apply(Op::Mul, {node.children[1], real(0)})
                                        : singular_zero(node.children[1], dice);
    node = statement(Kind::Block, {statement(Kind::Update, {node.children[0], zero}), node});
  } else {
    disguise(node.children[1], dice);
  }
}

}  // namespace

Program add_neutral_code(Program program, uint64_t seed) {
  Dice dice(~seed);
  for (Node& kernel : program.kernels) add_to(kernel, dice);
  return program;
}

}  // namespace pullback::random_programs
