#include <cmath>
#include <limits>

#include "ops/modulate/job.h"
#include "ops/modulate/npu.h"
#include "ops/modulate/test_support.h"

namespace pullback {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

PULLBACK_TEST_ON_EVERY_TARGET(Modulate);
PULLBACK_TEST_ON_EVERY_TARGET(GatedResidual);

TEST_P(Modulate, ForwardMatchesTheReference) {
  for_each_seed(100, [](Random& random) {
    const ModulateProblem it(random);
    const Array x = random.input(it.dtype, it.shape);
    const Array scale = random.input(it.coefficient_dtype(random), it.per_column);
    const Array shift = random.input(it.coefficient_dtype(random), it.per_column);
    Array y = random.output(it.dtype, it.shape);
    const ModulateArguments arguments{x, given_if(!random.one_in(4), scale), given_if(!random.one_in(4), shift), y};
    run_both_ways(random, [&] { return plan_modulate(arguments); }, {&y});

    const Values scales = arguments.scale ? scale.values() : it.zeros();
    const Values shifts = arguments.shift ? shift.values() : it.zeros();
    expect_close(y, it.model.forward(x.values(), scales, shifts),
                 it.model.forward(absolute(x.values()), absolute(scales), absolute(shifts)), 3);
  });
}

TEST_P(Modulate, BackwardMatchesTheReference) {
  for_each_seed(120, [](Random& random) {
    const ModulateProblem it(random);
    const Array grad_y = random.input(it.dtype, it.shape);
    const Array x = random.input(it.dtype, it.shape);
    const Array scale = random.input(it.coefficient_dtype(random), it.per_column);
    Array grad_x = random.output(it.dtype, it.shape);
    Array grad_scale = random.output(scale.tensor().dtype, it.per_column);
    Array grad_shift = random.output(it.coefficient_dtype(random), it.per_column);
    const ModulateBackwardArguments arguments{.grad_y = grad_y,
                                              .x = x,
                                              .scale = given_if(!random.one_in(4), scale),
                                              .grad_x = given_if(!random.one_in(4), grad_x),
                                              .grad_scale = given_if(!random.one_in(4), grad_scale),
                                              .grad_shift = given_if(!random.one_in(4), grad_shift)};
    run_both_ways(random, [&] { return plan_modulate_backward(arguments); }, {&grad_x, &grad_scale, &grad_shift});

    const Values scales = arguments.scale ? scale.values() : it.zeros();
    const auto expected = it.model.backward(grad_y.values(), x.values(), scales);
    const auto sizes = it.model.backward(absolute(grad_y.values()), absolute(x.values()), absolute(scales));
    const int64_t roundings = std::min(it.model.rows, ModulateJob::kBlockRows) + 2;
    if (arguments.grad_x) expect_close(grad_x, expected.x, sizes.x, 2);
    if (arguments.grad_scale) expect_close(grad_scale, expected.scale, sizes.scale, roundings);
    if (arguments.grad_shift) expect_close(grad_shift, expected.shift, sizes.shift, roundings);
  });
}

TEST(ModulateReference, MatchesFiniteDifferences) {
  Random random(1);
  const reference::Modulate model{2, 3, 4};
  Values x = random.values(24);
  Values scale = random.values(8);
  Values shift = random.values(8);
  const Values grad_y = random.values(24);
  const auto grad = model.backward(grad_y, x, scale);
  const auto forward = [&] { return model.forward(x, scale, shift); };
  expect_gradient(grad.x, x, grad_y, forward);
  expect_gradient(grad.scale, scale, grad_y, forward);
  expect_gradient(grad.shift, shift, grad_y, forward);
}

TEST_P(Modulate, TheNpuFormHasThePublishedFactor) {
  const Array grad_y = Array::of(DType::Float32, {2, 1, 1}, {10, 20});
  const Array scale = Array::of(DType::Float32, {2, 1}, {20, 30});
  const Array grad_x(DType::Float32, {2, 1, 1});
  modulate_backward({.grad_y = grad_y, .scale = scale, .grad_x = grad_x});
  EXPECT_THAT(grad_x.values(), ElementsAre(210, 620));
  plan_npu_modulate_backward({.grad_y = grad_y, .scale = scale, .grad_x = grad_x}).run();
  EXPECT_THAT(grad_x.values(), ElementsAre(200, 600));
  plan_npu_modulate_backward({.grad_y = grad_y, .grad_x = grad_x}).run();
  EXPECT_THAT(grad_x.values(), ElementsAre(10, 20));
}

TEST_P(Modulate, SumsDoNotDependOnTheStrides) {
  for_each_seed(20, [](Random& random) {
    const ModulateProblem it(random);
    const Array strided = random.input(it.dtype, it.shape);
    const Array dense = Array::of(it.dtype, it.shape, strided.values());
    const Array from_strided = random.output(it.dtype, it.per_column);
    const Array from_dense(it.dtype, it.per_column);
    modulate_backward({.grad_y = strided, .x = strided, .grad_scale = from_strided});
    modulate_backward({.grad_y = dense, .x = dense, .grad_scale = from_dense});
    EXPECT_EQ(from_strided.bytes(), from_dense.bytes());
  });
}

TEST_P(Modulate, NoIntermediateIsRoundedTo16Bits) {
  const Array y(DType::BFloat16, {1, 1});
  modulate({Array::of(DType::BFloat16, {1, 1}, {256}), Array::of(DType::BFloat16, {1}, {0x1p-9}),
            Array::of(DType::BFloat16, {1}, {-256}), y});
  EXPECT_THAT(y.values(), ElementsAre(0.5));
}

// One running float32 sum of these would be off by several per cent.
TEST_P(Modulate, ErrorDoesNotGrowWithTheLengthOfASum) {
  constexpr int64_t kRows = 1 << 22;
  const float tenth = 0.1F;
  float sum = 0;
  modulate_backward({.grad_y = {&tenth, {kRows, 1}, {0, 0}}, .grad_shift = Tensor(&sum, {1})});
  EXPECT_NEAR(sum / (double{tenth} * kRows), 1, 2e-6);
}

TEST_P(Modulate, NanAndInfinityReachOnlyWhatDependsOnThem) {
  constexpr int64_t kColumns = 37;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const DType dtype : kFloats) {
    Values gradients(2 * kColumns, 1);
    Values inputs = gradients;
    gradients[30] = kInfinity;
    inputs[kColumns + 31] = std::nan("");
    const Array grad_x(dtype, {2, kColumns});
    const Array grad_scale(dtype, {kColumns});
    const Array grad_shift(dtype, {kColumns});
    modulate_backward({Array::of(dtype, {2, kColumns}, gradients),
                       Array::of(dtype, {2, kColumns}, inputs),
                       {},
                       {},
                       grad_x,
                       grad_scale,
                       grad_shift});
    EXPECT_EQ(grad_x.values(), gradients);
    Values sums(kColumns, 2);
    sums[30] = kInfinity;
    EXPECT_EQ(grad_shift.values(), sums);
    sums[31] = std::nan("");
    EXPECT_THAT(grad_scale.values(), ::testing::Pointwise(::testing::NanSensitiveDoubleEq(), sums));
  }
}

