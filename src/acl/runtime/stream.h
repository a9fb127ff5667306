// A stream runs tasks one at a time, in the order of submission.
//
// Each task gets a ticket and runs when all earlier tickets are done. Usually the stream's own thread runs it. When the
// caller has to wait anyway, it runs the task itself, so with ASCEND_LAUNCH_BLOCKING=1 no thread starts and a debugger
// shows the launching call on the stack.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "acl/acl_base.h"
#include "acl/check/checker.h"
#include "acl/runtime/handles.h"
#include "acl/runtime/heap.h"

namespace pullback::acl {

struct Task {
  const char* call;  ///< The C function that made it.
  std::function<void()> run;
  std::vector<AllocationPointer> memory;  ///< The blocks that it uses.
  bool caller_waits = false;
  bool survives_halt = false;  ///< Something may be waiting for it, so it runs even when other work is dropped.
  Effects effects;             ///< Filled in only for PULLBACK_CHECK.
};

class Stream {
 public:
  static constexpr HandleKind kKind = HandleKind::Stream;

  Stream(aclrtContext owner, int32_t device_id);

  void submit(Task task);
  /// Waits for the tasks submitted so far.
  void wait(std::optional<std::chrono::milliseconds> timeout = std::nullopt);
  /// Refuses if a task has failed: once, or for good if the stream stops on failure.
  void raise_failure();
  bool is_idle();
  /// For the checker: the work that is queued now.
  VectorClock queued_work() const { return end_of(timeline_); }
  void stop_on_failure(bool stop);
  /// From now on, skips every task that has not started.
  void drop_queued_work();
  /// Waits, and ends the stream's thread. Whoever removes the handle calls this.
  void close();

  const aclrtContext context;
  const int32_t device;
  aclrtStream handle = nullptr;

 private:
  struct Turn {
    uint64_t ticket;
    Task task;
  };

  void serve();
  void take_turn(std::unique_lock<std::mutex>& lock, Turn turn);
  bool has_halted() const { return stops_on_failure_ && failure_; }

  const bool blocking_;
  Timeline timeline_;  ///< Under the checker's lock.
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable progress_;
  std::deque<Turn> queue_;
  uint64_t submitted_ = 0;
  uint64_t completed_ = 0;
  std::optional<std::string> failure_;
  bool stops_on_failure_ = false;
  bool dropping_ = false;
  bool closing_ = false;
  std::thread worker_;
};

/// Refuses a call that would wait from inside a host function, where it could be waiting for itself.
void require_able_to_wait();

/// Waits for the work queued so far in every stream.
void wait_for_all_streams();

}  // namespace pullback::acl
