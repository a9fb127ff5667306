#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// Which results of one decomposition a value has a derivative by.
struct Roles {
  uint8_t indices = 0;  ///< Bit k stands for the value and the columns numbered k.
  bool left = false;    ///< Some column of `u`.
  bool right = false;

  bool has(int index) const { return (indices >> index & 1) != 0; }
  bool has_vectors() const { return left || right; }
  bool operator==(const Roles&) const = default;
};

/// The values that have a derivative by the results of some decompositions. They end where they are written, where they
/// enter another decomposition, and where a *sealed* loop carries them: one that cannot be run a second time.
class Downstream {
 public:
  /// `is_source` holds for the results of those `Decomposed` marks that count.
  Downstream(const Task& task, const ValueMap<bool>& is_source);

  bool contains(Value value) const { return contains_.at(value); }
  bool has_result_of(const Instruction& instruction) const;
  bool is_sealed(const Instruction& loop) const { return sealed_.contains(&loop); }
  bool is_constant(Value value) const { return definitions_.at(value) != nullptr && definition(value).op == Op::Const; }
  /// A graft onto zero, by which a decomposition that is already expanded takes its matrix.
  bool is_variation(const Instruction& instruction) const;
  Roles roles(Value mark, Value value) const;

  const Instruction& definition(Value value) const { return *definitions_.at(value); }
  /// Rises through the task.
  int place_of(const Instruction& instruction) const { return places_.at(instruction.result()); }

 private:
  void spread(const ValueMap<std::vector<Value>>& dependents, const Instruction& factor);

  ValueMap<const Instruction*> definitions_;
  ValueMap<int> places_;
  ValueMap<bool> contains_;
  std::unordered_set<const Instruction*> sealed_;
  std::map<int32_t, std::unordered_map<int32_t, Roles>> roles_;  // By mark, and then by value.
};

}  // namespace pullback::compiler
