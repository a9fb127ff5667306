#include "limit/limit.h"

#include <sched.h>

#include <chrono>
#include <thread>
#include <vector>

#include "core/parallel.h"
#include "limit/peaks.h"
#include "pullback/threads.h"

namespace pullback::bench {
namespace {

constexpr int kRounds = 9;
constexpr double kShortestSample = 1e-3;
constexpr int64_t kPeakMultiplyAdds = 100'000'000;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double seconds_for(const Action& action, int64_t calls) {
  const auto start = std::chrono::steady_clock::now();
  for (int64_t call = 0; call < calls; ++call) action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The median time of each action. They take turns, so that all see the same machine.
std::vector<double> race(const std::vector<Action>& actions) {
  std::vector<int64_t> calls(actions.size(), 1);
  for (size_t i = 0; i < actions.size(); ++i) {
    while (seconds_for(actions[i], calls[i]) < kShortestSample) calls[i] *= 2;
  }
  std::vector<std::vector<double>> samples(actions.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < actions.size(); ++i) {
      samples[i].push_back(seconds_for(actions[i], calls[i]) / static_cast<double>(calls[i]));
    }
  }
  std::vector<double> medians(actions.size());
  std::ranges::transform(samples, medians.begin(), median);
  return medians;
}

}  // namespace

Timing time_beside_limit(const Action& run, int64_t bytes, int64_t multiply_add_count) {
  const Copies copies(bytes / 2);
  int64_t peak_count = 0;
  std::vector<Action> actions{[&] { peak_count = multiply_adds(kPeakMultiplyAdds); }};
  // The work runs before each copy, so that each finds the cache as the other left it.
  for (const Action& form : copies.forms()) actions.insert(actions.end(), {run, form});
  const std::vector<double> times = race(actions);
  std::vector<double> runs;
  double copy = times.back();
  for (size_t i = 1; i < times.size(); i += 2) {
    runs.push_back(times[i]);
    copy = std::min(copy, times[i + 1]);
  }
  return {.run = median(runs),
          .copy = copy,
          .arithmetic = 2 * times[0] * static_cast<double>(multiply_add_count) / static_cast<double>(peak_count)};
}

double median_seconds(const Action& action) { return race({action}).front(); }

// Two spinning threads that the kernel leaves on one CPU take a time slice for every call, the copies' included.
void pin_threads() {
  const int threads = thread_count();
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0 || threads != CPU_COUNT(&allowed)) return;
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  // Each chunk lasts long enough for every thread to get one.
  parallel_for(threads, threads, [&](int64_t /*chunk*/, int worker) {
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpus[worker], &own);
    sched_setaffinity(0, sizeof(own), &own);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  });
}

}  // namespace pullback::bench
