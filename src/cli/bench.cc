#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "cli/commands.h"
#include "cli/problem.h"
#include "cli/saved_call.h"
#include "core/fail.h"
#include "core/machine.h"
#include "core/rounding.h"
#include "pullback/plan.h"
#include "pullback/threads.h"
#include "speed_limit/timing.h"

namespace pullback::cli {
namespace {

struct Job {
  std::vector<std::string> words;
  int64_t line = 0;  ///< Of its first call in a trace.
  int64_t calls = 0;
  double traced_seconds = 0;
};

std::vector<Job> jobs_in(const std::string& trace) {
  std::vector<Job> jobs;
  std::map<std::vector<std::string>, size_t> places;
  for (const TracedCall& call : read_trace(trace)) {
    const auto [place, is_new] = places.emplace(call.words, jobs.size());
    if (is_new) jobs.push_back({call.words, call.line});
    ++jobs[place->second].calls;
    jobs[place->second].traced_seconds += call.microseconds.value_or(0) * 1e-6;
  }
  return jobs;
}

std::vector<bool> unmarked_lines(const Buffer& buffer) {
  return std::vector<bool>(divide_up(static_cast<int64_t>(buffer.memory.size()), kCacheLine));
}

int64_t count_lines(const Buffer& buffer) {
  std::vector<bool> is_used = unmarked_lines(buffer);
  const int64_t per_line = kCacheLine / static_cast<int64_t>(size_of(buffer.view.dtype));
  const int64_t origin = buffer.origin();
  npy::for_each_row(buffer.view, [&](int64_t offset, int64_t count, int64_t stride) {
    for (int64_t i = 0; i < count; i += stride == 1 ? per_line : 1)
      is_used[(origin + offset + i * stride) / per_line] = true;
    is_used[(origin + offset + (count - 1) * stride) / per_line] = true;
  });
  return std::ranges::count(is_used, true);
}

// A slice or a crop skips part of its input. To see which, it is given the number of each element's cache line.
int64_t count_copied_lines(const Problem& problem, const Parameter& input, const Parameter& output) {
  std::vector<std::string> words = problem.words();
  for (size_t i = 0; i < problem.callee().parameters.size(); ++i) {
    const Parameter& parameter = problem.callee().parameters[i];
    if (parameter.kind == Kind::Scalar && problem.has(parameter.name)) words[i + 1] = parameter.name + "=0";
    if (!parameter.is_tensor()) continue;
    const std::string layout = problem.buffer(parameter.name).layout();
    words[i + 1] = fmt::format("{}=int32{}", parameter.name, layout.substr(layout.find(':')));
  }
  const Buffer& original = problem.buffer(input.name);
  const size_t per_line = kCacheLine / size_of(original.view.dtype);
  Problem probe(words, {});
  Buffer& numbers = probe.buffer(input.name);
  numbers.allocate();
  numbers.has_values = true;
  auto* first = reinterpret_cast<int32_t*>(numbers.memory.data());
  for (size_t i = 0; i < numbers.memory.size() / sizeof(int32_t); ++i)
    first[i] = static_cast<int32_t>(i / per_line + 1);
  const std::unique_ptr<Runner> runner = probe.callee().prepare(probe);
  runner->run();
  runner->fetch();

  std::vector<bool> is_used = unmarked_lines(original);
  const Memory& copied = probe.buffer(output.name).memory;
  for (const int32_t number :
       std::span(reinterpret_cast<const int32_t*>(copied.data()), copied.size() / sizeof(int32_t))) {
    if (number != 0) is_used[number - 1] = true;
  }
  return std::ranges::count(is_used, true);
}

// What the call must read and write, in whole cache lines.
int64_t traffic_of(const Problem& problem) {
  const std::vector<const Parameter*> outputs = problem.given(Kind::Output);
  const auto size = [&](const Parameter* it) { return npy::dense_bytes(DType::Bool, problem.tensor(it->name).shape); };
  int64_t lines = 0;
  for (const Parameter* output : outputs) lines += count_lines(problem.buffer(output->name));
  for (const Parameter* input : problem.given(Kind::Input)) {
    if (input->is_unread) continue;
    const bool skips_some = problem.callee().only_copies() && size(outputs.front()) < size(input);
    lines +=
        skips_some ? count_copied_lines(problem, *input, *outputs.front()) : count_lines(problem.buffer(input->name));
  }
  return lines * kCacheLine;
}

struct Result {
  std::string call;
  int64_t bytes;
  pullback::bench::Timing timing;
};

Result measure(const Job& job, uint64_t seed) {
  Problem problem(job.words, {.seed = seed});
  for (const Parameter* output : problem.given(Kind::Output)) {
    if (problem.file(output->name) != nullptr) fail("{} names a file, but bench writes none", output->name);
  }
  const int64_t multiply_adds = problem.bindings().evaluate(problem.callee().multiply_adds).value_or(0);
  const std::unique_ptr<Runner> runner = problem.callee().prepare(problem);
  const int64_t bytes = traffic_of(problem);
  // The first run pays for fresh pages.
  runner->run();
  return {fmt::to_string(fmt::join(problem.words(), " ")), bytes,
          pullback::bench::time_beside_limit([&] { runner->run(); }, std::max(bytes, 2 * kCacheLine), multiply_adds)};
}

void print(const Job& job, const Result& result) {
  const pullback::bench::Timing& timing = result.timing;
  fmt::print("{}\n  {:.2f} us, {:.1f} GB/s: {:.0f}% of the limit, which is {:.2f} us for {}\n", result.call,
             timing.run * 1e6, static_cast<double>(result.bytes) / timing.run / 1e9, timing.share() * 100,
             timing.limit() * 1e6, timing.copy >= timing.arithmetic ? "a copy of as many bytes" : "its arithmetic");
  if (job.calls > 0) {
    fmt::print("  traced: {} call{}, {:.2f} us on average\n", job.calls, job.calls == 1 ? "" : "s",
               job.traced_seconds * 1e6 / static_cast<double>(job.calls));
  }
  std::fflush(stdout);
}

// A call holds only names, numbers and punctuation that needs no escape.
std::string to_json(const Job& job, const Result& result) {
  return fmt::format(R"(  {{"call": "{}", "bytes": {}, "run_seconds": {:.4g}, "memcpy_seconds": {:.4g}, )"
                     R"("arithmetic_seconds": {:.4g}, "share_of_limit": {:.4g}, "traced_calls": {}}})",
                     result.call, result.bytes, result.timing.run, result.timing.copy, result.timing.arithmetic,
                     result.timing.share(), job.calls);
}

}  // namespace

int bench(const Options& options) {
  if (options.words.empty() == options.trace.empty()) fail("bench needs either an operator or --trace");
  const std::vector<Job> jobs = options.trace.empty() ? std::vector<Job>{{options.words}} : jobs_in(options.trace);
  pullback::bench::pin_threads();
  std::vector<std::string> rows;
  for (const Job& job : jobs) {
    try {
      const Result result = measure(job, options.seed);
      rows.push_back(to_json(job, result));
      if (!options.json) print(job, result);
    } catch (const InvalidArgument& error) {
      if (job.calls == 0) throw;
      fail("{}:{}: {}", options.trace, job.line, error.what());
    }
  }
  if (options.json) {
    fmt::print("{{\"version\": 1, \"target\": \"{}\", \"threads\": {}, \"results\": [\n{}]}}\n", vector_target(),
               thread_count(), fmt::join(rows, ",\n"));
  } else {
    fmt::print("Medians on {} with {} thread{}.\n", vector_target(), thread_count(), thread_count() == 1 ? "" : "s");
  }
  return kSuccess;
}

}  // namespace pullback::cli
