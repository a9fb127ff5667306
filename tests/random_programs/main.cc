// Checks a range of seeds. It says how far it has got, so that a run can be resumed or split between processes.
#include <fmt/core.h>

#include <charconv>
#include <cstdio>
#include <string_view>

#include "check.h"

namespace {

using namespace pullback::random_programs;

bool parse(std::string_view text, uint64_t& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

int run(Engine engine, uint64_t first, uint64_t end, decltype(&check) judge) {
  constexpr uint64_t kReportEvery = 500;
  Tally tally;
  int failures = 0;
  for (uint64_t seed = first; seed < end; ++seed) {
    if (const std::optional<std::string> report = check_seed(seed, engine, tally, judge)) {
      fmt::print("{}\n", *report);
      ++failures;
    }
    if ((seed + 1) % kReportEvery == 0 || seed + 1 == end) {
      fmt::print(
          "seeds {} to {}: {} failed; {} had a gradient, {} neutral code, {} finite differences, {} checkpoints; {} "
          "redrawn\n",
          first, seed, failures, tally.with_gradient, tally.with_neutral_code, tally.with_finite_differences,
          tally.with_checkpoints, tally.redrawn);
    }
    std::fflush(stdout);
  }
  return failures == 0 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const bool is_second = argc == 5 && argv[4] == std::string_view("second");
  const std::string_view engine = argc == 4 || is_second ? argv[1] : "";
  uint64_t first = 0;
  uint64_t end = 0;
  if ((engine != "interpreter" && engine != "llvm" && engine != "cuda") || !parse(argv[2], first) ||
      !parse(argv[3], end)) {
    fmt::print(stderr, "usage: pullback_random_programs interpreter|llvm|cuda FIRST_SEED END_SEED [second]\n");
    return 2;
  }
  return run(engine == "cuda"   ? Engine::Cuda
             : engine == "llvm" ? Engine::Llvm
                                : Engine::Interpreter,
             first, end, is_second ? check_second_order : check);
}