TEST_P(Modulate, GradientsMayBeColumnSlicesOfOneTensor) {
  const Array ones = Array::of(DType::Float32, {2, 3, 4}, Values(24, 1));
  std::vector<float> packed(16);
  modulate_backward({.grad_y = ones,
                     .x = ones,
                     .grad_scale = Tensor(&packed[0], {2, 4}, {8, 1}),
                     .grad_shift = Tensor(&packed[4], {2, 4}, {8, 1})});
  EXPECT_THAT(packed, Each(3));
}

TEST(ModulatePlan, NeedsLittleWorkspace) {
  set_thread_count(64);
  for (const Shape& shape : kWorkspaceShapes) {
    const Tensor rows(nullptr, DType::BFloat16, shape);
    const Tensor sums(nullptr, DType::BFloat16, {shape[0], shape[2]});
    const Plan plan = plan_modulate_backward({rows, rows, sums, sums, rows, sums, sums});
    EXPECT_LE(plan.workspace_size(), (element_count(shape) * 6 + shape[0] * shape[2] * 8) / 50 + 1'000'000);
  }
  set_thread_count(0);
}

TEST(ModulatePlan, SaysWhatIsWrong) {
  const Tensor x = floats({2, 3, 4});
  const Tensor integers(nullptr, DType::Int32, {2, 3, 4});
  EXPECT_REFUSAL(plan_modulate({.x = integers, .y = integers}),
                 "modulate: x has dtype int32 but must be float16, bfloat16, float32 or float64");
  EXPECT_REFUSAL(plan_modulate({.x = floats({4}), .y = floats({4})}),
                 "modulate: x has shape [4] but must be [..., L, D]");
  EXPECT_REFUSAL(plan_modulate({.x = x, .y = floats({2, 4, 3})}),
                 "modulate: y has shape [2, 4, 3] but must be [2, 3, 4], like x");
  EXPECT_REFUSAL(plan_modulate({.x = x, .scale = floats({2, 3}), .y = x}),
                 "modulate: scale has shape [2, 3] but must be [2, 4], since x has shape [2, 3, 4]");
  EXPECT_REFUSAL(plan_modulate({.x = x, .shift = x, .y = x}),
                 "modulate: shift has shape [2, 3, 4] but must be [2, 1, 4], since x has shape [2, 3, 4]");
  EXPECT_REFUSAL(plan_modulate({.x = x, .scale = Tensor(nullptr, DType::Float64, {2, 4}), .y = x}),
                 "modulate: scale has dtype float64 but must be float16, bfloat16 or float32");
  const Tensor doubles(nullptr, DType::Float64, {2, 3, 4});
  EXPECT_REFUSAL(plan_modulate({.x = doubles, .scale = floats({2, 4}), .y = doubles}),
                 "modulate: scale has dtype float32 but must be float64, like x");
  EXPECT_REFUSAL(plan_modulate_backward({.grad_y = x, .grad_scale = floats({2, 4})}),
                 "modulate_backward: grad_scale is wanted, so x must be given too");
  EXPECT_REFUSAL(plan_modulate_backward({.grad_y = x, .shift = floats({2, 4}), .grad_shift = floats({2, 1, 4})}),
                 "modulate_backward: grad_shift has shape [2, 1, 4] but must be [2, 4], like shift");
  EXPECT_REFUSAL(plan_modulate_backward({.grad_y = x, .x = floats({2, 5, 4})},
                                        {"mine", {{"x", "input"}, {"grad_y", "grad_output"}}}),
                 "mine: input has shape [2, 5, 4] but must be [2, 3, 4], like grad_output");
}

