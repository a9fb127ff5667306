#pragma once

#include <cstdint>

#include "compiler/analysis/accesses.h"

namespace pullback::compiler {

/// What a value may depend on besides constants and parameters, as bits. The low ones are the axes of the task.
using Sources = uint16_t;
constexpr Sources kAllAxes = (1 << kMaxAxes) - 1;
constexpr Sources kData = 1 << kMaxAxes;  ///< Memory, or random numbers.
constexpr Sources kOrder = kData << 1;    ///< The result of an atomic.

/// The sources of each value of a task, through operands, branches and loops.
class Dependences {
 public:
  Dependences(const Signature& signature, const Task& task, const Accesses& accesses);

  Sources of(Value value) const { return sources_.at(value); }
  /// Of which element an access touches.
  Sources of_address(const Access& access) const;
  /// Of whether, and how often, it happens.
  Sources of_control(const Access& access) const;

 private:
  ValueMap<Sources> sources_;
};

}  // namespace pullback::compiler
