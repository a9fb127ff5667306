#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// A computation that is no kernel but records on the same tape, such as an operator. It reads all of its inputs and
/// overwrites all of its outputs, and no field is both.
struct Operation {
  std::string name;
  std::vector<std::shared_ptr<Field>> inputs;
  std::vector<std::shared_ptr<Field>> outputs;
  /// May be run again for a checkpoint, and must then give the same bits.
  std::function<void()> forward;
  /// Adds to the gradients of those inputs that have one, given the outputs'. Inputs hold what `forward` saw. The tape
  /// itself zeroes the outputs' gradients if that is needed.
  std::function<void()> backward;
  compiler::SourcePosition position;
};

}  // namespace pullback::runtime