TEST_P(GatedResidual, MatchesTheReference) {
  for_each_seed(80, [](Random& random) {
    const ModulateProblem it(random);
    const reference::GatedResidual model{it.model};
    const Array x = random.input(it.dtype, it.shape);
    const Array gate = random.input(it.coefficient_dtype(random), it.per_column);
    const Array branch = random.input(it.dtype, it.shape);
    const Values xs = x.values(), gates = gate.values(), branches = branch.values();
    Array y = random.output(it.dtype, it.shape);
    run_both_ways(random, [&] { return plan_gated_residual({x, gate, branch, y}); }, {&y});
    expect_close(y, model.forward(xs, gates, branches),
                 model.forward(absolute(xs), absolute(gates), absolute(branches)), 2);

    Array grad_gate = random.output(gate.tensor().dtype, it.per_column);
    Array grad_branch = random.output(it.dtype, it.shape);
    const bool wants_gate = !random.one_in(4), wants_branch = !random.one_in(4);
    const GatedResidualBackwardArguments arguments{x, given_if(wants_branch, gate), given_if(wants_gate, branch),
                                                   given_if(wants_gate, grad_gate),
                                                   given_if(wants_branch, grad_branch)};
    run_both_ways(random, [&] { return plan_gated_residual_backward(arguments); }, {&grad_gate, &grad_branch});
    const auto expected = model.backward(xs, gates, branches);
    const auto sizes = model.backward(absolute(xs), absolute(gates), absolute(branches));
    if (wants_gate)
      expect_close(grad_gate, expected.gate, sizes.gate, std::min(it.model.rows, ModulateJob::kBlockRows) + 2);
    if (wants_branch) expect_close(grad_branch, expected.branch, sizes.branch, 1);
  });
}

TEST_P(GatedResidual, NoIntermediateIsRoundedTo16Bits) {
  const auto one = [](double value) { return Array::of(DType::BFloat16, {1, 1}, {value}); };
  const Array y(DType::BFloat16, {1, 1});
  gated_residual({one(-1), one(1 + 0x1p-7), one(1 - 0x1p-7), y});
  EXPECT_THAT(y.values(), ElementsAre(-0x1p-14));
}

TEST(GatedResidualReference, MatchesFiniteDifferences) {
  Random random(2);
  const reference::GatedResidual model{{2, 3, 4}};
  Values x = random.values(24);
  Values gate = random.values(8);
  Values branch = random.values(24);
  const Values grad_y = random.values(24);
  const auto grad = model.backward(grad_y, gate, branch);
  const auto forward = [&] { return model.forward(x, gate, branch); };
  expect_gradient(grad_y, x, grad_y, forward);
  expect_gradient(grad.gate, gate, grad_y, forward);
  expect_gradient(grad.branch, branch, grad_y, forward);
}

TEST(GatedResidualPlan, SaysWhatIsWrong) {
  const Tensor x = floats({2, 3, 4});
  const Tensor gate = floats({2, 4});
  EXPECT_REFUSAL(plan_gated_residual({x, floats({4}), x, x}),
                 "gated_residual: gate has shape [4] but must be [2, 4], since x has shape [2, 3, 4]");
  EXPECT_REFUSAL(plan_gated_residual({x, gate, Tensor(nullptr, DType::BFloat16, {2, 3, 4}), x}),
                 "gated_residual: branch has dtype bfloat16 but must be float32, like x");
  EXPECT_REFUSAL(plan_gated_residual_backward({.grad_y = x, .grad_gate = gate}),
                 "gated_residual_backward: grad_gate is wanted, so branch must be given too");
  EXPECT_REFUSAL(plan_gated_residual_backward({.grad_y = x, .grad_branch = x}),
                 "gated_residual_backward: grad_branch is wanted, so gate must be given too");
}

}  // namespace
}  // namespace pullback
