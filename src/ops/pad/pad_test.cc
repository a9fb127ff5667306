#include <algorithm>
#include <cmath>

#include "core/complex.h"
#include "ops/common/selection.h"
#include "ops/pad/reference.h"
#include "ops/remap/kernel.h"
#include "ops/testing/checks.h"
#include "ops/testing/fenced.h"

namespace pullback {
namespace {

using ::testing::ElementsAre;
using Pads = std::vector<int64_t>;
using enum PadMode;

PULLBACK_TEST_ON_EVERY_TARGET(Pad);

bool is_valid(int64_t n, int64_t left, int64_t right, PadMode mode) {
  const int64_t kept = n + std::min<int64_t>(left, 0) + std::min<int64_t>(right, 0);
  if (n + left + right < 0) return false;
  if (mode == Constant) return kept >= 0;
  if (mode == Circular) return kept >= 0 && left <= kept && right <= kept;
  return n >= 1 && (mode == Replicate || (left < n && right < n));
}

struct Problem {
  explicit Problem(Random& random)
      : mode(random.pick({Constant, Replicate, Replicate, Reflect, Circular})),
        shape(random.shape(random.between(1, 5), 6)) {
    // One long axis: the first makes small blocks repeat, the last makes rows outgrow a band.
    shape[random.pick<size_t>({0, shape.size() - 1})] = random.length(shape.size() < 3 ? 5000 : 200);
    // Enough small blocks, of rows longer than a few elements, for a table.
    const bool has_tiles = random.one_in(4);
    if (has_tiles) {
      shape = random.shape(random.between(2, 4), 6);
      shape.front() = random.between(64, 150);
      shape.back() = random.length(shape.size() < 4 ? 40 : 9);
    }
    for (int64_t axis = std::ssize(shape) - 1, first = random.between(has_tiles ? 1 : 0, axis); axis >= first; --axis) {
      if (shape[axis] == 0 && (mode == Replicate || mode == Reflect)) shape[axis] = 1;
      const int64_t most = !has_tiles && pads.size() < 4 && random.one_in(8) ? 40 : random.pick({0, 1, 3});
      int64_t left = 0;
      int64_t right = 0;
      do {
        left = random.between(-most, most);
        right = random.between(-most, most);
      } while (!is_valid(shape[axis], left, right, mode));
      pads.insert(pads.end(), {left, right});
    }
    padded = padded_shape(shape, pads, mode);
    origins = reference::pad_origins(shape, pads, mode);
  }

