#include "ops/mhc/test_support.h"

namespace pullback {
namespace {

PULLBACK_TEST_ON_EVERY_TARGET(MhcExpand);

TEST_P(MhcExpand, MatchesTheReference) {
  for_each_seed(150, [](Random& random) {
    const DType dtype = random.float_dtype();
    const Shape tokens = random.shape(random.between(0, 2), 3);
    const reference::MhcExpand model{element_count(tokens), random.one_in(2) ? 4 : random.length(9),
                                     random.length(700)};
    const Shape row = followed_by(tokens, {model.columns});
    const Shape streams = followed_by(tokens, {model.streams, model.columns});
    const Array x = random.bits(dtype, row);
    Array y = random.output(dtype, streams);
    run_both_ways(random, [&] { return plan_mhc_expand({x, y}); }, {&y});
    expect_copies(y, x, model.origins());

    const Array grad_y = random.input(dtype, streams);
    Array grad_x = random.output(dtype, row);
    run_both_ways(random, [&] { return plan_mhc_expand_backward({grad_y, grad_x}); }, {&grad_x});
    expect_close(grad_x, model.backward(grad_y.values()), model.backward(absolute(grad_y.values())), model.streams);
  });
}

TEST(MhcExpandReference, MatchesFiniteDifferences) {
  Random random(1);
  const reference::MhcExpand model{2, 3, 4};
  Values x = random.values(8);
  const Values grad_y = random.values(24);
  expect_gradient(model.backward(grad_y), x, grad_y, [&] { return model.forward(x); });
}

// A bfloat16 sum of ones stops at 256.
TEST_P(MhcExpand, RoundsItsSumOnce) {
  const BFloat16 one(1);
  BFloat16 sum;
  mhc_expand_backward({{&one, {1000, 1}, {0, 0}}, {&sum, {1}}});
  EXPECT_EQ(static_cast<float>(sum), 1000);
}

TEST(MhcExpandPlan, SaysWhatIsWrong) {
  EXPECT_REFUSAL(plan_mhc_expand({floats({8}), floats({8})}), "mhc_expand: y has shape [8] but must be [..., N, D]");
  EXPECT_REFUSAL(plan_mhc_expand_backward({floats({5, 4, 8}), floats({4, 8})}),
                 "mhc_expand_backward: grad_x has shape [4, 8] but must be [5, 8], since grad_y has shape [5, 4, 8]");
}

}  // namespace
}  // namespace pullback
