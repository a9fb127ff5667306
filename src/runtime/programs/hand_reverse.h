#pragma once

#include <memory>
#include <span>
#include <vector>

#include "compiler/autodiff/untaped.h"
#include "runtime/launch/device.h"
#include "runtime/programs/coverage.h"
#include "runtime/programs/outer.h"

namespace pullback::runtime {

class KernelCode;

/// The reverse of one kernel, called by hand: on fields as they are, and with no tape.
class HandReverse {
 public:
  /// Throws `GradientError` if the reverse provably needs a value that the kernel overwrites.
  explicit HandReverse(KernelCode& code);

  /// For a run that open modes differentiate, and whose locals are therefore fields.
  struct InModes {
    Outer& outer;
    std::byte* locals;            ///< Where those fields lie.
    std::function<void()> reset;  ///< Gives them and their gradients their first values.
  };

  /// Where that depends on the arguments it throws here, before any gradient changes.
  void run(Device& device, Launcher& launcher, std::span<Field* const> fields, std::span<const Scalar> parameters,
           const Preparation& prepare, const InModes* modes = nullptr);

 private:
  struct Part {
    std::unique_ptr<Runnable> forward;    ///< For its boxes, if it has a hazard.
    std::unique_ptr<Runnable> rehearsal;  ///< These two are null if they would do nothing.
    std::unique_ptr<Runnable> reverse;

    // Of the present run.
    Range range;
    std::byte* locals = nullptr;
    KeptValues kept;
  };
  struct Check {
    compiler::Hazard hazard;
    Coverage load;
    Coverage write;
  };

  const compiler::Access& access(size_t task, int number) const;
  void check(const Check& check, std::span<const Scalar> parameters);

  KernelCode& code_;
  std::vector<Part> parts_;
  std::vector<Check> checks_;
  Block locals_;  ///< Their gradients, and then their values after each task.
};

}  // namespace pullback::runtime
