#pragma once

#include <vector>

#include "compiler/autodiff/reverse.h"
#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// A forward task in the form that a tape runs.
struct TapedTask {
  Task task;
  bool same_as_plain = true;
  /// The reverse under the rules that read most. Any other reverse of `task` reads a part of what this one does.
  Task widest_reverse;
};

/// What a reverse cannot read again: loads from an element that the iteration may write afterwards, from a gradient or
/// from borrowed memory, and the results of atomics.
std::vector<Value> find_unrepeatable(const Signature& signature, const Task& task);

/// Makes `task` keep those of `values` that its reverse looks at, and drops the others from `values`.
TapedTask keep_needed(const Signature& signature, const Task& task, std::vector<Value>& values);

/// Makes a lowered task keep the values that its reverse needs and cannot read again.
TapedTask prepare_for_tape(const Signature& signature, const Task& plain);

}  // namespace pullback::compiler
