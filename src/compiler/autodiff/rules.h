#pragma once

#include <functional>
#include <span>

#include "compiler/ir/emitter.h"

namespace pullback::compiler {

/// A value with operators that emit instructions, so that a rule reads as its formula.
struct Term {
  Emitter* emitter;
  Value value;
};

/// What a rule sees of one instruction. The forward values are fetched on demand, so a rule that does not ask for one
/// does not keep it alive.
struct Site {
  Term seed;       ///< The result's adjoint, or the operand's tangent.
  size_t operand;  ///< Which operand to differentiate by.
  bool is_forward = false;
  std::function<Term(size_t)> input;
  std::function<Term()> output;
};

/// A scalar derivative is its own transpose, so one rule serves reverse and forward mode.
struct Rule {
  Op op;
  /// The seed times the partial derivative, and exactly zero if the seed is.
  Term (*apply)(const Site&);
  /// Where the tests compare the rule with finite differences.
  double test_low = -2;
  double test_high = 2;
};

std::span<const Rule> all_rules();

/// Null for an op whose derivative is zero.
const Rule* find_rule(Op op);

}  // namespace pullback::compiler
