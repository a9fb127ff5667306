#include <gtest/gtest.h>

#include <algorithm>

#include "check.h"

namespace pullback::random_programs {
namespace {

Tally check_seeds(Engine engine, uint64_t count) {
  Tally tally;
  for (uint64_t seed = 0; seed < count; ++seed) {
    const std::optional<std::string> report = check_seed(seed, engine, tally);
    EXPECT_FALSE(report) << *report;
    if (report) break;
  }
  // A generator that made only trivial programs would pass too.
  EXPECT_GT(tally.with_gradient, tally.programs * 3 / 4);
  EXPECT_GT(tally.with_finite_differences, tally.programs / 2);
  EXPECT_GT(tally.with_neutral_code, tally.programs / 5);
  return tally;
}

TEST(RandomPrograms, HaveTheTrueGradientInTheInterpreter) {
  EXPECT_GT(check_seeds(Engine::Interpreter, 1500).with_checkpoints, 50);
}

TEST(RandomPrograms, HaveTheTrueGradientInVectorCode) {
  EXPECT_GT(check_seeds(Engine::Llvm, 150).with_checkpoints, 20);
}

TEST(RandomPrograms, HaveTheTrueGradientOnTheGpu) { EXPECT_GT(check_seeds(Engine::Cuda, 300).with_checkpoints, 60); }

void check_second_derivatives(Engine engine, uint64_t count) {
  Tally tally;
  for (uint64_t seed = 0; seed < count; ++seed) {
    const std::optional<std::string> report = check_seed(seed, engine, tally, check_second_order);
    ASSERT_FALSE(report) << *report;
  }
  EXPECT_GT(tally.with_gradient, tally.programs / 3);
  EXPECT_GT(tally.with_finite_differences, tally.programs / 2);
}

TEST(RandomPrograms, HaveTrueSecondDerivativesInTheInterpreter) { check_second_derivatives(Engine::Interpreter, 300); }

TEST(RandomPrograms, HaveTrueSecondDerivativesInVectorCode) { check_second_derivatives(Engine::Llvm, 12); }

TEST(RandomPrograms, HaveTrueSecondDerivativesOnTheGpu) { check_second_derivatives(Engine::Cuda, 12); }

int count(const Node& node, const std::function<bool(const Node&)>& matches) {
  int total = matches(node) ? 1 : 0;
  for (const Node& child : node.children) total += count(child, matches);
  return total;
}

TEST(RandomPrograms, ShrinkToTheirFault) {
  const auto has_break = [](const Program& program) {
    return std::ranges::any_of(program.kernels, [](const Node& kernel) {
      return count(kernel, [](const Node& node) { return node.kind == Kind::Break; }) > 0;
    });
  };
  uint64_t seed = 0;
  while (!has_break(generate(seed))) ++seed;
  const Program small = shrink(generate(seed), has_break);
  EXPECT_TRUE(has_break(small));
  EXPECT_TRUE(small.actions.empty());
  for (const Node& kernel : small.kernels) {
    EXPECT_EQ(count(kernel, [](const Node& node) { return node.kind == Kind::If || node.kind == Kind::Update; }), 0)
        << to_string(small);
  }
}

}  // namespace
}  // namespace pullback::random_programs
