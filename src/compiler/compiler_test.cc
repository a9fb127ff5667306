#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include "compiler/analysis/analysed_task.h"
#include "compiler/analysis/overwrites.h"
#include "compiler/autodiff/prepare.h"
#include "compiler/ir/parameters.h"
#include "compiler/ir/verifier.h"
#include "compiler/passes/pipeline.h"
#include "compiler/testing.h"
#include "pullback/error.h"

namespace pullback::compiler {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

using Compiler = KernelTest;

TEST_F(Compiler, TurnsVariablesAndJumpsIntoValues) {
  const Variable sum = b.declare(real(0));
  const Value k = begin_for(4);
  b.begin_if(b.binary(Op::Lt, real(9), b.get(sum)));
  b.break_loop();
  b.end_if();
  b.atomic(Op::Add, sum, load(x, {k}));
  b.end_loop();
  store(y, {i}, b.get(sum));
  EXPECT_EQ(show(lowered()), R"(parallel %0 in 0..16 {
  %1: f32 = loop %2 in 0..4 with %3 = 0 {
    %4: u1 = lt 9, %3
    %5: u1 = not %4
    %6: f32 = if %5 {
      %7: f32 = x[%2]
      %8: f32 = add %7, %3
      yield %8
    } else {
      yield %3
    }
    yield %5, %6
  }
  y[%0] = %1
}
)");
}

TEST_F(Compiler, KeepsAProductWithZeroSinceItMayBeNan) {
  store(y, {i}, b.binary(Op::Add, b.binary(Op::Mul, load(x, {i}), real(0)), real(0)));
  const std::string text = show(lowered());
  EXPECT_THAT(text, HasSubstr("mul"));
  EXPECT_THAT(text, Not(HasSubstr("add")));
}

TEST_F(Compiler, SumsRepeatedAdditionsInARegister) {
  add(y, {i}, real(1));
  add(y, {i}, load(x, {begin_for(4)}));
  b.end_loop();
  Task& task = lowered();
  optimise(kernel.signature, task);
  EXPECT_THAT(show(task), testing::EndsWith("  }\n  atomic add y[%0], %1\n}\n"));
  EXPECT_EQ(Accesses(task).all().size(), 2);
}

TEST_F(Compiler, ChoosesHowEachAdditionIsShared) {
  add(path, {t, i}, real(1));
  add(path, {plus(t, -1), b.cast(load(x, {i}), Type::I32)}, real(1));
  add(loss, {}, real(1));
  b.atomic(Op::Max, y, std::array{whole(3)}, real(1));
  const AnalysedTask task(kernel.signature, lowered());
  EXPECT_THAT(task.sharing,
              ElementsAre(Sharing::Owned, Sharing::Owned, Sharing::Scatter, Sharing::Reduction, Sharing::Contended));
}

TEST_F(Compiler, KnowsThatNeighboursMeetAndThatBlocksDoNot) {
  add(x, {i}, real(1));
  add(x, {plus(i, 1)}, real(1));
  add(y, {b.binary(Op::Add, b.binary(Op::Mul, i, whole(4)), b.binary(Op::Mod, t, whole(4)))}, real(1));
  add(y, {b.binary(Op::Add, b.binary(Op::Mul, i, whole(4)), begin_for(4))}, real(1));
  b.end_loop();
  const AnalysedTask task(kernel.signature, lowered());
  EXPECT_THAT(task.sharing, ElementsAre(Sharing::Scatter, Sharing::Scatter, Sharing::Owned, Sharing::Owned));
}

constexpr int kMany = 2 * Accesses::kMaxComparisons;

TEST_F(Compiler, StaysExactAboutManyAccessesThatDifferByConstants) {
  for (int k = 0; k < kMany; ++k) {
    store(path, {whole(k), i}, load(path, {whole(k + 1), i}));
    add(y, {plus(b.binary(Op::Mul, i, whole(kMany)), k)}, real(1));
  }
  const AnalysedTask task(kernel.signature, lowered());
  EXPECT_THAT(task.sharing, testing::Each(Sharing::Owned));
  EXPECT_EQ(find_overwrites(task.task, task.accesses).size(), kMany - 1);
  for (const Access& access : task.accesses.all()) {
    int comparisons = 0;
    EXPECT_FALSE(task.accesses.any_rival(access, Within::Iteration, kAllAccesses,
                                         [&](const Access&) { return ++comparisons > 2; }));
  }
}

TEST_F(Compiler, SeesThatManyAdditionsReachTheNextIterationByOne) {
  for (int k = 0; k <= kMany; ++k) add(y, {plus(b.binary(Op::Mul, i, whole(kMany)), k)}, real(1));
  const AnalysedTask task(kernel.signature, lowered());
  EXPECT_EQ(task.sharing.front(), Sharing::Scatter);
  EXPECT_EQ(task.sharing.back(), Sharing::Scatter);
}

