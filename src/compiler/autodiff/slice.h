// What a task computes from the results of its decompositions, as a function that can be emitted again for others.
#pragma once

#include <set>
#include <span>

#include "compiler/autodiff/downstream.h"
#include "compiler/library/algebra.h"

namespace pullback::compiler {

/// A number in `f64`, and a bound on its rounding error in units of epsilon. The bound is empty unless asked for.
struct Sample {
  library::Number value;
  library::Number noise;
};

/// A decomposition of another matrix, which stands in for one of the task's.
struct StandIn {
  library::Matrix shift;  ///< From the task's matrix to this one.
  std::vector<Sample> results;
};

/// The part of a `Downstream` that some of its values, the *outlets*, are computed from.
class Slice {
 public:
  /// `holders` has the values that were made in branches which have ended.
  Slice(const Downstream& downstream, const ValueMap<Variable>& holders, const ValueMap<bool>& varied,
        std::vector<Value> outlets);

  const std::vector<Value>& outlets() const { return outlets_; }
  /// The marks of its decompositions.
  const std::vector<Value>& marks() const { return marks_; }
  Roles roles(size_t mark, size_t outlet) const { return downstream_.roles(marks_[mark], outlets_[outlet]); }
  /// Whether it reads a varied value that is neither a factor nor an entry of a decomposed matrix.
  bool has_other_inputs() const { return !other_inputs_.empty(); }

  /// Emits the outlets as they would be with a stand-in for each mark, if every branch, minimum and
  /// absolute value chose as it did. If the results have noise, so do the outlets, and they have no derivatives.
  /// Each of the other inputs changes by a part of its own, of about `nudge`.
  std::vector<Sample> evaluate(Emitter& emitter, std::span<const StandIn> stand_ins, double nudge = 0) const;

 private:
  const Downstream& downstream_;
  const ValueMap<Variable>& holders_;
  std::vector<Value> outlets_;
  std::vector<Value> marks_;
  std::set<int32_t> other_inputs_;
  std::vector<const Instruction*> factors_;
  std::vector<const Instruction*> instructions_;  // In order. Those in their regions are not listed.
};

}  // namespace pullback::compiler
