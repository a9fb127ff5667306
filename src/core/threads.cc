// The process's setting. It is apart from parallel.cc, of which each shared library has a copy, so that those which
// link libpullback take it from there.

#include "pullback/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/fail.h"
#include "core/parallel.h"

namespace pullback {
namespace {

std::atomic<int> chosen_thread_count = 0;

int default_thread_count() {
  const char* variable = std::getenv("PULLBACK_THREADS");
  if (variable == nullptr || *variable == '\0') return std::min(omp_get_num_procs(), kMaxThreads);
  const char* last = variable + std::string_view(variable).size();
  int count = 0;
  const auto [end, error] = std::from_chars(variable, last, count);
  if (error != std::errc() || end != last || count < 1 || count > kMaxThreads) {
    fail("PULLBACK_THREADS is \"{}\" but must be a whole number from 1 to {}", variable, kMaxThreads);
  }
  return count;
}

}  // namespace

int thread_count() {
  if (const int chosen = chosen_thread_count.load(std::memory_order_relaxed)) return chosen;
  static const int fallback = default_thread_count();
  return fallback;
}

void set_thread_count(int count) {
  if (count < 0 || count > kMaxThreads) {
    fail("set_thread_count: count is {} but must be from 1 to {}, or 0 for the default", count, kMaxThreads);
  }
  chosen_thread_count = count;
}

}  // namespace pullback
