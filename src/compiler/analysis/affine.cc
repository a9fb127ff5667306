#include "compiler/analysis/affine.h"

#include <algorithm>

namespace pullback::compiler {
namespace {

// Longer sums become atoms themselves, which keeps the analysis linear.
constexpr size_t kMaxTerms = 8;

}  // namespace

void Affine::add(const Affine& other, uint32_t times) {
  constant += other.constant * times;
  for (const auto& [atom, multiple] : other.terms) {
    terms[atom] += multiple * times;
    if (terms[atom] == 0) terms.erase(atom);
  }
}

AffineForms::AffineForms(const Task& task) {
  std::set<Place> written;
  walk(task.body, [&](const Instruction& instruction) {
    if (is_write(instruction.op)) written.insert(instruction.place);
  });
  visit(task.body, 0, written);
}

Affine AffineForms::of(Value value) const { return forms_.at(value).value_or(Affine{.terms = {{value.id, 1}}}); }

int AffineForms::level(const Affine& form) const {
  int highest = kInvariant;
  for (const auto& [atom, multiple] : form.terms) highest = std::max(highest, level(Value{atom}));
  return highest;
}

void AffineForms::visit(const Block& block, int level, const std::set<Place>& written) {
  for (const Value argument : block.arguments) levels_[argument] = level;
  for (const Instruction& instruction : block.instructions) {
    for (const Block& region : instruction.regions)
      visit(region, level + (instruction.op == Op::Loop ? 1 : 0), written);
    const bool repeats =
        is_pure(instruction.op) || (instruction.op == Op::Load && !written.contains(instruction.place));
    const bool invariant = repeats && std::ranges::all_of(instruction.operands, [&](Value operand) {
                             return levels_.at(operand) == kInvariant;
                           });
    for (const Value result : instruction.results) levels_[result] = invariant ? kInvariant : level;
    if (is_pure(instruction.op) && instruction.result().type == Type::I32) {
      std::optional<Affine> form = combine(instruction);
      if (form && form->terms.size() <= kMaxTerms) forms_[instruction.result()] = std::move(form);
    }
  }
}

std::optional<Affine> AffineForms::combine(const Instruction& instruction) const {
  constexpr uint32_t kMinusOne = ~uint32_t{0};
  Affine sum;
  switch (instruction.op) {
    case Op::Const: sum.constant = static_cast<uint32_t>(instruction.immediate); return sum;
    case Op::Neg: sum.add(of(instruction.operands[0]), kMinusOne); return sum;
    case Op::Add:
    case Op::Sub:
      sum = of(instruction.operands[0]);
      sum.add(of(instruction.operands[1]), instruction.op == Op::Add ? 1 : kMinusOne);
      return sum;
    case Op::Mul: {
      // `simplify` puts a constant factor second.
      const Affine factor = of(instruction.operands[1]);
      if (!factor.terms.empty()) return std::nullopt;
      sum.add(of(instruction.operands[0]), factor.constant);
      return sum;
    }
    default: return std::nullopt;
  }
}

}  // namespace pullback::compiler
