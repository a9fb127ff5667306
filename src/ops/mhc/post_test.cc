#include <cmath>
#include <limits>

#include "ops/mhc/test_support.h"

namespace pullback {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Tensors = reference::MhcPost::Tensors;

PULLBACK_TEST_ON_EVERY_TARGET(MhcPost);

// The inputs, or their gradients.
struct Arrays {
  Array x, h_res, h_out, h_post;

  Tensors values() const { return {x.values(), h_res.values(), h_out.values(), h_post.values()}; }
};

Tensors absolute(const Tensors& it) {
  return {pullback::absolute(it.x), pullback::absolute(it.h_res), pullback::absolute(it.h_out),
          pullback::absolute(it.h_post)};
}

struct Problem {
  explicit Problem(Random& random)
      : dtype(random.float_dtype()),
        tokens(random.shape(random.between(0, 2), 3)),
        model{element_count(tokens), random.one_in(2) ? random.pick<int64_t>({2, 4, 6, 8}) : random.length(20),
              random.length(2300)} {}

  Shape shape(std::initializer_list<int64_t> last) const { return followed_by(tokens, last); }

  Arrays arrays(Random& random, Array (Random::*make)(DType, const Shape&)) const {
    const auto [count, n, d] = model;
    return {(random.*make)(dtype, shape({n, d})), (random.*make)(wide_dtype(dtype), shape({n, n})),
            (random.*make)(dtype, shape({d})), (random.*make)(wide_dtype(dtype), shape({n}))};
  }

  DType dtype;
  Shape tokens;
  reference::MhcPost model;
};

TEST_P(MhcPost, ForwardMatchesTheReference) {
  for_each_seed(200, [](Random& random) {
    const Problem it(random);
    const Arrays in = it.arrays(random, &Random::input);
    Array y = random.output(it.dtype, in.x.tensor().shape);
    const bool has_block = !random.one_in(4);
    const MhcPostArguments arguments{in.x, in.h_res, given_if(has_block, in.h_out), given_if(has_block, in.h_post), y};
    run_both_ways(random, [&] { return plan_mhc_post(arguments); }, {&y});

    Tensors values = in.values();
    if (!has_block) std::ranges::fill(values.h_post, 0);
    expect_close(y, it.model.forward(values), it.model.forward(absolute(values)), it.model.streams + 1);
  });
}

TEST_P(MhcPost, BackwardMatchesTheReference) {
  for_each_seed(300, [](Random& random) {
    const Problem it(random);
    const Arrays in = it.arrays(random, &Random::input);
    const Array grad_y = random.input(it.dtype, in.x.tensor().shape);
    Arrays grad = it.arrays(random, &Random::output);
    const auto often = [&](const Array& array) { return given_if(!random.one_in(4), array); };
    const MhcPostBackwardArguments arguments{grad_y,
                                             in.x,
                                             in.h_res,
                                             in.h_out,
                                             in.h_post,
                                             often(grad.x),
                                             often(grad.h_res),
                                             often(grad.h_out),
                                             often(grad.h_post)};
    run_both_ways(random, [&] { return plan_mhc_post_backward(arguments); },
                  {&grad.x, &grad.h_res, &grad.h_out, &grad.h_post});

    const Tensors expected = it.model.backward(grad_y.values(), in.values());
    const Tensors sizes = it.model.backward(pullback::absolute(grad_y.values()), absolute(in.values()));
    const int64_t roundings = std::min<int64_t>(it.model.columns, 512);
    if (arguments.grad_x) expect_close(grad.x, expected.x, sizes.x, it.model.streams);
    if (arguments.grad_h_res) expect_close(grad.h_res, expected.h_res, sizes.h_res, roundings);
    if (arguments.grad_h_out) expect_close(grad.h_out, expected.h_out, sizes.h_out, it.model.streams);
    if (arguments.grad_h_post) expect_close(grad.h_post, expected.h_post, sizes.h_post, roundings);
  });
}

TEST_P(MhcPost, AGradientIsTheSameWhicheverOthersAreAskedFor) {
  for_each_seed(40, [](Random& random) {
    const Problem it(random);
    const Arrays in = it.arrays(random, &Random::input);
    const Array grad_y = random.input(it.dtype, in.x.tensor().shape);
    const Arrays together = it.arrays(random, &Random::output);
    const Arrays alone = it.arrays(random, &Random::output);
    mhc_post_backward(
        {grad_y, in.x, in.h_res, in.h_out, in.h_post, together.x, together.h_res, together.h_out, together.h_post});
    mhc_post_backward({.grad_y = grad_y, .h_res = in.h_res, .grad_x = alone.x});
    mhc_post_backward({.grad_y = grad_y, .x = in.x, .grad_h_res = alone.h_res});
    EXPECT_EQ(alone.x.values(), together.x.values());
    EXPECT_EQ(alone.h_res.values(), together.h_res.values());
  });
}

TEST(MhcPostReference, MatchesFiniteDifferences) {
  Random random(1);
  const reference::MhcPost model{2, 3, 4};
  Tensors in{random.values(24), random.values(18), random.values(8), random.values(6)};
  const Values grad_y = random.values(24);
  const Tensors grad = model.backward(grad_y, in);
  for (const auto tensor : {&Tensors::x, &Tensors::h_res, &Tensors::h_out, &Tensors::h_post}) {
    expect_gradient(grad.*tensor, in.*tensor, grad_y, [&] { return model.forward(in); });
  }
}

TEST_P(MhcPost, AppliesTheTransposeOfAStridedMatrix) {
  const float x[] = {1, 2};
  const float stored[] = {1, 2, 3, 4};
  float y[2];
  mhc_post({.x = {x, {2, 1}}, .h_res = {stored, {2, 2}, {1, 2}}, .y = {y, {2, 1}}});
  EXPECT_THAT(y, ElementsAre(5, 11));
}

// A float16 sum of ones stops at 2048, and one float32 sum of tenths drifts.
TEST_P(MhcPost, LongSumsKeepTheirPrecision) {
  constexpr int64_t kColumns = 1 << 21;
  const Float16 one(1);
  const Float16 tenth(0.1);
  float dots[4];
  mhc_post_backward({.grad_y = {&one, {2, kColumns}, {0, 0}},
                     .x = Tensor(&tenth, {2, kColumns}, {0, 0}),
                     .grad_h_res = Tensor(dots, {2, 2})});
  EXPECT_THAT(dots, Each(static_cast<float>(tenth) * kColumns));
}

// Column 30 lies where the last pack overlaps its neighbour, on every target with vectors wider than 128 bits.
TEST_P(MhcPost, InfinityReachesOnlyWhatDependsOnIt) {
  constexpr int64_t kColumns = 35;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const DType dtype : kFloats) {
    Values gradients(2 * kColumns, 1);
    Values inputs = gradients;
    gradients[30] = kInfinity;
    inputs[kColumns + 31] = kInfinity;
    const Array grad_x(dtype, {2, kColumns});
    const Array grad_h_res(wide_dtype(dtype), {2, 2});
    mhc_post_backward({.grad_y = Array::of(dtype, {2, kColumns}, gradients),
                       .x = Array::of(dtype, {2, kColumns}, inputs),
                       .h_res = Array::of(wide_dtype(dtype), {2, 2}, Values(4, 1)),
                       .grad_x = grad_x,
                       .grad_h_res = grad_h_res});
    Values expected(2 * kColumns, 2);
    expected[30] = expected[kColumns + 30] = kInfinity;
    EXPECT_EQ(grad_x.values(), expected);
    EXPECT_THAT(grad_h_res.values(), ElementsAre(kInfinity, kColumns, kInfinity, kInfinity));
  }
}

