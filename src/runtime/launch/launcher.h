#pragma once

#include <functional>
#include <span>
#include <vector>

#include "pullback/error.h"
#include "runtime/launch/cpu/thread_copies.h"
#include "runtime/launch/options.h"
#include "runtime/launch/runnable.h"
#include "runtime/launch/warnings.h"
#include "runtime/storage/arena.h"

namespace pullback::runtime {

/// An `assert` in a kernel.
class FailedAssertion : public Error {
 public:
  using Error::Error;
};

/// Everything that one run of a task needs from its caller.
struct Launch {
  std::span<Field* const> fields;  ///< By buffer; null for a local.
  std::span<const Scalar> parameters;
  Scalar* locals = nullptr;           ///< By buffer.
  Scalar* local_gradients = nullptr;  ///< Or their duals.
  Range range;
  bool deterministic = false;  ///< Even if the options do not ask for it.
  bool strays = false;         ///< Known to have stray accesses, which may meet those of other iterations.
  bool muted = false;          ///< Prints nothing, as when a launch is repeated.

  /// Where `Keep` puts values: an arena for each worker, and the table that `Restore` finds them by.
  std::vector<Arena>* kept = nullptr;
  std::byte** kept_groups = nullptr;

  /// By buffer, or empty if none is. `observe(access, cell, is_stray)` is called before each write to a watched buffer
  /// and before each stray access, by one thread at a time. If it throws, so does the launch.
  std::span<const uint8_t> watched;
  std::function<void(const compiler::Access&, int64_t, bool)> observe;
};

/// Runs tasks: cuts them into chunks, chooses threads and how they share additions, and owns the scratch memory.
class Launcher {
 public:
  Launcher(const Options& options, Warnings& warnings) : options_(options), warnings_(warnings) {}

  void run(Runnable& runnable, const Launch& launch);

 private:
  class Run;

  struct alignas(64) Worker {
    compiler::Context context{};
    Memory stack;
  };

  const Options& options_;
  Warnings& warnings_;
  std::vector<Worker> workers_;
  std::vector<std::byte*> arrays_;
  std::vector<uint8_t> unwatched_;
  std::vector<compiler::PartialSum> sums_;
  ThreadCopies copies_;
  double work_since_poll_ = 0;
};

}  // namespace pullback::runtime
