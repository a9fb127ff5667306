#pragma once

#include <array>

#include "compiler/analysis/repeats.h"
#include "compiler/backends/gpu.h"
#include "runtime/launch/launch.h"

namespace pullback::runtime::gpu {

/// What a GPU must know of a task beyond its analyses, and what it has learnt from running it.
struct Traits {
  explicit Traits(const Runnable& runnable);

  /// Lets the next launch start with the smallest pools. False if it would have anyway.
  bool forget_pools();

  compiler::Repeats keeps;
  compiler::Repeats writes;
  compiler::Repeats terms;        ///< Float additions that other iterations may meet.
  compiler::Repeats piled;        ///< Once for each `Pile` that is no reduction.
  compiler::Repeats owned_piled;  ///< Those of them that are no `terms`.
  compiler::Repeats strayable;
  compiler::Repeats printed;
  uint64_t constant_slots = 0;  ///< Up to the last constant one that is kept.
  bool has_variable_slots = false;
  size_t longest_print = 0;  ///< In bytes.
  bool asserts = false;

  /// Whether the order of its atomics shows in the result, whatever the launch.
  bool order_shows = false;
  /// Pairs of footprints: it also shows if these meet.
  std::vector<std::pair<int, int>> rivals;
  bool has_contended_terms = false;
  std::vector<int> term_footprints;
  /// Whether it shows once an index strays.
  bool owns_sums = false;

  /// By store: the bytes for each iteration that launches have turned out to need.
  std::array<double, compiler::gpu::kStores> learnt{};
};

/// How one launch is to be run, and with how much memory.
struct Needs {
  /// `stack_room` is what its stacks may take. They take more only if one thread's does.
  Needs(Runnable& runnable, const Traits& traits, const Launch& launch, bool deterministic, size_t stack_room);

  /// Of a table with that many entries in use, or a list.
  static size_t table_bytes(double entries, size_t entry_size);

  compiler::Variant variant;
  double iterations;
  unsigned blocks = 1;
  uint64_t threads = 1;  ///< That take iterations.
  bool is_long = false;

  uint64_t stack_slots = 0;
  uint64_t kept_slots = 0;
  /// By store, for those that are sized in bytes. For `WatchLog`, of each watch.
  std::array<size_t, compiler::gpu::kStores> bytes{};
  /// By store: whether the launch may need more.
  std::array<bool, compiler::gpu::kStores> may_outgrow{};
  double printed_bytes = 0;
};

}  // namespace pullback::runtime::gpu
