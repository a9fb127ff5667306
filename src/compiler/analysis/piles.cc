#include "compiler/analysis/piles.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "compiler/analysis/stencils.h"

namespace pullback::compiler {
namespace {

double trips_of(const Task::Axis& axis) {
  const bool is_known = axis.begin.kind == Bound::Kind::Constant && axis.end.kind == Bound::Kind::Constant;
  return is_known ? static_cast<double>(axis.end.value) - axis.begin.value : HUGE_VAL;
}

// An index that follows from loops alone tells apart the trips of the longest of them.
double count_terms(const AnalysedTask& task, const Access& access, const AffineForms& forms,
                   const ValueMap<const Instruction*>& definitions) {
  std::map<int32_t, double> trips;  // By the id of a loop's index.
  for (size_t axis = 0; axis < task.task.axes.size(); ++axis) {
    trips[task.task.body.arguments[axis].id] =
        task.sharing[access.number] == Sharing::Owned ? 1 : trips_of(task.task.axes[axis]);
  }
  for (const Instruction* loop : access.loops)
    trips[loop->regions[0].arguments[0].id] = trips_of(*loop, definitions).value_or(HUGE_VAL);
  for (const Affine& index : access.indices) {
    double* longest = nullptr;
    bool is_regular = true;
    for (const auto& [atom, factor] : index.terms) {
      const auto found = trips.find(atom);
      if (found == trips.end()) {
        is_regular = is_regular && forms.level(Value{atom}) == AffineForms::kInvariant;
      } else if (longest == nullptr || *longest < found->second) {
        longest = &found->second;
      }
    }
    if (is_regular && longest != nullptr) *longest = 1;
  }
  double terms = 1;
  for (const auto& [index, count] : trips) terms *= std::max(count, 1.0);
  return terms;
}

// Nothing if there are too many, or if one is bound to touch the same elements.
std::optional<std::vector<const Access*>> find_observers(const AnalysedTask& task, const Access& addition) {
  const Accesses& accesses = task.accesses;
  std::vector<const Access*> observers;
  const auto is_hopeless = [&](const Access& other) {
    const bool sees_other_iterations = task.task.ordered || other.instruction->op == Op::Atomic;
    if (!accesses.may_follow(addition, other) && !(sees_other_iterations && accesses.may_meet(addition, other)))
      return false;
    observers.push_back(&other);
    return other.indices == addition.indices;
  };
  if (accesses.any_rival(addition, Within::Task, kAllButAdditions, is_hopeless)) return std::nullopt;
  return observers;
}

}  // namespace

std::map<int, Pile> find_piles(const AnalysedTask& task) {
  const auto adds_floats = [&](const Access& access) {
    return access.only_adds() && task.type_of(access) == Type::F32;
  };
  std::map<int, Pile> piles;
  if (std::ranges::none_of(task.accesses.all(), adds_floats)) return piles;
  const Stencils stencils(task);
  const AffineForms forms(task.task);
  const ValueMap<const Instruction*> definitions = find_definitions(task.task);
  for (const Access& access : task.accesses.all()) {
    if (!adds_floats(access) || count_terms(task, access, forms, definitions) <= Pile::kTermsPerSpill) continue;
    const std::optional<std::vector<const Access*>> observers = find_observers(task, access);
    if (!observers) continue;
    Pile& pile = piles[stencils.of(access).last->number];
    pile.additions.push_back(&access);
    pile.observers.insert(pile.observers.end(), observers->begin(), observers->end());
  }
  return piles;
}

}  // namespace pullback::compiler
