// Times each operator beside the limit of the machine.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "core/fail.h"
#include "problems.h"
#include "pullback/pullback.h"
#include "speed_limit/timing.h"

namespace pullback::bench {
namespace {

constexpr std::string_view kUsage = R"(usage: pullback_bench_operators [--json FILE] [--filter TEXT]...
  --json FILE    also write the results to FILE
  --filter TEXT  run only the rows that contain TEXT, such as "_backward", "large" or "bfloat16"
)";

struct Options {
  std::string json;
  std::vector<std::string> filters;
};

struct Result {
  const Problem* problem;
  DType dtype;
  int64_t bytes;
  int64_t workspace_bytes;
  int64_t workspace_limit;
  double planning;  // In seconds.
  Timing timing;

  double workspace_share() const { return static_cast<double>(workspace_bytes) / static_cast<double>(workspace_limit); }
};

Result measure(const Problem& problem, DType dtype, const Instance& instance) {
  const Plan plan = instance.plan();
  const Memory workspace(plan.workspace_size());
  plan.run(workspace.data());
  instance.check();

  return {.problem = &problem,
          .dtype = dtype,
          .bytes = instance.bytes,
          .workspace_bytes = static_cast<int64_t>(plan.workspace_size()),
          .workspace_limit = instance.tensor_bytes / 50 + 1'000'000,
          .planning = median_seconds([&] { instance.plan(); }),
          .timing = time_beside_limit([&] { plan.run(workspace.data()); }, instance.bytes, instance.multiply_adds)};
}

std::string label(std::string_view name, std::string_view size, std::string_view description, std::string_view dtype) {
  return fmt::format("{:<24}{:<8}{:<61}{:<9}", name, size, description, dtype);
}

std::string label(const Problem& problem, DType dtype) {
  return label(problem.operator_name, problem.size, problem.description, name_of(dtype));
}

void print(const Result& it) {
  fmt::print("{}{:>8.2f}{:>10.2f}{:>10.2f} {:<7}{:>6.1f}{:>7.0f}%{:>10.0f}%\n", label(*it.problem, it.dtype),
             it.planning * 1e6, it.timing.run * 1e6, it.timing.limit() * 1e6,
             it.timing.copy >= it.timing.arithmetic ? "memcpy" : "FMA",
             static_cast<double>(it.bytes) / it.timing.run / 1e9, it.timing.share() * 100, it.workspace_share() * 100);
  std::fflush(stdout);
}

void print_summary(const std::vector<Result>& results) {
  fmt::print("\n{:<24}{:>28}{:>20}\n", "operator", "share on large shapes", "largest workspace");
  for (auto first = results.begin(); first != results.end();) {
    const std::string& name = first->problem->operator_name;
    std::vector<double> shares;
    double workspace = 0;
    for (; first != results.end() && first->problem->operator_name == name; ++first) {
      if (first->problem->size == "large") shares.push_back(first->timing.share() * 100);
      workspace = std::max(workspace, first->workspace_share());
    }
    const std::string range =
        shares.empty() ? "" : fmt::format("{:.0f}% to {:.0f}%", std::ranges::min(shares), std::ranges::max(shares));
    fmt::print("{:<24}{:>28}{:>19.0f}%\n", name, range, workspace * 100);
  }
}

std::string to_json(const std::vector<Result>& results) {
  std::vector<std::string> rows;
  rows.reserve(results.size());
  for (const Result& it : results) {
    rows.push_back(fmt::format(
        R"(    {{"operator": "{}", "size": "{}", "problem": "{}", "dtype": "{}", "bytes": {}, "workspace_bytes": {}, )"
        R"("workspace_limit_bytes": {}, )"
        R"("plan_seconds": {:.4g}, "run_seconds": {:.4g}, "memcpy_seconds": {:.4g}, "arithmetic_seconds": {:.4g}, )"
        R"("share_of_limit": {:.4g}}})",
        it.problem->operator_name, it.problem->size, it.problem->description, name_of(it.dtype), it.bytes,
        it.workspace_bytes, it.workspace_limit, it.planning, it.timing.run, it.timing.copy, it.timing.arithmetic,
        it.timing.share()));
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

void run(const Options& options) {
  keep_freed_memory();
  pin_threads();
  std::ofstream json;
  if (!options.json.empty()) json.open(options.json);
  if (!json) fail("cannot write to {}", options.json);

  fmt::print("Operators on {} with {} threads. Times are medians, in microseconds.\n", vector_target(), thread_count());
  fmt::print("The workspace is shown as a share of its limit, which is 2% of the tensors plus 1 MB.\n");
  fmt::print("{}{:>8}{:>10}{:>10} {:<7}{:>6}{:>8}{:>11}\n", label("operator", "size", "problem", "dtype"), "plan",
             "run", "limit", "set by", "GB/s", "share", "workspace");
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
  print_summary(results);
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
