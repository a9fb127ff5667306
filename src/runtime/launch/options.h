#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "compiler/backends/cache_options.h"
#include "compiler/ir/fault_site.h"

namespace pullback::runtime {

enum class DeviceKind : uint8_t { Cpu, Cuda };

struct Options {
  DeviceKind device = DeviceKind::Cpu;
  bool interpret = false;  ///< Use the interpreter rather than machine code.
  int lanes = 0;           ///< As for `make_llvm_backend`.
  size_t piece_size = 0;   ///< Likewise. Tests lower it.
  int threads = 0;         ///< Zero for `threads_here()`.
  bool debug = false;      ///< Make errors of indices outside their axis, races and non-finite gradients.
  /// True for `IndexChecks::Axes` and false for `None`, whatever `debug` is.
  std::optional<bool> check_indices;
  /// The same bits on every run and at every thread count. Loops whose iterations add into each other's elements then
  /// run on one thread.
  bool deterministic = false;
  uint64_t random_seed = 0;
  /// The least work that is worth waking a thread for, in the units of `Cost` times groups. Tests lower it.
  double work_per_thread = 30'000;
  /// As for `lower`. Tests set it.
  std::optional<int> max_branch_depth;
  /// Without it, nothing is read from the disk or written to it.
  std::optional<compiler::CacheOptions> cache;

  // These two are called on the thread that launched, and may throw to end the launch.

  /// Takes what kernels print. Without it, that goes to the standard output.
  std::function<void(std::string_view)> print;
  /// Called every millisecond or so of work, so that a user can stop a long run.
  std::function<void()> poll;

  /// One run of a task, which `task` tells from the kernel's others.
  struct Timing {
    std::string_view kernel;
    bool is_reverse;
    const void* task;
    double seconds;
  };
  /// If it is set, each run is waited for and timed.
  std::function<void(const Timing&)> profile;

  compiler::IndexChecks index_checks() const {
    using enum compiler::IndexChecks;
    return check_indices.value_or(debug) ? Axes : check_indices.has_value() ? None : Address;
  }
  bool checks_indices() const { return index_checks() == compiler::IndexChecks::Axes; }
};

}  // namespace pullback::runtime
