#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// An `I32` value as a constant plus multiples of *atoms*, the values that are no such sum. Exact modulo 2^32.
struct Affine {
  uint32_t constant = 0;
  std::map<int32_t, uint32_t> terms;  ///< The factor of each atom, by its id. Never zero.

  uint32_t factor(int32_t atom) const { return terms.contains(atom) ? terms.at(atom) : 0; }
  void add(const Affine& other, uint32_t times);
  bool operator==(const Affine&) const = default;
};

/// The affine form of each `I32` value of a task, and how often each value can change.
class AffineForms {
 public:
  /// `level` of a value that is the same in all iterations of the task.
  static constexpr int kInvariant = -1;

  explicit AffineForms(const Task& task);

  Affine of(Value value) const;
  /// The number of loops around a value's definition, or `kInvariant`.
  int level(Value value) const { return levels_.at(value); }
  /// The highest level among the atoms.
  int level(const Affine& form) const;

 private:
  void visit(const Block& block, int level, const std::set<Place>& written);
  std::optional<Affine> combine(const Instruction& instruction) const;

  ValueMap<std::optional<Affine>> forms_;
  ValueMap<int> levels_;
};

}  // namespace pullback::compiler
