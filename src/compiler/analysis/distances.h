#pragma once

#include <array>
#include <optional>
#include <vector>

#include "compiler/analysis/sources.h"

namespace pullback::compiler {

/// From an iteration that touches an element through one access to an iteration that touches it through another.
struct Distance {
  /// By axis of the task. Nothing where it may be anything.
  std::array<std::optional<int64_t>, kMaxAxes> steps;
  /// Whether any two iterations that are so far apart have the same indices.
  bool is_exact = true;

  /// The axes along which the two may differ.
  Sources axes(size_t rank) const;
  /// Whether the second may come after the first in the order of the loop.
  bool may_be_forwards(size_t rank) const;
};

/// Works out distances where two accesses have the same indices but for constants. It also uses the conditions that
/// both are under, if those fix an index or a remainder, as `(i + j) % 2 == colour` does.
class Distances {
 public:
  Distances(const Task& task, const Dependences& dependences);

  /// Nothing if no two iterations can touch one element, the first through `a` and the second through `b`.
  std::optional<Distance> between(const Access& a, const Access& b) const;

 private:
  /// A condition under which `sum`, or its remainder by a `modulus`, is the same in all iterations.
  struct Fact {
    int32_t condition;
    bool holds;
    Affine sum;
    int64_t modulus = 0;
  };

  std::optional<size_t> axis_of(int32_t atom) const;
  bool is_regular(const Affine& sum) const;
  bool solve(const Affine& sum, int64_t change, Distance& distance) const;
  bool allows(const Fact& fact, const Distance& distance) const;
  std::vector<Fact> facts_around(const Access& access) const;
  void add_facts(Value condition, bool holds, int depth, std::vector<Fact>& facts) const;

  const Task& task_;
  const Dependences& dependences_;
  AffineForms forms_;
  ValueMap<const Instruction*> definitions_;
};

}  // namespace pullback::compiler
