#include "driver/driver.h"

#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <thread>

namespace pullback::simulator {
namespace {

// In instructions of a warp, which makes a few milliseconds. A count, unlike a clock, gives the same run every time.
constexpr int64_t kSlice = 100000;

bool all_reached(const Marks& marks) { return std::ranges::all_of(marks, &Mark::reached); }

void take_lock() {
  ++driver().callers_at_lock;
  driver().mutex.lock();
  --driver().callers_at_lock;
}

void after_fork_in_child() {
  driver().forked = driver().initialised;
  driver().callers_at_lock = 0;
  driver().mutex.unlock();
}

}  // namespace

Driver& driver() {
  // Never destroyed, since callers free their memory from exit handlers.
  static Driver* const state = [] {
    pthread_atfork(take_lock, [] { driver().mutex.unlock(); }, after_fork_in_child);
    return new Driver;
  }();
  return *state;
}

uintptr_t new_handle() {
  static uintptr_t last = 0x10000;
  return last += 16;
}

ContextStack& context_stack() {
  thread_local ContextStack stack{};
  return stack;
}

CUdevice device_of(CUcontext context) {
  for (CUdevice device = 0; device < driver().settings.devices; ++device) {
    if (context_handle(device) == context) return device;
  }
  throw Error(CUDA_ERROR_INVALID_CONTEXT);
}

CUdevice current_device() {
  const ContextStack& stack = context_stack();
  require(stack.size > 0, CUDA_ERROR_INVALID_CONTEXT);
  return device_of(stack.entries[stack.size - 1]);
}

Call::Call() {
  take_lock();
  lock_ = std::unique_lock(driver().mutex, std::adopt_lock);
}

Context& Call::context() {
  const std::shared_ptr<Context>& current = driver().contexts[current_device()];
  if (context_ == nullptr) context_ = current;
  require(current != nullptr && current == context_, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  require(context_->fault == CUDA_SUCCESS, context_->fault);
  return *context_;
}

bool Call::run_slice(const Marks& marks) {
  Context& current = context();
  try {
    int64_t budget = kSlice;
    // Nothing orders the marks, so any may come first.
    const size_t first = marks.size() > 1 ? driver().random.below(marks.size()) : 0;
    for (size_t index = 0; index < marks.size(); ++index) Queue::advance(marks[(first + index) % marks.size()], budget);
  } catch (const Error& error) {
    std::fprintf(stderr, "CUDA simulator: error %d: %s\n", error.code, error.what());
    current.fault = error.code;
    current.queue.abandon();
    throw;
  }
  return all_reached(marks);
}

bool Call::poll(const Marks& marks) {
  if (all_reached(marks)) return true;
  ++driver().counters.waits;
  return run_slice(marks);
}

void Call::wait(const Marks& marks) {
  if (all_reached(marks)) return;
  ++driver().counters.waits;
  run_until(marks);
}

void Call::finish(const Mark& mark) {
  const auto& pending = mark.stream->pending;
  if (pending.size() > 1 || !all_reached(pending.back().after)) ++driver().counters.waits;
  run_until({mark});
}

void Call::run_until(const Marks& marks) {
  while (!run_slice(marks)) {
    // A mutex is not fair, and would come straight back to this thread.
    lock_.unlock();
    for (int tries = 0; tries < 1000 && driver().callers_at_lock > 0; ++tries) std::this_thread::yield();
    lock_.lock();
  }
}

}  // namespace pullback::simulator
