#include "compiler/analysis/distances.h"

#include <algorithm>
#include <bit>

namespace pullback::compiler {
namespace {

// How far into the `and`s and `not`s of a condition facts are looked for.
constexpr int kMaxDepth = 6;

int64_t as_signed(uint32_t bits) { return static_cast<int32_t>(bits); }

}  // namespace

Sources Distance::axes(size_t rank) const {
  Sources differing = 0;
  for (size_t axis = 0; axis < rank; ++axis) {
    if (steps[axis] != 0) differing |= 1 << axis;
  }
  return differing;
}

bool Distance::may_be_forwards(size_t rank) const {
  for (const std::optional<int64_t> step : std::span(steps).first(rank)) {
    if (step != 0) return step.value_or(1) > 0;
  }
  return false;
}

Distances::Distances(const Task& task, const Dependences& dependences)
    : task_(task), dependences_(dependences), forms_(task), definitions_(find_definitions(task)) {}

std::optional<size_t> Distances::axis_of(int32_t atom) const {
  const auto found = std::ranges::find(task_.body.arguments, atom, &Value::id);
  if (found == task_.body.arguments.end()) return std::nullopt;
  return found - task_.body.arguments.begin();
}

// Whether only the task's own indices in it differ between iterations.
bool Distances::is_regular(const Affine& sum) const {
  return std::ranges::all_of(sum.terms, [&](const auto& term) {
    return axis_of(term.first) || forms_.level(Value{term.first}) == AffineForms::kInvariant;
  });
}

// Takes in that a regular sum is greater by `change` in the second iteration. Gives false if it cannot be.
bool Distances::solve(const Affine& sum, int64_t change, Distance& distance) const {
  std::vector<std::pair<size_t, int64_t>> unknown;  // Axes, with their factors.
  for (const auto& [atom, factor] : sum.terms) {
    const std::optional<size_t> axis = axis_of(atom);
    if (!axis) continue;
    if (const std::optional<int64_t> step = distance.steps[*axis]) {
      change = as_signed(static_cast<uint32_t>(change) - factor * static_cast<uint32_t>(*step));
    } else {
      unknown.emplace_back(*axis, as_signed(factor));
    }
  }
  if (unknown.empty()) return change == 0;
  if (unknown.size() > 1) {
    distance.is_exact = false;
    return true;
  }
  const auto [axis, factor] = unknown.front();
  distance.steps[axis] = change / factor;
  return change % factor == 0;
}

bool Distances::allows(const Fact& fact, const Distance& distance) const {
  int64_t change = 0;
  for (const auto& [atom, factor] : fact.sum.terms) {
    const std::optional<size_t> axis = axis_of(atom);
    if (!axis) continue;
    const std::optional<int64_t> step = distance.steps[*axis];
    if (!step) return true;
    change = (change + as_signed(factor) * *step) % fact.modulus;
  }
  return change == 0;
}

void Distances::add_facts(Value condition, bool holds, int depth, std::vector<Fact>& facts) const {
  const Instruction* test = definitions_.at(condition);
  if (test == nullptr || !is_arithmetic(test->op) || depth > kMaxDepth) return;
  if (test->op == Op::Not) return add_facts(test->operands[0], !holds, depth + 1, facts);
  if (test->op == (holds ? Op::And : Op::Or)) {
    for (const Value part : test->operands) add_facts(part, holds, depth + 1, facts);
    return;
  }
  if ((test->op != Op::Eq && test->op != Op::Ne && test->op != Op::Cast) || test->operands[0].type != Type::I32) return;
  const auto varies = [&](Value value) { return forms_.level(value) != AffineForms::kInvariant; };
  if (std::ranges::count_if(test->operands, varies) != 1) return;
  const Value compared = *std::ranges::find_if(test->operands, varies);

  Fact fact{condition.id, holds, forms_.of(compared)};
  if (const Instruction* remainder = definitions_.at(compared);
      remainder != nullptr && (remainder->op == Op::Mod || remainder->op == Op::And)) {
    const Affine by = forms_.of(remainder->operands[1]);
    fact.sum = forms_.of(remainder->operands[0]);
    fact.modulus = as_signed(by.constant) + (remainder->op == Op::And ? 1 : 0);
    if (!by.terms.empty() || fact.modulus <= 0) return;
    if (remainder->op == Op::And && !std::has_single_bit(static_cast<uint64_t>(fact.modulus))) return;
  }
  // To differ from zero leaves one remainder by two. To differ from an unknown value may leave both.
  const auto is_bit = [&](Value value) {
    return value == compared || forms_.of(value) == Affine{} || forms_.of(value) == Affine{1};
  };
  const bool is_equal = holds == (test->op == Op::Eq);
  const bool is_other_bit = fact.modulus == 2 && std::ranges::all_of(test->operands, is_bit);
  if ((is_equal || is_other_bit) && is_regular(fact.sum)) facts.push_back(std::move(fact));
}

std::vector<Distances::Fact> Distances::facts_around(const Access& access) const {
  std::vector<Fact> facts;
  for (const auto& [branch, arm] : access.arms) add_facts(branch->operands[0], arm == 0, 0, facts);
  return facts;
}

std::optional<Distance> Distances::between(const Access& a, const Access& b) const {
  Distance distance;
  for (size_t axis = 0; axis < a.indices.size(); ++axis) {
    const Affine& x = a.indices[axis];
    const Affine& y = b.indices[axis];
    if (x.terms == y.terms && is_regular(x)) {
      if (!solve(x, as_signed(x.constant - y.constant), distance)) return std::nullopt;
    } else if (x != y || (dependences_.of(a.instruction->operands[axis]) & kAllAxes) != 0) {
      distance.is_exact = false;
    }
  }
  std::vector<Fact> facts = facts_around(a);
  const std::vector<Fact> others = facts.empty() ? facts : facts_around(b);
  std::erase_if(facts, [&](const Fact& fact) {
    return std::ranges::none_of(
        others, [&](const Fact& other) { return other.condition == fact.condition && other.holds == fact.holds; });
  });
  for (const Fact& fact : facts) {
    if (!(fact.modulus == 0 ? solve(fact.sum, 0, distance) : allows(fact, distance))) return std::nullopt;
  }
  if (distance.axes(task_.axes.size()) == 0) return std::nullopt;
  return distance;
}

}  // namespace pullback::compiler
