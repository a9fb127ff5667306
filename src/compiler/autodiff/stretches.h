// Going back through a loop's trips without saving what each one carried.
//
// The trips are cut into at most 64 *stretches*, each of those again, and so on down to single trips. A level saves
// what is carried into each of its stretches, and then takes them last first. No level runs its last stretch just to
// get past it, so a loop of up to 64 trips is replayed once.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "compiler/ir/emitter.h"

namespace pullback::compiler {

/// Emits the trips of one loop, given the index and what is carried in.
struct Trips {
  /// Has no effect, and gives what is carried out.
  std::function<std::vector<Value>(Value index, std::span<const Value> carried)> advance;
  std::function<void(Value index, std::span<const Value> carried)> visit;
  /// For the `immediate` of a `Push` and its `Pop`.
  std::function<uint64_t()> new_key;
};

/// Those that may have more trips than one level saves, by their index.
ValueMap<bool> find_long_loops(const Task& task);

/// Emits a visit to each trip from `stop - 1` down to `begin`.
void visit_backwards(Emitter& emitter, Value begin, Value stop, std::span<const Value> initial, const Trips& trips);

}  // namespace pullback::compiler
