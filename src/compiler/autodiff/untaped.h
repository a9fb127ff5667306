// The reverse of a kernel without a tape reads fields as they are, and repeats no write to one. That is exact unless
// the kernel changes an element after reading it and the reverse needs what was read; autodiff/recovery.h is for that.
// Locals that cross tasks are gone by then, so a *rehearsal* works them out again.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "compiler/autodiff/recovery.h"

namespace pullback::compiler {

struct UntapedTask {
  Task rehearsal;  ///< Writes only locals and work buffers. Empty if nothing needs them.
  Task reverse;    ///< Runs on those as the rehearsal left them, and zeroes the gradients of stored elements.
};

struct UntapedReverse {
  Signature signature;  ///< With the work buffers after the kernel's own.
  std::vector<UntapedTask> tasks;
  std::vector<WorkBuffer> work;
  std::optional<Recovery> recovery;
};

/// A read, and a write that destroys its value if the two touch the same element. An atomic minimum or maximum reads
/// what it leaves.
struct Hazard {
  size_t reading_task;
  int read;
  size_t writing_task;
  int write;
  bool matters = false;  ///< To the reverse that has no recovery.
};

/// What a launch may have lost.
struct Damage {
  std::vector<bool> hazards;  ///< For each, whether its accesses may meet.
  bool lost_draws = false;
  bool is_strict = false;  ///< As in `RecoveryOptions`.

  auto operator<=>(const Damage&) const = default;
};

/// A lowered kernel, made ready to be reversed without a tape.
class UntapedKernel {
 public:
  explicit UntapedKernel(Kernel kernel);

  /// The accesses of a hazard are numbered by this, which is never run.
  const Task& task(size_t number) const { return kernel_.tasks[number]; }
  const std::vector<Hazard>& hazards() const { return hazards_; }
  /// Whether the reverse needs random numbers, or what one of several iterations found at an atomic.
  bool needs_draws() const { return needs_draws_; }
  bool needs_order() const { return needs_order_; }
  bool shows_order(size_t task) const { return showing_order_.contains(task); }

  /// For a launch that has lost nothing that matters. It can be taken once.
  UntapedReverse take_plain_reverse() { return std::move(plain_); }
  UntapedReverse reverse_with_recovery(const Damage& damage) const;

 private:
  void find_hazards();
  void find_needs(std::span<const Task> forward);

  Kernel kernel_;
  std::vector<ValueMap<bool>> unordered_;  // By task, as in `Suspects`.
  std::set<size_t> showing_order_;
  std::vector<Hazard> hazards_;
  std::set<size_t> hiding_lead_;  // The hazards with which claims cannot settle an extreme.
  bool needs_draws_ = false;
  bool needs_order_ = false;
  UntapedReverse plain_;
};

[[noreturn]] void refuse_loss(const Signature& signature, const Loss& loss);

}  // namespace pullback::compiler
