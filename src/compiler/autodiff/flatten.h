// Only values are differentiated. So before a derivative is differentiated again, all that it keeps elsewhere moves
// into ordinary buffers: gradients and duals, locals, kept values and the stack.
#pragma once

#include <optional>
#include <vector>

#include "compiler/ir/ir.h"

namespace pullback::compiler {

/// What a new buffer stands for.
struct FlatPlane {
  int buffer;
  Plane plane;

  auto operator<=>(const FlatPlane&) const = default;
};

/// Gives each derivative that the kernel touches a buffer of its own, after the others and in the order of the result.
std::vector<FlatPlane> flatten_planes(Kernel& kernel);

/// Makes fields of the locals. A loop's bound that is one of them must still lie where a launch's locals do.
void expose_locals(Signature& signature);

/// A buffer that holds kept values or the stack, of one type. Its axes are the slots and then those of the task.
struct Spill {
  int buffer;
  bool is_stack;
};

/// Any task, as a kernel like those that front ends make. The buffers of the planes come before those of the spills.
struct FlatTask {
  Kernel kernel;
  std::vector<FlatPlane> planes;
  int first_bound = 0;  ///< From this parameter on: the begin and the end of each axis.
  std::vector<Spill> spills;

  /// How many slots the spills that it writes need, unless there is a `count`.
  int slots = 0;
  /// Finds that number for one launch, in a last buffer.
  std::optional<Kernel> count;
  bool count_writes = false;  ///< It has to make the task's own writes too.
};

FlatTask flatten_task(const Signature& signature, Task task);

}  // namespace pullback::compiler
