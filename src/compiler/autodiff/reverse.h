#pragma once

#include <limits>
#include <span>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// What the reverse of a store does with the element's gradient once it has read it. Chosen for each buffer.
enum class StoreRule : uint8_t {
  Leave,   ///< Nothing: right when no store to the buffer follows another access to its element.
  Zero,    ///< Zeroes it, so that it ends as the gradient by the value on entry.
  Shadow,  ///< Zeroes it, and notes it in the shadow plane if the stored value was read.
};

/// Under `StoreRule::Shadow`, the reverse of a load puts this in the shadow plane, where the reverse of the store that
/// it read from finds it. After the sweep an element's shadow is this if its value on entry was read, and otherwise
/// the gradient by the first value that was. As a gradient it could not be told from zero anyway.
constexpr double kReadMark = -std::numeric_limits<float>::min();

/// Where the reverse of a loop that may be long gets what the loop carried at each trip.
enum class LongLoops : uint8_t {
  Saved,       ///< From the stack, which grows with the trips.
  Recomputed,  ///< From a few hundred checkpoints on the stack, by one more replay for each factor of 64 in the trips.
};

/// The task that carries gradients back through `taped`, which comes from `prepare_for_tape`. It must run on memory as
/// `taped` left it. `rules` has an entry for each buffer.
Task reverse(const Signature& signature, Task taped, std::span<const StoreRule> rules,
             LongLoops long_loops = LongLoops::Saved);

}  // namespace pullback::compiler
