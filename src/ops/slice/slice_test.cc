#include "ops/slice/reference.h"
#include "ops/testing/checks.h"
#include "ops/testing/fenced.h"

namespace pullback {
namespace {

using ::testing::ElementsAre;

PULLBACK_TEST_ON_EVERY_TARGET(StridedSlice);

void add_range(Random& random, int64_t n, Slice& slice) {
  const int64_t step = random.one_in(2) ? 1 : random.pick({-1, -1, 2, 2, 3, 4, 5, -2, -3, 70, 2500});
  int64_t begin = step > 0 ? 0 : -1;
  int64_t end = step > 0 ? n : -n - 1;
  if (random.one_in(3)) begin = random.between(-n - 2, n + 2);
  if (random.one_in(4)) end = random.one_in(2) ? begin + step : random.between(-n - 2, n + 2);
  slice.begin.push_back(begin);
  slice.end.push_back(end);
  slice.strides.push_back(step);
}

Origins inverse_of(const Origins& origins, int64_t count) {
  Origins inverse(count, kNowhere);
  for (int64_t i = 0; i < std::ssize(origins); ++i) inverse[origins[i]] = i;
  return inverse;
}

TEST_P(StridedSlice, MatchesTheReferenceInBothDirections) {
  for_each_seed(1000, [](Random& random) {
    const DType dtype = random.any_dtype();
    Shape shape = random.shape(random.one_in(10) ? 8 : random.between(0, 4), 3);
    if (!shape.empty() && shape.size() < 8)
      shape[random.between(0, std::ssize(shape) - 1)] = random.length(shape.size() < 3 ? 9000 : 300);
    Slice slice;
    for (const int64_t length : shape) add_range(random, length, slice);
    const Origins origins = reference::slice_origins(shape, slice);

    const Array x = random.bits(dtype, shape);
    Array y = random.output(dtype, sliced_shape(shape, slice));
    run_both_ways(random, [&] { return plan_strided_slice({x, slice, y}); }, {&y});
    expect_copies(y, x, origins);

    const Array grad_y = random.bits(dtype, y.tensor().shape);
    Array grad_x = random.output(dtype, shape);
    run_both_ways(random, [&] { return plan_strided_slice_backward({grad_y, slice, grad_x}); }, {&grad_x});
    expect_copies(grad_x, grad_y, inverse_of(origins, x.size()));
  });
}

TEST_P(StridedSlice, ReadsNothingOutsideItsInput) {
  for_each_seed(300, [](Random& random) {
    const DType dtype = random.any_dtype();
    const Shape shape{random.pick({1, 3, 200}), random.length(400)};
    Slice slice;
    for (const int64_t length : shape) add_range(random, length, slice);
    const Fenced x(dtype, shape, random.one_in(2));
    const Fenced y(dtype, sliced_shape(shape, slice), random.one_in(2));
    strided_slice({x, slice, y});
    const Array grad_x(dtype, shape);
    strided_slice_backward({y, slice, grad_x});
    EXPECT_EQ(grad_x.bytes().find_first_not_of('\0'), std::string::npos);
  });
}

TEST_P(StridedSlice, RangesMayNameAnyAxesInAnyOrder) {
  for_each_seed(200, [](Random& random) {
    const DType dtype = random.any_dtype();
    const int64_t rank = random.between(0, 4);
    const Shape shape = random.shape(rank, 9);
    Slice every_axis;
    Ranges ranges;
    for (int64_t axis = 0; axis < rank; ++axis) {
      add_range(random, shape[axis], every_axis);
      if (every_axis.begin[axis] == 0 && every_axis.end[axis] == shape[axis] && every_axis.strides[axis] == 1) continue;
      const int64_t place = random.between(0, std::ssize(ranges.axes));
      ranges.axes.insert(ranges.axes.begin() + place, random.one_in(2) ? axis : axis - rank);
      ranges.starts.insert(ranges.starts.begin() + place, every_axis.begin[axis]);
      ranges.ends.insert(ranges.ends.begin() + place, every_axis.end[axis]);
      ranges.steps.insert(ranges.steps.begin() + place, every_axis.strides[axis]);
    }
    const Origins origins = reference::slice_origins(shape, every_axis);

    const Array x = random.bits(dtype, shape);
    const Array y = random.output(dtype, sliced_shape(shape, ranges));
    slice({x, ranges, y});
    expect_copies(y, x, origins);

    const Array grad_x = random.output(dtype, shape);
    slice_backward({y, ranges, grad_x});
    expect_copies(grad_x, y, inverse_of(origins, x.size()));
  });
}

TEST(SlicePlan, RangesDefaultToLeadingAxesAndStepsOfOne) {
  EXPECT_THAT(sliced_shape({4, 5, 6}, Ranges{.starts = {1, -2}, .ends = {3, INT64_MAX}}), ElementsAre(2, 2, 6));
  EXPECT_THAT(sliced_shape({4, 5}, Ranges{{INT64_MAX}, {INT64_MIN}, {-1}, {-2}}), ElementsAre(4, 3));
  EXPECT_THAT(sliced_shape({4}, Ranges{{1}, {INT64_MAX}, {}, {INT64_MAX}}), ElementsAre(1));
}

TEST(SlicePlan, SaysWhatIsWrongWithRanges) {
  const auto message = [](const Ranges& ranges) {
    return refusal([&] { plan_slice({floats({3, 4}), ranges, floats({3, 4})}); });
  };
  EXPECT_EQ(message({{0}, {1, 1}}), "slice: ends has length 2 but starts has length 1");
  EXPECT_EQ(message({{0}, {1}, {0, 1}}), "slice: axes has length 2 but starts has length 1");
  EXPECT_EQ(message({{0}, {1}, {0}, {1, 1}}), "slice: steps has length 2 but starts has length 1");
  EXPECT_EQ(message({{0}, {1}, {0}, {0}}), "slice: steps is [0] but a step must not be zero");
  EXPECT_EQ(message({{0, 0, 0}, {1, 1, 1}}), "slice: starts has entries for 3 axes but x has shape [3, 4]");
  EXPECT_EQ(message({{0}, {1}, {-3}}), "slice: axes names axis -3 but x has shape [3, 4]");
  EXPECT_EQ(message({{0, 0}, {1, 1}, {1, -1}}), "slice: axes is [1, -1], which names axis 1 twice");
  EXPECT_EQ(message({{0}, {1}}),
            "slice: y has shape [3, 4] but must be [1, 4], which is what the slice takes from x of shape [3, 4]");
}

TEST(SliceReference, MatchesFiniteDifferences) {
  Random random(1);
  const Origins origins = reference::slice_origins({3, 4, 5}, {{1, -1, 0}, {3, -9, 5}, {1, -2, 3}});
  ASSERT_EQ(origins.size(), 8);
  Values x = random.values(60);
  const Values grad_y = random.values(8);
  expect_gradient(scatter_add(grad_y, origins, 60), x, grad_y, [&] { return gather(x, origins); });
}

// With grad_y = 1, 2, 3 and so on.
Values backward(const Shape& shape, const Slice& slice) {
  const Shape sliced = sliced_shape(shape, slice);
  const Array grad_x(DType::Float32, shape);
  strided_slice_backward({Array::of(DType::Float32, sliced, counting(element_count(sliced))), slice, grad_x});
  return grad_x.values();
}

TEST_P(StridedSlice, OneElementKeepsItsGradient) {
  EXPECT_THAT(backward({3}, {.begin = {0}, .end = {0}, .strides = {5}, .end_mask = 1}), ElementsAre(1, 0, 0));
  EXPECT_THAT(backward({3}, {{INT64_MIN}, {INT64_MAX}, {INT64_MAX}}), ElementsAre(1, 0, 0));
  EXPECT_THAT(backward({3}, {{INT64_MAX}, {INT64_MIN}, {INT64_MIN}}), ElementsAre(0, 0, 1));
}

TEST_P(StridedSlice, ANegativeStrideEndsWherePythonSays) {
  EXPECT_THAT(backward({5}, {{4}, {-6}, {-2}}), ElementsAre(3, 0, 2, 0, 1));
  EXPECT_THAT(backward({5}, {.begin = {4}, .end = {-1}, .strides = {-2}, .end_mask = 1}), ElementsAre(3, 0, 2, 0, 1));
  EXPECT_THAT(backward({5}, {{4}, {-1}, {-2}}), ElementsAre(0, 0, 0, 0, 0));
}

TEST_P(StridedSlice, MasksBelongToEntriesRatherThanAxes) {
  const Slice slice{.begin = {0, 0, -1},
                    .end = {0, 0, 0},
                    .strides = {1, 1, 1},
                    .ellipsis_mask = 2,
                    .new_axis_mask = 1,
                    .shrink_axis_mask = 4};
  EXPECT_THAT(sliced_shape({2, 3}, slice), ElementsAre(1, 2));
  EXPECT_THAT(sliced_shape({2, 3, 4}, slice), ElementsAre(1, 2, 3));
  EXPECT_THAT(backward({2, 3}, slice), ElementsAre(0, 0, 1, 0, 0, 2));
}

TEST_P(StridedSlice, TakesMoreEntriesThanAMaskHasBits) {
  Shape shape(100, 1);
  shape.back() = 3;
  Slice slice{Shape(100, 0), shape, Shape(100, 1), -1};
  slice.begin.back() = 1;
  EXPECT_THAT(backward(shape, slice), ElementsAre(0, 1, 2));
}

TEST(SlicePlan, SaysWhatIsWrong) {
  const auto message = [](const Slice& slice) {
    return refusal([&] {
      plan_strided_slice_backward({floats({2}), slice, floats({3, 4})},
                                  {"mine", {{"grad_y", "dy"}, {"ellipsis_mask", "ellipsisMask"}}});
    });
  };
  EXPECT_EQ(message({{0, 0}, {1}, {1, 1}}),
            "mine: begin, end and strides have lengths 2, 1 and 2 but must be equally long");
  EXPECT_EQ(message({.begin = {0}, .end = {1}, .strides = {0}, .new_axis_mask = 1}),
            "mine: strides[0] is 0 but a stride must not be zero");
  EXPECT_EQ(message({.begin = {0, 0}, .end = {1, 1}, .strides = {1, 1}, .ellipsis_mask = 3}),
            "mine: ellipsisMask is 3, which marks 2 entries, but a slice has one ellipsis at most");
  EXPECT_EQ(message({{0, 0, 0}, {1, 1, 1}, {1, 1, 1}}),
            "mine: begin has ranges or indices for 3 axes but grad_x has shape [3, 4]");
  EXPECT_EQ(message({.begin = {-4}, .end = {0}, .strides = {1}, .shrink_axis_mask = 1}),
            "mine: begin[0] is the index -4 but axis 0 has length 3");
  EXPECT_EQ(message({.begin = {0}, .end = {0}, .strides = {-1}, .shrink_axis_mask = 1}),
            "mine: strides[0] is -1 but must be positive, since shrink_axis_mask makes that entry an index");
  EXPECT_EQ(message({{0}, {2}, {1}}),
            "mine: dy has shape [2] but must be [2, 4], which is what the slice takes from grad_x of shape [3, 4]");
  EXPECT_REFUSAL(plan_strided_slice({floats({2}), {}, {nullptr, DType::Int32, {2}}}),
                 "strided_slice: y has dtype int32 but must be float32, like x");
  EXPECT_REFUSAL(sliced_shape({2, -1}, Slice()), "sliced_shape: x has shape [2, -1] but no length may be negative");
}

}  // namespace
}  // namespace pullback
