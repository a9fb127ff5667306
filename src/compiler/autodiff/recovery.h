// What a reverse without a tape does about *suspects*: loads of elements that the launch may go on to overwrite.
//
// The launch is rehearsed on copies of the fields concerned. A *survey* counts the writes that each element may get.
// In the next pass a suspect finds its value in one of three ways, or else that is *lost*:
//
// - If no write to the element is still to come, memory has it.
// - If the launch has stored a value there that is not lost, the copy has it.
// - If it is an integer that the launch only adds to, the additions still to come are taken off.
//
// Each value has a *cause*, which is zero unless it follows from a lost one. Both arms of a branch on such a value are
// run, since either may have been. A loop whose length is lost runs one *wild* trip, which stands for any number. A
// write to a lost address is *blind*, and is left out. Wherever a derivative needs a value that may be lost, a `Lost`
// raises the alarm if an adjoint other than zero arrives.
#pragma once

#include <optional>
#include <vector>

#include "compiler/autodiff/work_buffers.h"

namespace pullback::compiler {

/// Why a value is lost. A cause is the position of one of these in a list, plus one.
struct Loss {
  enum class Kind : uint8_t {
    Overwritten,
    Order,  ///< The result of an atomic, which depends on the order in which threads came.
    Random,
  };

  Kind kind;
  int buffer;
  int32_t position;

  bool operator==(const Loss&) const = default;
};

/// What one task may have lost, by the results of its accesses.
struct Suspects {
  ValueMap<std::optional<Loss>> overwritten;
  ValueMap<bool> unordered;
};

struct RecoveryOptions {
  bool lost_draws = false;
  /// Takes values from memory alone, and raises the alarm in the rehearsal, whatever the adjoints will be.
  bool is_strict = false;
};

/// Where the host and the tasks talk. All hold `I32`.
struct Recovery {
  enum class Trust : int32_t {
    Counts,   ///< The pass before has counted the writes to this buffer.
    Copies,   ///< This pass is a survey.
    Nothing,  ///< There are blind writes to it.
  };

  int trust;         ///< From the host, by buffer.
  int repeats;       ///< From the host, by task: whether this run has the order that the launch had.
  int local_causes;  ///< By buffer. A task with a lost bound must be given one iteration.
  int blind;         ///< The cause of a blind write, by task and buffer.
  int alarm;         ///< A cause that has met an adjoint.

  std::vector<int> changing;  ///< The work buffers that a reverse cannot read again.
  std::vector<Loss> losses;
};

/// Rewrites the tasks, whose only atomics on buffers with gradients must be additions or set aside. `suspects` has an
/// entry for each.
Recovery add_recovery(Kernel& kernel, std::span<const Suspects> suspects, RecoveryOptions options, WorkBuffers& work);

}  // namespace pullback::compiler
