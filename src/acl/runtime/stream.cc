#include "acl/runtime/stream.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "acl/base/environment.h"
#include "acl/runtime/status.h"

namespace pullback::acl {
namespace {

// A host that runs this far ahead waits, as it does on an NPU, so that the queue's memory stays bounded.
constexpr size_t kMaxQueuedTasks = 8192;

thread_local bool inside_task = false;
std::atomic<bool> exiting = false;

// No operator may be running while static destructors take its libraries apart. So exit waits for queued work, and
// whatever the destructors themselves launch runs on their own thread. A forked child has no workers to wait for.
void finish_work_at_exit() {
  static const pid_t process = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    exiting = true;
    if (getpid() == process && !inside_task) wait_for_all_streams();
  });
}

// Returns why it failed, if it did.
std::optional<std::string> run(const Task& task) {
  std::optional<std::string> failure;
  inside_task = true;
  try {
    task.run();
  } catch (...) {
    failure = fmt::format("work queued by {} failed: {}", task.call, current_reason());
  }
  inside_task = false;
  return failure;
}

}  // namespace

Stream::Stream(aclrtContext owner, int32_t device_id)
    : context(owner), device(device_id), blocking_(launches_block()) {}

void Stream::submit(Task task) {
  const bool run_here = task.caller_waits || blocking_ || exiting;
  if (run_here) require_able_to_wait();
  check_queued(timeline_, task.call, task.effects);
  // ASCEND_LAUNCH_BLOCKING does not count as waiting: a program must be right without it.
  const VectorClock awaited = task.caller_waits ? queued_work() : VectorClock();
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return queue_.size() < kMaxQueuedTasks || inside_task; });
  if (closing_) refuse(ACL_ERROR_RT_INVALID_HANDLE, "stream is being destroyed");
  if (has_halted()) refuse(ACL_ERROR_RT_INTERNAL_ERROR, "stream has stopped because {}", *failure_);
  if (run_here) {
    take_turn(lock, {submitted_++, std::move(task)});
    note_finished(awaited);
    return;
  }
  if (!worker_.joinable()) {
    finish_work_at_exit();
    worker_ = std::thread(&Stream::serve, this);
  }
  queue_.push_back({submitted_, std::move(task)});
  ++submitted_;
  work_.notify_one();
}

void Stream::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Turn turn = std::move(queue_.front());
    queue_.pop_front();
    take_turn(lock, std::move(turn));
  }
}

void Stream::take_turn(std::unique_lock<std::mutex>& lock, Turn turn) {
  progress_.wait(lock, [&] { return completed_ == turn.ticket; });
  const bool dropped = (has_halted() || dropping_) && !turn.task.survives_halt;
  lock.unlock();
  std::optional<std::string> failure = dropped ? std::nullopt : run(turn.task);
  turn.task = {};  // A task that is done holds no memory.
  lock.lock();
  if (!failure_) failure_ = std::move(failure);
  ++completed_;
  progress_.notify_all();
}

void Stream::wait(std::optional<std::chrono::milliseconds> timeout) {
  require_able_to_wait();
  const VectorClock awaited = queued_work();
  std::unique_lock lock(mutex_);
  const auto done = [this, target = submitted_] { return completed_ >= target; };
  if (!timeout) {
    progress_.wait(lock, done);
  } else if (!progress_.wait_for(lock, *timeout, done)) {
    refuse(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "stream is still busy after {} ms", timeout->count());
  }
  note_finished(awaited);
}

void Stream::raise_failure() {
  const std::scoped_lock lock(mutex_);
  if (!failure_) return;
  const std::string reason = *failure_;
  if (!stops_on_failure_) failure_.reset();
  throw Refusal(ACL_ERROR_RT_INTERNAL_ERROR, reason);
}

bool Stream::is_idle() {
  const VectorClock work = queued_work();
  const std::scoped_lock lock(mutex_);
  if (completed_ != submitted_) return false;
  note_finished(work);
  return true;
}

void Stream::stop_on_failure(bool stop) {
  const std::scoped_lock lock(mutex_);
  stops_on_failure_ = stop;
}

void Stream::drop_queued_work() {
  const std::scoped_lock lock(mutex_);
  dropping_ = true;
}

void Stream::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
    work_.notify_one();
  }
  wait();
  if (worker_.joinable()) worker_.join();
}

void require_able_to_wait() {
  if (inside_task) refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "this call waits, which a host function may not do");
}

void wait_for_all_streams() {
  for (const auto& stream : live_objects<Stream>()) stream->wait();
}

}  // namespace pullback::acl
