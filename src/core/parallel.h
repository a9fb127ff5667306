#pragma once

#include <cstdint>

namespace pullback {

inline constexpr int kMaxThreads = 1024;

/// The threads for work that this thread starts: the count of a `ThreadCountScope`, or else `thread_count()`.
int threads_here();

/// While it lives, `threads_here()` is `count` on this thread, within the usual limits.
class ThreadCountScope {
 public:
  explicit ThreadCountScope(int count);
  ThreadCountScope(const ThreadCountScope&) = delete;
  ThreadCountScope& operator=(const ThreadCountScope&) = delete;
  ~ThreadCountScope();

 private:
  int outer_;
};

namespace detail {
using ChunkFunction = void (*)(const void* closure, int64_t chunk, int worker);
void run_chunks(int64_t chunks, int workers, ChunkFunction function, const void* closure,
                void (*waiting)(const void*) = nullptr, const void* waiting_closure = nullptr);
}  // namespace detail

/// Calls `body(chunk, worker)` once for each chunk in [0, chunks), on at most `workers` threads, and waits.
///
/// `worker` is below `workers` and no two concurrent calls share one, so it can index scratch memory. Which worker
/// gets a chunk varies, so results must depend on `chunk` alone. If `body` throws, remaining chunks may be skipped
/// and the first exception is rethrown.
template <class Body>
void parallel_for(int64_t chunks, int workers, const Body& body) {
  detail::run_chunks(
      chunks, workers,
      [](const void* closure, int64_t chunk, int worker) { (*static_cast<const Body*>(closure))(chunk, worker); },
      &body);
}

/// The same. Worker 0, which is the calling thread, also calls `waiting()` again and again when it has waited
/// long for the others. That must not throw.
template <class Body, class Waiting>
void parallel_for(int64_t chunks, int workers, const Body& body, const Waiting& waiting) {
  detail::run_chunks(
      chunks, workers,
      [](const void* closure, int64_t chunk, int worker) { (*static_cast<const Body*>(closure))(chunk, worker); },
      &body, [](const void* closure) { (*static_cast<const Waiting*>(closure))(); }, &waiting);
}

}  // namespace pullback
