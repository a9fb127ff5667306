#include <limits>

#include "ops/mhc/test_support.h"

namespace pullback {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::IsNan;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

PULLBACK_TEST_ON_EVERY_TARGET(Sinkhorn);

TEST_P(Sinkhorn, MatchesTheReference) {
  for_each_seed(150, [](Random& random) {
    const DType dtype = random.float_dtype();
    const reference::Sinkhorn model{random.one_in(2) ? random.pick<int64_t>({4, 8}) : random.length(9),
                                    random.pick<int64_t>({1, 2, 3, 20}), random.pick({0.0, 1e-6, 0.125})};
    const Shape tokens = random.one_in(2) ? Shape{random.length(100)} : random.shape(random.between(0, 3), 4);
    const Shape shape = followed_by(tokens, {model.size, model.size});
    const Array logits = random.input(dtype, shape);
    const Array grad_y = random.input(dtype, shape);
    Array y = random.output(dtype, shape);
    Array grad_logits = random.output(dtype, shape);
    run_both_ways(random, [&] { return plan_sinkhorn({logits, y, model.iters, model.eps}); }, {&y});
    run_both_ways(random, [&] { return plan_sinkhorn_backward({grad_y, logits, grad_logits, model.iters, model.eps}); },
                  {&grad_logits});
    const Values expected = model.forward(logits.values());
    expect_close(y, expected, expected, 8 + model.iters);
    expect_near_largest(grad_logits, model.backward(grad_y.values(), logits.values()), 8 + model.iters);
  });
}

// Two iterations are far from the limit, and a large eps far from zero, so neither may be overlooked.
TEST(SinkhornReference, MatchesFiniteDifferences) {
  Random random(1);
  for (const reference::Sinkhorn model : {reference::Sinkhorn{3, 1, 0}, {3, 2, 0.1}, {3, 20, 1e-6}}) {
    Values logits = random.values(18);
    const Values grad_y = random.values(18);
    expect_gradient(model.backward(grad_y, logits), logits, grad_y, [&] { return model.forward(logits); });
  }
}

TEST_P(Sinkhorn, LargeLogitsGiveNearlyTheIdentity) {
  for (const float large : {100.0F, 3e38F}) {
    const float logits[] = {large, 0, -large, large};
    const float grad_y[] = {1, 2, 3, 5};
    float result[4];
    sinkhorn({{logits, {2, 2}}, {result, {2, 2}}});
    EXPECT_THAT(result, ElementsAre(FloatNear(1, 1e-5), FloatNear(0, 1e-5), FloatNear(0, 1e-5), FloatNear(1, 1e-5)));
    sinkhorn_backward({{grad_y, {2, 2}}, {logits, {2, 2}}, {result, {2, 2}}});
    EXPECT_THAT(result, Each(FloatNear(0, 1e-5)));
  }
}

// The second column sums to less than the smallest normal float32, whose reciprocal overflows.
TEST_P(Sinkhorn, ATinyColumnStaysFiniteWithoutEps) {
  const float logits[] = {0, -90, 0, -90};
  const float grad_y[] = {1, 0, 0, 0};
  float result[4];
  sinkhorn({{logits, {2, 2}}, {result, {2, 2}}, 20, 0});
  EXPECT_THAT(result, Each(FloatNear(0.5, 1e-5)));
  sinkhorn_backward({{grad_y, {2, 2}}, {logits, {2, 2}}, {result, {2, 2}}, 20, 0});
  const auto up = FloatNear(0.125, 1e-5);
  const auto down = FloatNear(-0.125, 1e-5);
  EXPECT_THAT(result, ElementsAre(up, down, down, up));
}

TEST_P(Sinkhorn, NanStaysInItsMatrixAndMinusInfinityMasks) {
  const float logits[3][4] = {{0, std::nanf(""), 0, 0}, {0, -kInfinity, -kInfinity, 0}, {0, 0, kInfinity, 0}};
  float result[3][4];
  sinkhorn({{logits[0], {3, 2, 2}}, {result[0], {3, 2, 2}}, 20, 0});
  EXPECT_THAT(result, ElementsAre(Each(IsNan()), ElementsAre(1, 0, 0, 1), Each(IsNan())));
  const float one = 1;
  sinkhorn_backward({{&one, {3, 2, 2}, {0, 0, 0}}, {logits[0], {3, 2, 2}}, {result[0], {3, 2, 2}}, 20, 0});
  EXPECT_THAT(result, ElementsAre(Each(IsNan()), Each(0), Each(IsNan())));
}

TEST(SinkhornPlan, SaysWhatIsWrong) {
  const Tensor square = floats({5, 4, 4});
  EXPECT_REFUSAL(plan_sinkhorn({floats({4}), square}), "sinkhorn: logits has shape [4] but must be [..., N, N]");
  EXPECT_REFUSAL(plan_sinkhorn({floats({4, 3}), square}), "sinkhorn: logits has shape [4, 3] but must be [..., N, N]");
  EXPECT_REFUSAL(plan_sinkhorn({square, floats({4, 4})}),
                 "sinkhorn: y has shape [4, 4] but must be [5, 4, 4], like logits");
  EXPECT_REFUSAL(plan_sinkhorn({square, square, 0}), "sinkhorn: iters is 0 but must be from 1 to 10000");
  EXPECT_REFUSAL(plan_sinkhorn_backward({square, square, square, 10001}),
                 "sinkhorn_backward: iters is 10001 but must be from 1 to 10000");
  EXPECT_REFUSAL(plan_sinkhorn({square, square, 20, -1}), "sinkhorn: eps is -1 but must be finite and not negative");
  EXPECT_REFUSAL(plan_sinkhorn({square, square, 20, std::nan("")}),
                 "sinkhorn: eps is nan but must be finite and not negative");
}

}  // namespace
}  // namespace pullback
