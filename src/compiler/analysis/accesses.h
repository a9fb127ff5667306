#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "compiler/analysis/affine.h"
#include "compiler/analysis/ranges.h"
#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// One load, store or atomic of a task.
struct Access {
  int number;  ///< In program order.
  const Instruction* instruction;
  const Block* block;
  std::vector<Affine> indices;
  std::vector<const Instruction*> loops;                    ///< Around it, outermost first.
  std::vector<std::pair<const Instruction*, size_t>> arms;  ///< Likewise the branches, with the arm that holds it.

  Place place() const { return instruction->place; }
  bool writes() const { return instruction->op != Op::Load; }
  /// Such accesses can happen in any order.
  bool only_adds() const {
    return instruction->op == Op::Atomic && instruction->combine == Op::Add && instruction->results.empty();
  }
};

/// A task's accesses, and which of them can touch the same element. The task must stay as it is meanwhile.
///
/// The answers assume that each index stays on its own axis. The rare access that does not, a *stray*, is reported to
/// the launch as it happens, which is where it is dealt with.
class Accesses {
 public:
  explicit Accesses(const Task& task);

  const std::vector<Access>& all() const { return accesses_; }
  const IndexRanges& ranges() const { return ranges_; }
  const Access& of(const Instruction& instruction) const { return accesses_[numbers_.at(&instruction)]; }
  /// The numbers of the accesses to `place`.
  const std::vector<int>& to(Place place) const { return by_place_.at(place); }

  /// Whether it touches one element in all iterations and trips.
  bool is_invariant(const Access& access) const;
  /// Within one iteration, and within one trip of each of the outer `fixed_loops` loops around both.
  bool may_alias(const Access& a, const Access& b, size_t fixed_loops = 0) const;
  /// Whether, within one iteration, `later` can touch an element after `earlier` did.
  bool may_follow(const Access& earlier, const Access& later) const;
  /// Whether two different iterations can touch one element, one through `a` and the other through `b`.
  bool may_meet(const Access& a, const Access& b) const;

 private:
  void collect(const Block& block, Access& surroundings);
  bool differ(const Access& a, const Access& b, int level) const;
  Interval remainder(const Affine& form, const Affine& other, Value index) const;
  bool same_element_pins(const Access& a, const Access& b, Value index) const;

  const Task& task_;
  AffineForms forms_;
  IndexRanges ranges_;
  std::vector<Access> accesses_;
  std::unordered_map<const Instruction*, int> numbers_;
  std::map<Place, std::vector<int>> by_place_;
};

}  // namespace pullback::compiler
