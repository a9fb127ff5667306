#include "speed_limit/timing.h"

#include <sched.h>

#include <chrono>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "core/parallel.h"
#include "pullback/threads.h"
#include "speed_limit/peaks.h"

namespace pullback::bench {
namespace {

constexpr int kTrialRounds = 2;
constexpr int kRounds = 11;
constexpr size_t kFinalists = 2;
constexpr double kShortestSample = 5e-4;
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

/// Samples of an action's time. A sample has enough calls for the clock to be exact.
class Stopwatch {
 public:
  explicit Stopwatch(Action action) : action_(std::move(action)) {}

  void sample() {
    double seconds = seconds_for(action_, calls_);
    while (samples_.empty() && seconds < kShortestSample) seconds = seconds_for(action_, calls_ *= 2);
    samples_.push_back(seconds / static_cast<double>(calls_));
  }

  const Action& action() const { return action_; }
  double least() const { return std::ranges::min(samples_); }
  double typical() const { return median(samples_); }

 private:
  Action action_;
  int64_t calls_ = 1;
  std::vector<double> samples_;
};

}  // namespace

// The work and the copies take turns, so that all see the same machine and each finds the cache as the other left it.
// A short trial picks the forms of copy that are then timed in full.
Timing time_beside_limit(const Action& run, int64_t bytes, int64_t multiply_add_count) {
  const Copies copies(bytes / 2);
  std::vector<Stopwatch> forms;
  for (const Action& form : copies.forms()) forms.emplace_back(form);
  forms.front().action()();  // Maps the pages.
  for (int round = 0; round < kTrialRounds; ++round) {
    run();
    for (Stopwatch& form : forms) form.sample();
  }
  std::ranges::sort(forms, {}, &Stopwatch::least);
  std::vector<Stopwatch> finalists;
  for (const Stopwatch& form : std::span(forms).first(kFinalists)) {
    copies.check(form.action());
    finalists.emplace_back(form.action());
  }

  int64_t peak_count = 0;
  Stopwatch peak([&] { peak_count = multiply_adds(kPeakMultiplyAdds); });
  Stopwatch work(run);
  for (int round = 0; round < kRounds; ++round) {
    peak.sample();
    for (Stopwatch& form : finalists) {
      work.sample();
      form.sample();
    }
  }
  return {.run = work.typical(),
          .copy = std::ranges::min_element(finalists, {}, &Stopwatch::typical)->typical(),
          .arithmetic = 2 * peak.typical() * static_cast<double>(multiply_add_count) / static_cast<double>(peak_count)};
}

double median_seconds(const Action& action) {
  Stopwatch watch(action);
  for (int round = 0; round < kRounds; ++round) watch.sample();
  return watch.typical();
}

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
