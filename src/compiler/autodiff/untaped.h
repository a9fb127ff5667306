// The reverse of a kernel without a tape reads fields as they are, and repeats no write to one. That is exact unless
// the kernel changes an element after reading it and the reverse needs what was read. Locals that cross tasks are gone
// by then, so a *rehearsal* works them out again.
#pragma once

#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

struct UntapedTask {
  Task forward;    ///< What the accesses of a `Hazard` are numbered by. It is not run.
  Task rehearsal;  ///< Writes only locals. Empty if nothing needs them.
  Task reverse;    ///< Runs on the locals as the rehearsal left them, and zeroes the gradients of stored elements.
};

/// A load whose value is needed, and a write that destroys it if the two touch the same element.
struct Hazard {
  size_t reading_task;
  int load;
  size_t writing_task;
  int write;
};

struct UntapedReverse {
  std::vector<UntapedTask> tasks;
  std::vector<Hazard> hazards;  ///< Those that only a launch's arguments can settle.
};

/// Throws `GradientError` if the reverse of the lowered `kernel` provably needs a value that memory no longer has.
UntapedReverse reverse_without_tape(const Kernel& kernel);

/// The same error, for a hazard that has come true.
[[noreturn]] void refuse_lost_value(const Signature& signature, const Instruction& write);

}  // namespace pullback::compiler
