#pragma once

#include <optional>
#include <string>

#include "pullback/error.h"
#include "runtime/launch/launch.h"

namespace pullback::runtime {

/// Memory ran out for a launch that was under way, so it and those after it have not happened.
class LaunchesLost final : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;
};

/// Runs whole launches, and owns the memory that they run on.
///
/// A launch need not have finished when `run` returns. Its error is then thrown by the next call that waits, and the
/// launches in between do not happen.
class Device : public Launcher {
 public:
  virtual ~Device() = default;

  /// For the user, as in "CPU" or "NVIDIA H100".
  virtual std::string name() const = 0;
  virtual const std::shared_ptr<MemorySpace>& space() const = 0;
  virtual const std::shared_ptr<compiler::Backend>& backend() const = 0;
  virtual std::unique_ptr<KeptStore> make_kept_store() = 0;
  /// That one launch can run on.
  virtual int64_t most_threads() const = 0;
  /// Whether such a run has its iterations take turns at a shared element in the same order each time.
  virtual bool repeats_order(Runnable& /*runnable*/, const Range& /*range*/) const { return false; }
  /// Frees the large stacks, and gives the account that had them. Without an account, none outlasts its launch.
  virtual StackAccount* charge_stacks_to(StackAccount* account) noexcept = 0;

  virtual void wait() {}
  /// The same before it is let go of, which a forked child may do too.
  virtual void finish() {}
  /// Waits only if a launch that is still under way might stray, fail or need more memory.
  virtual void catch_up() {}
  /// How often launches have been dropped because of an error.
  virtual int64_t failures() const { return 0; }
  /// Names the stream on which the owner of borrowed device memory uses it. Without one, launches on it wait.
  virtual void follow_stream(std::optional<uintptr_t> /*stream*/) {}
};

}  // namespace pullback::runtime