  PadMode mode;
  Shape shape;
  Pads pads;
  Shape padded;
  Origins origins;
};

TEST_P(Pad, ForwardMatchesTheReference) {
  for_each_seed(500, [](Random& random) {
    const Problem it(random);
    const DType dtype = random.any_dtype();
    const Array x = random.bits(dtype, it.shape);
    const Array value = random.bits(dtype, {});
    Array y = random.output(dtype, it.padded);
    const PadArguments arguments{x, it.pads, it.mode, given_if(it.mode == Constant && random.one_in(2), value), y};
    run_both_ways(random, [&] { return plan_pad(arguments); }, {&y});
    expect_copies(y, x, it.origins, arguments.value ? &value : nullptr);
  });
}

TEST_P(Pad, BackwardMatchesTheReference) {
  for_each_seed(600, [](Random& random) {
    const Problem it(random);
    const DType dtype =
        random.one_in(4) ? random.pick({DType::Complex32, DType::Complex64, DType::Complex128}) : random.float_dtype();
    const Array grad_y = random.input(dtype, it.padded);
    Array grad_x = random.output(dtype, it.shape);
    run_both_ways(random, [&] { return plan_pad_backward({grad_y, it.pads, it.mode, grad_x}); }, {&grad_x});

    const int64_t parts = real_dtype(dtype) == dtype ? 1 : 2;
    const Origins origins = parts == 1 ? it.origins : with_axis(it.origins, 2, {0, 1});
    expect_close(grad_x, scatter_add(grad_y.values(), origins, grad_x.size() * parts),
                 scatter_add(absolute(grad_y.values()), origins, grad_x.size() * parts), kShortSum);
  });
}

TEST(PadReference, MatchesFiniteDifferences) {
  Random random(1);
  for (const PadMode mode : {Constant, Replicate, Reflect, Circular}) {
    const Origins origins = reference::pad_origins({2, 3, 4}, {-1, 2, 2, 1}, mode);
    Values x = random.values(24);
    const Values grad_y = random.values(std::ssize(origins));
    expect_gradient(scatter_add(grad_y, origins, 24), x, grad_y, [&] { return gather(x, origins, 7); });
  }
}

Values forward(const Shape& shape, const Values& x, const Pads& pads, PadMode mode) {
  const Array y(DType::Float32, padded_shape(shape, pads, mode));
  pad({.x = Array::of(DType::Float32, shape, x), .pads = pads, .mode = mode, .y = y});
  return y.values();
}

// With grad_y = 1, 2, 3 and so on.
Values backward(const Shape& shape, const Pads& pads, PadMode mode) {
  const Shape padded = padded_shape(shape, pads, mode);
  const Array grad_x(DType::Float32, shape);
  pad_backward({Array::of(DType::Float32, padded, counting(element_count(padded))), pads, mode, grad_x});
  return grad_x.values();
}

void expect_axis(int64_t n, int64_t left, int64_t right, PadMode mode) {
  SCOPED_TRACE(::testing::PrintToString(Shape{n, left, right, static_cast<int64_t>(mode)}));
  const Pads pads{left, right};
  ASSERT_EQ(refusal([&] { padded_shape({n}, pads, mode); }) == "(accepted)", is_valid(n, left, right, mode));
  if (!is_valid(n, left, right, mode)) return;
  const Origins origins = reference::pad_origins({n}, pads, mode);
  EXPECT_EQ(forward({n}, counting(n), pads, mode), gather(counting(n), origins));
  EXPECT_EQ(backward({n}, pads, mode), scatter_add(counting(n + left + right), origins, n));
  const detail::Selection read = detail::read_by_pad({n}, pads, mode).at(0);
  for (int64_t i = 0; i < n; ++i)
    EXPECT_EQ(i >= read.first && i < read.first + read.count, std::ranges::count(origins, i) > 0) << i;
}

TEST(PadRules, HoldOnEverySmallAxis) {
  for (const PadMode mode : {Constant, Replicate, Reflect, Circular}) {
    for (int64_t n = 0; n <= 6; ++n) {
      for (int64_t left = -9; left <= 9; ++left) {
        for (int64_t right = -9; right <= 9; ++right) expect_axis(n, left, right, mode);
      }
    }
  }
}

TEST_P(Pad, GivesTheValuesWorkedOutOnPaper) {
  const struct {
    PadMode mode;
    Pads pads;
    Values y, grad_x;
  } cases[] = {
      {Constant, {-1, 2}, {20, 30, 40, 0, 0}, {0, 1, 2, 3}},    {Constant, {-4, 2}, {0, 0}, {0, 0, 0, 0}},
      {Replicate, {2, -1}, {10, 10, 10, 20, 30}, {6, 4, 5, 0}}, {Replicate, {-5, 3}, {40, 40}, {0, 0, 0, 3}},
      {Reflect, {-2, 3}, {30, 40, 30, 20, 10}, {5, 4, 4, 2}},   {Reflect, {3, -5}, {40, 30}, {0, 0, 2, 1}},
      {Circular, {-1, 2}, {20, 30, 40, 20, 30}, {0, 5, 7, 3}},  {Circular, {2, -1}, {20, 30, 10, 20, 30}, {3, 5, 7, 0}},
  };
  for (const auto& it : cases) {
    EXPECT_EQ(forward({4}, {10, 20, 30, 40}, it.pads, it.mode), it.y);
    EXPECT_EQ(backward({4}, it.pads, it.mode), it.grad_x);
  }
  EXPECT_THAT(forward({2, 3}, counting(6), {-1, 1, 1, 0}, Replicate), ElementsAre(2, 3, 3, 2, 3, 3, 5, 6, 6));
  EXPECT_THAT(backward({2, 3}, {-1, 1, 1, 0}, Replicate), ElementsAre(0, 5, 16, 0, 7, 17));
  EXPECT_THAT(backward({1, 1, 2, 1, 2}, {-1, 1, 0, 1, 1, -1}, Replicate), ElementsAre(0, 36, 0, 0));
}

TEST_P(Pad, CropsAndPadsInEveryMixOfTheSixDirections) {
  for (const Shape& shape : {Shape{2, 3, 4, 5}, Shape{2, 1, 3, 4, 5}}) {
    for (int mix = 0; mix < 729; ++mix) {
      Pads pads;
      for (int digits = mix; pads.size() < 6; digits /= 3)
        pads.push_back(digits % 3 == 0 ? -1 : digits % 3 == 1 ? 0 : 2);
      const Origins origins = reference::pad_origins(shape, pads, Replicate);
      ASSERT_EQ(backward(shape, pads, Replicate), scatter_add(counting(std::ssize(origins)), origins, 120)) << mix;
    }
  }
}

TEST_P(Pad, EmptyTensorsAreFine) {
  EXPECT_THAT(padded_shape({0, 2, 3}, {1, 1}, Replicate), ElementsAre(0, 2, 5));
  EXPECT_EQ(backward({0, 2, 3}, {1, 1}, Replicate), Values());
  EXPECT_EQ(backward({1, 1, 2, 2, 2}, {-1, -1, 0, 0, 0, 0}, Reflect), Values(8));
  EXPECT_EQ(forward({2, 0}, {}, {1, 2}, Constant), Values(6));
}

TEST_P(Pad, HugeAmountsThatCancelAreFine) {
  EXPECT_THAT(forward({4}, counting(4), {INT64_MAX, -INT64_MAX}, Replicate), ElementsAre(1, 1, 1, 1));
  EXPECT_THAT(backward({4}, {INT64_MIN, INT64_MAX}, Replicate), ElementsAre(0, 0, 0, 6));
}

TEST_P(Pad, SumsAreRoundedOnce) {
  const BFloat16 one(1);
  BFloat16 sum{};
  pad_backward({{&one, {1000}, {0}}, {0, 999}, Replicate, {&sum, {1}}});
  EXPECT_EQ(static_cast<float>(sum), 1000);
  const BFloat16 few[] = {BFloat16(256), one, one};
  pad_backward({{few, {3}}, {1, 1}, Replicate, {&sum, {1}}});
  EXPECT_EQ(static_cast<float>(sum), 258);
}

TEST_P(Pad, ReadsAnExpandedGradient) {
  const float one = 1;
  float grad_x[4];
  pad_backward({{&one, {4}, {0}}, {-1, 1}, Replicate, {grad_x, {4}}});
  EXPECT_THAT(grad_x, ElementsAre(0, 1, 1, 2));
}

TEST_P(Pad, NanReachesOnlyWhatDependsOnIt) {
  const float grad_y[] = {NAN, 1, 2, 3, INFINITY};
  float grad_x[4];
  pad_backward({{grad_y, {5}}, {-1, 2}, Replicate, {grad_x, {4}}});
  EXPECT_THAT(grad_x, ElementsAre(0, ::testing::IsNan(), 1, INFINITY));
}

// Short rows go by a table only if there are many, and tables differ between targets.
TEST_P(Pad, TheBitsOfAGradientDoNotDependOnItsBatch) {
  for_each_seed(40, [](Random& random) {
    const DType dtype = random.float_dtype();
    const PadMode mode = random.pick({Constant, Replicate, Reflect, Circular});
    const Pads pads{random.between(-1, 2), 1, 1, random.between(-1, 2), random.between(0, 1), 0};
    const Shape padded = padded_shape({1, 2, 4, 9}, pads, mode);
    Values values = random.values(element_count(padded));
    for (double& value : values) value = random.one_in(2) ? -0.0 : random.one_in(30) ? INFINITY : value;
    const Array grad_y = Array::of(dtype, padded, values);
    const Array one(dtype, {1, 2, 4, 9});
    pad_backward({grad_y, pads, mode, one});

    Tensor batch = grad_y;
    batch.shape[0] = 67;
    batch.strides[0] = 0;
    const Array many(dtype, {67, 2, 4, 9});
    pad_backward({batch, pads, mode, many});
    std::string expected;
    for (int64_t copy = 0; copy < 67; ++copy) expected += one.bytes();
    EXPECT_TRUE(many.bytes() == expected);
  });
}

TEST_P(Pad, ReadsNothingOutsideItsInput) {
  for_each_seed(150, [](Random& random) {
    const Problem it(random);
    const DType dtype = random.float_dtype();
    const Fenced x(dtype, it.shape, random.one_in(2));
    const Fenced y(dtype, it.padded, random.one_in(2));
    pad({.x = x, .pads = it.pads, .mode = it.mode, .y = y});
    const Array grad_x(dtype, it.shape);
    pad_backward({y, it.pads, it.mode, grad_x});
    EXPECT_EQ(grad_x.values(), Values(grad_x.size()));
  });
}

TEST(PadPlan, SaysWhatIsWrong) {
  const auto message = [](int64_t n, const Pads& pads, PadMode mode) {
    return refusal([&] { plan_pad({.x = floats({n}), .pads = pads, .mode = mode, .y = floats({1})}); });
  };
  EXPECT_EQ(message(4, {-5, 3}, Constant),
            "pad: pads has (-5, 3) for axis 0 of x, which has length 4, but that crops more than there is");
  EXPECT_THAT(message(4, {4, 0}, Reflect), ::testing::EndsWith("but a reflection must be shorter than the axis"));
  EXPECT_THAT(message(4, {3, -2}, Circular),
              ::testing::EndsWith("but a circular pad must not exceed the 2 elements that cropping leaves"));
  EXPECT_THAT(message(0, {1, 0}, Replicate), ::testing::EndsWith("but an empty axis has no element to repeat"));
  EXPECT_THAT(message(4, {INT64_MAX, INT64_MAX}, Replicate),
              ::testing::EndsWith("but the padded length overflows 64 bits"));
  EXPECT_THAT(message(4, {INT64_MIN, INT64_MIN}, Replicate), ::testing::EndsWith("but that crops more than there is"));
  EXPECT_EQ(
      message(4, {1, 1, 1}, Replicate),
      "pad: pads is [1, 1, 1] but must hold (left, right) pairs, at most one for each axis of x, which has shape [4]");
  EXPECT_EQ(message(4, {}, static_cast<PadMode>(9)),
            "pad: mode is 9 but must be Constant, Replicate, Reflect or Circular");
  EXPECT_REFUSAL(plan_pad({floats({4}), {}, Reflect, floats({}), floats({4})}),
                 "pad: value is given but only constant padding takes one");
  EXPECT_REFUSAL(plan_pad({floats({4}), {}, Constant, floats({2}), floats({4})}),
                 "pad: value has shape [2] but must have one element");
  EXPECT_REFUSAL(plan_pad_backward({floats({1, 0, 4, 4}), {1, 1, 1, 1}, Replicate, floats({1, 1, 2, 2})}),
                 "pad_backward: grad_y has shape [1, 0, 4, 4] but must be [1, 1, 4, 4], since grad_x has shape [1, 1, "
                 "2, 2] and pads is [1, 1, 1, 1]");
  const Tensor integers(nullptr, DType::Int8, {4});
  EXPECT_REFUSAL(plan_pad_backward({integers, {}, Replicate, integers}),
                 "pad_backward: grad_y has dtype int8 but must be float16, bfloat16, float32, float64, complex32, "
                 "complex64 or complex128");
}

}  // namespace
}  // namespace pullback
