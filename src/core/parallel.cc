#include "core/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "core/machine.h"
#include "pullback/threads.h"

namespace pullback {
namespace {

thread_local int scoped_thread_count = 0;

// libgomp's workers do not survive a fork, and the child would wait for them forever.
std::atomic<bool> in_forked_child = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

// One worker's run of chunks, on a cache line of its own.
struct alignas(kCacheLine) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

// OpenMP ends a region only when every thread has been scheduled. When other programs hold the cores, that costs a
// call of microseconds a time slice, and thousands of them a hundred times their work. So after such a stall this
// thread works alone for a while, and for longer each time that it comes back to another.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  bool holds(Clock::time_point now) const { return now < resume_; }

  void observe(Clock::time_point start, Clock::duration working, Clock::time_point end) {
    const Clock::duration waiting = end - start - working;
    if (waiting < kShortestStall || waiting < kStallToWork * working) return;
    factor_ = start - resume_ < kStallToWork * waiting ? std::min(2 * factor_, kLongestFactor) : 1;
    resume_ = end + std::min<Clock::duration>(factor_ * waiting, kLongestPause);
  }

 private:
  static constexpr std::chrono::microseconds kShortestStall{700};
  static constexpr std::chrono::milliseconds kLongestPause{200};
  static constexpr int kStallToWork = 4;
  static constexpr int kLongestFactor = 32;

  Clock::time_point resume_;
  int factor_ = 1;
};

// Spins at first, since the others are usually a fraction of a chunk behind.
template <class Action>
void wait_for(const std::atomic<int>& finished, int workers, const Action& meanwhile) {
  constexpr std::chrono::microseconds kSpin{500};
  constexpr std::chrono::microseconds kLongestNap{1000};
  const auto start = Backoff::Clock::now();
  while (finished.load(std::memory_order_relaxed) < workers) {
    const auto waited = Backoff::Clock::now() - start;
    if (waited < kSpin) continue;
    meanwhile();
    std::this_thread::sleep_for(std::min<Backoff::Clock::duration>(waited / 8, kLongestNap));
  }
}

}  // namespace

ThreadCountScope::ThreadCountScope(int count)
    : outer_(std::exchange(scoped_thread_count, std::clamp(count, 0, kMaxThreads))) {}

ThreadCountScope::~ThreadCountScope() { scoped_thread_count = outer_; }

int threads_here() { return scoped_thread_count != 0 ? scoped_thread_count : thread_count(); }

// Each worker starts on a contiguous share, which keeps its data in its own cache from one call to the next, and
// then helps with the other shares, which evens out uneven chunks and descheduled threads.
void detail::run_chunks(int64_t chunks, int workers, ChunkFunction function, const void* closure,
                        void (*waiting)(const void*), const void* waiting_closure) {
  workers = static_cast<int>(std::min<int64_t>(workers, chunks));
  thread_local Backoff backoff;
  const auto started = workers > 1 ? Backoff::Clock::now() : Backoff::Clock::time_point();
  if (workers <= 1 || in_forked_child.load(std::memory_order_relaxed) || backoff.holds(started)) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) function(closure, chunk, 0);
    return;
  }
  std::vector<Share> shares(workers);
  const auto start = [&](int64_t worker) { return chunks / workers * worker + std::min(worker, chunks % workers); };
  for (int worker = 0; worker < workers; ++worker) {
    shares[worker].next.store(start(worker), std::memory_order_relaxed);
    shares[worker].end = start(worker + 1);
  }
  std::atomic<bool> failed = false;
  std::atomic<int> finished = 0;
  std::exception_ptr failure;
  Backoff::Clock::duration working{};
  // Always the whole team, since libgomp ends and restarts threads whenever its size changes.
#pragma omp parallel num_threads(std::max(workers, threads_here()))
  if (const int worker = omp_get_thread_num(); worker < workers) {
    const auto arrived = Backoff::Clock::now();
    try {
      for (int turn = 0; turn < workers; ++turn) {
        Share& share = shares[(worker + turn) % workers];
        while (share.next.load(std::memory_order_relaxed) < share.end && !failed.load(std::memory_order_relaxed)) {
          const int64_t chunk = share.next.fetch_add(1, std::memory_order_relaxed);
          if (chunk < share.end) function(closure, chunk, worker);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    finished.fetch_add(1, std::memory_order_relaxed);
    if (worker == 0) {
      working = Backoff::Clock::now() - arrived;
      if (waiting != nullptr)
        wait_for(finished, std::min(workers, omp_get_num_threads()), [&] { waiting(waiting_closure); });
    }
  }
  backoff.observe(started, working, Backoff::Clock::now());
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pullback
