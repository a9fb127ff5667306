#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "compiler/autodiff/untaped.h"
#include "runtime/launch/device.h"
#include "runtime/programs/draws.h"
#include "runtime/programs/outer.h"

namespace pullback::runtime {

class KernelCode;

/// The reverse of one kernel, called by hand: on fields as they are, and with no tape.
class HandReverse {
 public:
  explicit HandReverse(KernelCode& code);
  ~HandReverse();

  /// For a run that open modes differentiate, and whose locals are therefore fields.
  struct InModes {
    Outer& outer;
    std::byte* locals;            ///< Where those fields lie.
    std::function<void()> reset;  ///< Gives them and their gradients their first values.
  };

  struct Call {
    Device& device;
    Launcher& launcher;
    std::span<Field* const> fields;
    std::span<const Scalar> parameters;
    const Preparation& prepare;
    bool lost_draws = false;  ///< The key among the parameters is not that of the launch.
    const InModes* modes = nullptr;
  };

  /// Throws `GradientError`, and leaves all gradients as they were, if a lost value meets an adjoint that is not zero.
  /// In modes any adjoint counts, since one that is zero may still have a derivative.
  void run(const Call& call);

  Draws draws;

 private:
  struct Plan;
  class Pass;

  void analyse();
  std::unique_ptr<Plan> make_plan(compiler::UntapedReverse reverse) const;
  /// Nothing if the plain reverse is right.
  std::optional<compiler::Damage> assess(const Call& call);
  /// These two give null, or else do nothing and give who must start again.
  HandReverse* run_plain(const Call& call);
  HandReverse* run_with_recovery(const Call& call, const compiler::Damage& damage);

  KernelCode& code_;
  std::unique_ptr<compiler::UntapedKernel> kernel_;
  std::vector<std::unique_ptr<Runnable>> forward_;  ///< For their boxes. Null for a task with no hazard.
  std::unique_ptr<Plan> plain_;
  std::map<compiler::Damage, std::unique_ptr<Plan>> recovering_;
};

}  // namespace pullback::runtime