TEST_F(Compiler, GivesUpOnTheSafeSideAmongTooManyRivals) {
  for (int k = 0; k < kMany; ++k) store(y, {b.cast(load(path, {whole(k), i}), Type::I32)}, real(1));
  const AnalysedTask task(kernel.signature, lowered());
  const auto pairs = find_overwrites(task.task, task.accesses);
  EXPECT_EQ(pairs.size(), kMany);
  for (const auto& [access, overwriter] : pairs) EXPECT_EQ(access, overwriter);
}

TEST_F(Compiler, NumbersTheValuesOfEachTaskAfresh) {
  for (int k = 0; k < 100; ++k) {
    b.end_loop();
    store(y, {begin_for(16)}, real(k));
  }
  EXPECT_LT(lowered().value_count, 20);
}

TEST_F(Compiler, BoundsIndicesAtLaunch) {
  store(path, {b.binary(Op::Mod, t, whole(2)), plus(i, -1)}, real(1));
  const AnalysedTask task(kernel.signature, lowered());
  std::vector<Interval> bounds;
  task.ranges.evaluate(std::array{Scalar{7}}, std::array{Interval{0, 15}}, bounds);
  const std::span<const Value> indices = task.accesses.all()[0].instruction->indices();
  const auto ends = [](Interval interval) { return std::pair(interval.low, interval.high); };
  EXPECT_THAT(ends(bounds[task.ranges.slot(indices[0])]), testing::Pair(1, 1));
  EXPECT_THAT(ends(bounds[task.ranges.slot(indices[1])]), testing::Pair(-1, 14));
  EXPECT_THAT(ends(task.ranges.always(indices[0])), testing::Pair(0, 1));
}

TEST_F(Compiler, KeepsOnlyTheOverwrittenValuesThatTheReverseNeeds) {
  store(x, {i}, b.binary(Op::Mul, load(x, {i}), real(2)));
  store(y, {i}, b.unary(Op::Sin, load(y, {i})));
  store(path, {t, i}, b.unary(Op::Sin, load(path, {plus(t, -1), i})));
  const Task& task = lowered();
  int keeps = 0;
  const TapedTask taped = prepare_for_tape(kernel.signature, task);
  walk(taped.task.body, [&](const Instruction& instruction) { keeps += instruction.op == Op::Keep ? 1 : 0; });
  EXPECT_EQ(keeps, 1) << show(taped.task);
}

TEST_F(Compiler, PushesNothingForALinearSum) {
  const Variable sum = b.declare(real(0));
  b.atomic(Op::Add, sum, b.unary(Op::Sin, load(x, {begin_for(16)})));
  b.end_loop();
  store(y, {i}, b.get(sum));
  const Task& task = lowered();
  const std::string text = show(prepare_for_tape(kernel.signature, task).widest_reverse);
  EXPECT_THAT(text, HasSubstr("cos"));
  EXPECT_THAT(text, Not(HasSubstr("push")));
}

TEST_F(Compiler, PassesLocalsBetweenTasksThroughBuffersWithGradients) {
  b.end_loop();
  const Value gain = b.unary(Op::Exp, load(loss, {}));
  store(y, {b.binary(Op::Add, begin_for(16), t)}, gain);
  lowered();
  EXPECT_EQ(print(kernel), R"(serial {
  %0: f32 = loss[]
  %1: f32 = exp %0
  local4[] = %1
}
parallel %0 in 0..16 {
  %1: f32 = local4[]
  %2: i32 = add %0, param0
  y[%2] = %1
}
)");
  EXPECT_TRUE(kernel.signature.buffers[4].has_gradient);
}

TEST_F(Compiler, TheHostWorksOutBoundsThatFollowFromParametersExactly) {
  const auto fill_up_to = [&](Value end) {
    b.end_loop();
    store(y, b.begin_for(std::array{Builder::Range(whole(0), end)}), real(1));
  };
  b.end_loop();
  const Value half = b.binary(Op::FloorDiv, plus(t, -1), whole(2));
  const Value chosen = b.select(b.binary(Op::Lt, half, whole(3)), b.binary(Op::Mul, half, real(1.5)), real(7));
  const Value approximate = b.unary(Op::Exp, t);
  begin_for(1);
  fill_up_to(chosen);
  fill_up_to(approximate);
  lowered();
  ASSERT_EQ(kernel.tasks.size(), 3);
  EXPECT_EQ(kernel.tasks[2].axes[0].end.kind, Bound::Kind::Local);
  const Bound end = kernel.tasks[0].axes[0].end;
  ASSERT_EQ(end.kind, Bound::Kind::Parameter);
  for (const auto& [time, expected] : {std::pair(-4, -4), {4, 1}, {6, 3}, {99, 7}}) {
    std::vector<Scalar> parameters(kernel.signature.parameters.size(), Scalar::of_int(Type::I32, time));
    derive_parameters(kernel.signature, parameters);
    EXPECT_EQ(parameters[end.value].as_int(), expected);
  }
}

