// What passes share that compute a second value beside each of a task's own, as forward mode does.
#pragma once

#include <functional>
#include <vector>

#include "compiler/ir/emitter.h"

namespace pullback::compiler {

struct Companions {
  ValueMap<bool> exists;
  /// What stands in for a value that has none.
  Value (*otherwise)(Emitter&, Value) = [](Emitter& emitter, Value value) { return emitter.number(value.type, 0); };
  ValueMap<Variable> holders;

  Value of(Emitter& emitter, Value value) const {
    return exists.at(value) ? emitter.get(holders.at(value)) : otherwise(emitter, value);
  }
  void define(Emitter& emitter, Value value, Value companion) { holders[value] = emitter.declare(companion); }
};

/// Defines the tangent of an arithmetic instruction's result. Its rule sees each value as `primal` gives it.
void add_tangent(Emitter& emitter, const Instruction& instruction, Companions& tangents,
                 const std::function<Value(Value)>& primal);

/// Appends a branch or a loop, and passes companions into and out of it. `extend` rewrites each of its regions.
void carry_through(Emitter& emitter, Instruction& owner, const std::vector<Companions*>& kinds,
                   const std::function<void(Block&)>& extend);

}  // namespace pullback::compiler
