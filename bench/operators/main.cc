// Times each operator beside the limit of the machine: the longer of a copy that moves as many bytes, and the
// operator's arithmetic at half the peak rate of multiply-adds.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <fstream>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/fail.h"
#include "core/parallel.h"
#include "limit.h"
#include "problems.h"
#include "pullback/pullback.h"

namespace pullback::bench {
namespace {

constexpr std::string_view kUsage = R"(usage: pullback_bench_operators [--json FILE] [--filter TEXT]...
  --json FILE    also write the results to FILE
  --filter TEXT  run only the rows that contain TEXT, such as "_backward", "large" or "bfloat16"
)";

constexpr int kRounds = 9;
constexpr double kShortestSample = 1e-3;
constexpr int64_t kPeakMultiplyAdds = 100'000'000;

struct Options {
  std::string json;
  std::vector<std::string> filters;
};

struct Result {
  const Problem* problem;
  DType dtype;
  int64_t bytes;
  size_t workspace_bytes;
  double run;  // In seconds, like the rest.
  double planning;
  double copy;
  double arithmetic;

  double limit() const { return std::max(copy, arithmetic); }
  double share() const { return limit() / run; }
};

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

Result measure(const Problem& problem, DType dtype, const Instance& instance) {
  const Plan plan = instance.plan();
  const Memory workspace(plan.workspace_size());
  plan.run(workspace.data());
  instance.check();

  const Copies copies(instance.bytes / 2);
  const Action run = [&] { plan.run(workspace.data()); };
  int64_t peak_count = 0;
  std::vector<Action> actions{[&] { instance.plan(); }, [&] { peak_count = multiply_adds(kPeakMultiplyAdds); }};
  // The operator runs before each copy, so that each finds the cache as the other left it.
  for (const Action& form : copies.forms()) actions.insert(actions.end(), {run, form});
  const std::vector<double> times = race(actions);
  std::vector<double> runs;
  double copy = times.back();
  for (size_t i = 2; i < times.size(); i += 2) {
    runs.push_back(times[i]);
    copy = std::min(copy, times[i + 1]);
  }
  return {.problem = &problem,
          .dtype = dtype,
          .bytes = instance.bytes,
          .workspace_bytes = plan.workspace_size(),
          .run = median(runs),
          .planning = times[0],
          .copy = copy,
          .arithmetic = 2 * times[1] * static_cast<double>(instance.multiply_adds) / static_cast<double>(peak_count)};
}

std::string label(std::string_view name, std::string_view size, std::string_view description, std::string_view dtype) {
  return fmt::format("{:<23}{:<8}{:<51}{:<9}", name, size, description, dtype);
}

std::string label(const Problem& problem, DType dtype) {
  return label(problem.operator_name, problem.size, problem.description, name_of(dtype));
}

void print(const Result& it) {
  fmt::print("{}{:>8.2f}{:>10.2f}{:>10.2f} {:<7}{:>6.1f}{:>7.0f}%\n", label(*it.problem, it.dtype), it.planning * 1e6,
             it.run * 1e6, it.limit() * 1e6, it.copy >= it.arithmetic ? "memcpy" : "FMA",
             static_cast<double>(it.bytes) / it.run / 1e9, it.share() * 100);
  std::fflush(stdout);
}

std::string to_json(const std::vector<Result>& results) {
  std::vector<std::string> rows;
  rows.reserve(results.size());
  for (const Result& it : results) {
    rows.push_back(fmt::format(
        R"(    {{"operator": "{}", "size": "{}", "problem": "{}", "dtype": "{}", "bytes": {}, "workspace_bytes": {}, )"
        R"("plan_seconds": {:.4g}, "run_seconds": {:.4g}, "memcpy_seconds": {:.4g}, "arithmetic_seconds": {:.4g}, )"
        R"("share_of_limit": {:.4g}}})",
        it.problem->operator_name, it.problem->size, it.problem->description, name_of(it.dtype), it.bytes,
        it.workspace_bytes, it.planning, it.run, it.copy, it.arithmetic, it.share()));
  }
  return fmt::format("{{\n  \"target\": \"{}\",\n  \"threads\": {},\n  \"results\": [\n{}\n  ]\n}}\n", vector_target(),
                     thread_count(), fmt::join(rows, ",\n"));
}

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); i += 2) {
    if (words[i] != "--json" && words[i] != "--filter") fail("unknown option {}\n{}", words[i], kUsage);
    if (i + 1 == words.size()) fail("{} needs a value\n{}", words[i], kUsage);
    (words[i] == "--json" ? options.json : options.filters.emplace_back()) = words[i + 1];
  }
  return options;
}

// The references go through gigabytes, and fresh pages for all of it would take longer than the measurements.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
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

void run(const Options& options) {
  keep_freed_memory();
  pin_threads();
  std::ofstream json;
  if (!options.json.empty()) json.open(options.json);
  if (!json) fail("cannot write to {}", options.json);

  fmt::print("Operators on {} with {} threads. Times are medians, in microseconds.\n", vector_target(), thread_count());
  fmt::print("{}{:>8}{:>10}{:>10} {:<7}{:>6}{:>8}\n", label("operator", "size", "problem", "dtype"), "plan", "run",
             "limit", "set by", "GB/s", "share");
  const std::vector<Problem> all = problems();
  std::vector<Result> results;
  for (const Problem& problem : all) {
    Instantiate instantiate;
    for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
      const auto is_in_row = [&](const std::string& text) {
        return label(problem, dtype).find(text) != std::string::npos;
      };
      if (!std::ranges::all_of(options.filters, is_in_row)) continue;
      if (!instantiate) instantiate = problem.prepare();
      print(results.emplace_back(measure(problem, dtype, instantiate(dtype))));
    }
  }
  if (results.empty()) fail("no row contains \"{}\"", fmt::join(options.filters, "\" and \""));
  if (json.is_open() && !(json << to_json(results) << std::flush)) fail("cannot write to {}", options.json);
}

}  // namespace
}  // namespace pullback::bench

int main(int count, char** words) {
  try {
    if (count == 2 && words[1] == std::string_view("--help")) {
      fmt::print("{}", pullback::bench::kUsage);
    } else {
      pullback::bench::run(pullback::bench::parse({words + 1, words + count}));
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "pullback_bench_operators: %s\n", error.what());
    return 1;
  }
}
