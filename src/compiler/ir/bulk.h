#pragma once

#include <cstdint>

namespace pullback::compiler {

/// What the runtime does to memory outside kernels. Each applies to all the elements `a` of a region, and to their
/// counterparts `b` somewhere else.
enum class BulkOp : uint8_t {
  Fill,     ///< `a = value`.
  Save,     ///< `b = a`.
  Restore,  ///< `a = b`. Borrowed memory may be read-only, so it is not written where that would change nothing.
  Swap,
  Drain,  ///< `a += b`, and `b = 0`.
  // For these two `a` is a gradient, `b` its shadow, and `value` is `kReadMark`.
  Retire,  ///< What the reverse of a store does under `StoreRule::Shadow`.
  Reveal,  ///< Unless `b` is the mark, it is added to `a` and becomes the mark.
};

}  // namespace pullback::compiler
