#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/machine.h"
#include "core/parallel.h"
#include "core/rounding.h"
#include "pullback/threads.h"

namespace pullback {

/// Streaming stores leave in bursts of this size. Longer ones keep loads waiting while they drain, and much shorter
/// ones are several times slower where the bursts of several rows alternate.
inline constexpr int64_t kBurstBytes = 1024;

/// How far ahead of their loads kernels prefetch.
inline constexpr int64_t kPrefetchBytes = 2048;

/// The most that a `Writer` takes at once.
inline constexpr int64_t kStageBytes = 8192;

/// Sizes that decide how a call runs and never what it computes. Tests shrink them, so that small tensors take the
/// paths of large ones.
struct Tuning {
  /// The memory traffic of one chunk of work: about 20 microseconds, which repays waking a thread.
  int64_t chunk_bytes = int64_t{512} << 10;
  /// A call whose tensors exceed this would push its own outputs out of a last-level cache, so it streams them.
  int64_t streaming_bytes = int64_t{20} << 20;
};
inline Tuning tuning;

/// The workspace that an operator may ask for, given the size of its tensors.
constexpr int64_t workspace_budget(int64_t tensor_bytes) { return tensor_bytes / 50 + 1'000'000 - kCacheLine; }

/// Independent tasks, grouped into chunks by their size alone and given to a fixed number of threads.
class Schedule {
 public:
  Schedule() = default;

  /// Each of the tasks, of which there is at least one, moves about `task_bytes`.
  Schedule(int64_t tasks, int64_t task_bytes)
      : tasks_(tasks),
        tasks_per_chunk_(std::max<int64_t>(tuning.chunk_bytes / std::max<int64_t>(task_bytes, 1), 1)),
        workers_(static_cast<int>(std::min<int64_t>(threads_here(), chunks()))) {}

  int workers() const { return workers_; }

  /// Leaves out the threads whose scratch memory would not fit in `bytes`, but never the last one.
  void fit_scratch(int64_t worker_bytes, int64_t bytes) {
    workers_ = static_cast<int>(std::min<int64_t>(workers_, std::max<int64_t>(bytes / worker_bytes, 1)));
  }

  /// Calls `body(first, last, worker)` for each chunk's tasks [first, last).
  template <class Body>
  void run(const Body& body) const {
    parallel_for(chunks(), workers_, [&](int64_t chunk, int worker) {
      body(chunk * tasks_per_chunk_, std::min((chunk + 1) * tasks_per_chunk_, tasks_), worker);
    });
  }

 private:
  int64_t chunks() const { return divide_up(tasks_, tasks_per_chunk_); }

  int64_t tasks_ = 0;
  int64_t tasks_per_chunk_ = 1;
  int workers_ = 0;
};

}  // namespace pullback
