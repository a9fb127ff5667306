#pragma once

#include "compiler/analysis/ranges.h"
#include "compiler/ir/emitter.h"

namespace pullback::compiler {

/// Emits the tokens (`ir/faults.h`) of the operations in a kernel's one task that can go wrong.
class FaultTokens {
 public:
  FaultTokens(Signature& signature, const Task& task);
  FaultTokens(const FaultTokens&) = delete;
  FaultTokens& operator=(const FaultTokens&) = delete;

  /// Whether it is a load or a `Doubt` whose token is not plainly zero.
  bool may_fault(const Instruction& instruction) const;
  /// For one that may fault.
  Value emit(Emitter& emitter, const Instruction& instruction);
  /// For the arithmetic that leads to a loop's bound, which must not wrap. Empty if it cannot.
  Value emit_for_bound(Emitter& emitter, Value bound);

 private:
  bool may_leave(const Instruction& load, int axis) const;
  Value emit_for_load(Emitter& emitter, const Instruction& load);
  Value emit_for_doubt(Emitter& emitter, const Instruction& doubt) const;
  Value has_wrapped(Emitter& emitter, Value value, int& budget) const;

  Signature& signature_;
  Task outline_;  ///< The task, in the form that the analysis of ranges knows.
  IndexRanges ranges_{outline_};
  ValueMap<const Instruction*> definitions_ = find_definitions(outline_);
};

}  // namespace pullback::compiler