TEST_F(Compiler, ABufferWithAnOpenAxisAcceptsOtherLengthsAlongThatAxisOnly) {
  const std::array nesting{0, 1};
  const auto layout = [](int64_t rows, int64_t columns, std::array<int, 2> order) {
    return Layout(std::array{rows, columns}, std::array<int64_t, 2>{}, order, 1);
  };
  b.open_axes(path.buffer, std::array{1}, nesting);
  store(y, {i}, real(1));
  lowered();
  const Buffer& buffer = kernel.signature.buffers[path.buffer];
  EXPECT_TRUE(buffer.extent(0).is_constant() && buffer.stride(1).is_constant());
  EXPECT_FALSE(accepts(buffer, layout(9, 16, nesting)));
  EXPECT_FALSE(accepts(buffer, layout(8, 16, {1, 0})));
  for (const Layout& other : {layout(8, 5, nesting), layout(8, 0, nesting)}) {
    ASSERT_TRUE(accepts(buffer, other));
    std::vector<Scalar> parameters(kernel.signature.parameters.size());
    set_lengths(buffer, other, parameters);
    EXPECT_EQ(layout_in(buffer, parameters), other);
  }
}

TEST_F(Compiler, BuilderNamesTheMistake) {
  EXPECT_THAT([&] { load(path, {i}); }, ThrowsMessage<InvalidArgument>(HasSubstr("path has 2 axes but got 1 indices")));
  EXPECT_THAT([&] { load(x, {real(1)}); }, ThrowsMessage<InvalidArgument>(HasSubstr("index of x is f32")));
  EXPECT_THAT([&] { b.begin_if(real(1)); }, ThrowsMessage<InvalidArgument>(HasSubstr("a condition is f32")));
  EXPECT_THAT([&] { b.break_loop(); }, ThrowsMessage<InvalidArgument>(HasSubstr("cannot end a parallel loop")));
}

TEST_F(Compiler, BuilderRefusesTooManyOperationsEvenIfTheyMakeNoValues) {
  const Value one = real(1);
  const auto store_often = [&](int times) {
    for (int k = 0; k < times; ++k) store(loss, {}, one);
  };
  store_often(999'000);
  EXPECT_THAT([&] { store_often(1001); }, ThrowsMessage<Unsupported>(HasSubstr("more than 1000000 operations")));
}

TEST_F(Compiler, BuilderRefusesNestingThatIsTooDeep) {
  for (int depth = 0; depth < 64; ++depth) begin_for(2);
  EXPECT_THAT([&] { begin_for(2); }, ThrowsMessage<Unsupported>(HasSubstr("serial loops nest more than 64 deep")));
  const auto nest = [&] {
    for (int depth = 0; depth < 1000; ++depth) b.begin_if(t);
  };
  EXPECT_THAT(nest, ThrowsMessage<Unsupported>(HasSubstr("early exits nest more than 1000 deep")));
}

TEST_F(Compiler, VerifierRejectsBrokenCode) {
  b.begin_if(b.binary(Op::Lt, i, t));
  store(y, {i}, b.unary(Op::Sqrt, load(x, {i})));
  b.end_if();
  const Task& good = lowered();
  const auto expect_rejected = [&](const char* rule, const auto& damage) {
    Task task = good;
    damage(task.body.instructions, task.body.instructions.back().regions[0].instructions);
    EXPECT_THAT([&] { verify(kernel.signature, task); }, ThrowsMessage<InternalError>(HasSubstr(rule)));
  };
  expect_rejected("not visible", [](auto& outer, auto& arm) { outer.push_back(Instruction(arm.back())); });
  expect_rejected("defined once", [](auto&, auto& arm) { arm.push_back(Instruction(arm.front())); });
  expect_rejected("not defined on this type", [](auto&, auto& arm) { arm[1].op = Op::Not; });
  expect_rejected("no such component", [](auto&, auto& arm) { arm[0].place.component = 1; });
  expect_rejected("each arm yields", [](auto& outer, auto& arm) { outer.back().regions[0].yields = arm[0].results; });
}

TEST(Layout, RefusesWhatIsTooLarge) {
  const auto make = [](const std::vector<int64_t>& shape) {
    Layout(shape, std::array<int64_t, 2>{}, std::array{0, 1}, 1);
  };
  make({46340, 46340});
  EXPECT_THAT([&] { make({1 << 25, 1 << 25}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("more than 2147483647 elements")));
}

}  // namespace
}  // namespace pullback::compiler