TEST(MhcPostPlan, SaysWhatIsWrong) {
  const Tensor x(nullptr, DType::BFloat16, {5, 4, 8});
  const Tensor h_out(nullptr, DType::BFloat16, {5, 8});
  const Tensor h_res = floats({5, 4, 4});
  EXPECT_REFUSAL(plan_mhc_post({.x = floats({8}), .h_res = h_res, .y = x}),
                 "mhc_post: x has shape [8] but must be [..., N, D]");
  EXPECT_REFUSAL(plan_mhc_post({.x = x, .h_res = floats({5, 4, 3}), .y = x}),
                 "mhc_post: h_res has shape [5, 4, 3] but must be [5, 4, 4], since x has shape [5, 4, 8]");
  EXPECT_REFUSAL(plan_mhc_post({.x = x, .h_res = {nullptr, DType::BFloat16, {5, 4, 4}}, .y = x}),
                 "mhc_post: h_res has dtype bfloat16 but must be float32");
  EXPECT_REFUSAL(plan_mhc_post({.x = x, .h_res = h_res, .h_out = h_out, .y = x}),
                 "mhc_post: h_out is given, so h_post must be given too");
  EXPECT_REFUSAL(plan_mhc_post({x, h_res, floats({5, 8}), floats({5, 4}), x}),
                 "mhc_post: h_out has dtype float32 but must be bfloat16, like x");
  EXPECT_REFUSAL(plan_mhc_post_backward({.grad_y = x, .grad_x = x}),
                 "mhc_post_backward: grad_x is wanted, so h_res must be given too");
  EXPECT_REFUSAL(
      plan_mhc_post_backward({.grad_y = x, .h_out = h_out, .grad_h_post = floats({4, 5})}),
      "mhc_post_backward: grad_h_post has shape [4, 5] but must be [5, 4], since grad_y has shape [5, 4, 8]");
  EXPECT_REFUSAL(
      plan_mhc_post_backward({.grad_y = floats({1 << 30, 1}), .h_post = floats({1 << 30}), .grad_h_out = floats({1})}),
      "mhc_post_backward: grad_y has shape [1073741824, 1] but may have 8388608 streams at most");
}

}  // namespace
}  // namespace pullback
