// Array parameters.
#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

class Arrays : public EngineTest {
 protected:
  Kernel<void(Array<double>, double, Array<double>)> scaled_square =
      runtime.kernel("scaled_square", [](Array<double> from, Double scale, Array<double> to) {
        parallel_for(from, [&](Int i) { to(i) = scale * from(i) * from(i); });
      });
  Kernel<void(Array<double>)> mean = runtime.kernel(
      "mean", [&](const Array<double>& a) { parallel_for(a, [&](Int i) { loss() += a(i) / a.length(); }); });
};
PULLBACK_ON_BOTH_DEVICES(Arrays);

TEST_P(Arrays, TakeFieldsOfAnyLengthWithTheirGradients) {
  for (const int length : {3, 37}) {
    const auto x = input("x", {length});
    const auto y = output("y", {length});
    const Numbers start = x.to_vector();
    runtime.tape(loss, [&] {
      scaled_square(x, 2, y);
      scaled_square(y, 0.25, y);
      mean(y);
    });
    Numbers expected;
    for (const double each : start) expected.push_back(4 * std::pow(each, 3) / length);
    expect_gradient(x, expected);

    loss.fill(0);
    runtime.forward_mode(x, Numbers(length, 1), [&] {
      scaled_square(x, 3, y);
      mean(y);
    });
    EXPECT_NEAR(y.dual().get({2}), 6 * start[2], 1e-12);
  }
}

TEST_P(Arrays, MayBeACapturedFieldOrAGradient) {
  const auto x = output("x", {3});
  const auto descend = runtime.kernel("descend", [&](Array<double> a) {
    parallel_for(a, [&](Int i) {
      a(i) -= a.grad()(i);
      x(i) *= 2;
    });
  });
  x.copy_from({1, 2, 3});
  x.grad().fill(0.5);
  descend(x);
  EXPECT_THAT(x.to_vector(), ElementsAre(1, 3, 5));
  scaled_square(x, 1, x.grad());
  EXPECT_THAT(x.grad().to_vector(), ElementsAre(1, 9, 25));

  EXPECT_THAT(message_of([&] { descend(x.grad()); }), HasSubstr("uses the grad() or dual() of argument 1"));
  EXPECT_THAT(message_of([&] { descend(Numbers(3)); }), HasSubstr("uses the grad() or dual() of argument 1"));
}

TEST_P(Arrays, TakeTheCallersMemory) {
  const Numbers given = {1, 2, 3};
  Numbers result(4, -1);
  scaled_square(given, 2, std::span(result).last(3));
  EXPECT_THAT(result, ElementsAre(-1, 2, 8, 18));
  scaled_square(std::as_const(result), 1, result);
  EXPECT_THAT(result, ElementsAre(1, 4, 64, 324));
  scaled_square(Numbers(), 1, Numbers());

  using Pair = Vector<int, 2>;
  const auto row_sums = runtime.kernel("row_sums", [](Array<Pair, 2> table, Array<Pair> sums, Array<int, 0> count) {
    parallel_for(table, [&](Int i, Int j) { sums(i) += table(i, j); });
    count() = table.length(0) * table.length(1);
  });
  const int table[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  std::vector<Pair> sums(2);
  int count = 0;
  row_sums(Tensor(table, {2, 3, 2}), sums, Tensor(&count, {}));
  EXPECT_THAT(sums, ElementsAre(Pair{9, 12}, Pair{27, 30}));
  EXPECT_EQ(count, 6);
  EXPECT_THAT(message_of([&] { row_sums(Tensor(table, {2, 2, 3}), sums, Tensor(&count, {})); }),
              HasSubstr("argument 1 has shape [2, 2, 3] but must have 2 axes and then those of an element, [2]"));
}

TEST_P(Arrays, LetATapeOutliveTheCallersMemory) {
  const auto x = input("x", {3});
  const auto weigh =
      runtime.kernel("weigh", [&](Array<double> weights) { parallel_for(x, [&](Int i) { x(i) *= weights(i); }); });
  runtime.tape(loss, [&] {
    for (const double step : {1, 2}) weigh(Numbers{step, 3 * step, 6 * step});
    mean(x);
  });
  expect_gradient(x, {2.0 / 3, 6, 24});
}

TEST_P(Arrays, RefuseAGradientThroughTheCallersMemory) {
  const auto x = output("x", {3});
  x.copy_from({1, 2, 3});
  Numbers between(3);
  const auto compute = [&] {
    scaled_square(x, 1, between);
    mean(between);
  };
  EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(loss, compute); }),
              HasSubstr("argument 3 of kernel scaled_square"));
}

TEST_P(Arrays, RefuseWhatDoesNotFitAndChangeNothing) {
  Numbers memory = {1, 2, 3, 4};
  const std::span all(memory);
  float narrow = 0;
  const auto refusal = [&](const ArrayArgument<double, 1>& to) {
    return message_of([&] { scaled_square(all.first(2), 2, to); });
  };
  EXPECT_THAT(refusal(all.subspan(1, 2)), HasSubstr("writes argument 3, which partly overlaps argument 1"));
  EXPECT_THAT(refusal(std::span<const double>(all.last(2))), HasSubstr("writes argument 3, which is const"));
  EXPECT_THAT(refusal(Tensor(&narrow, {1})), HasSubstr("holds float32 but must hold float64"));
  EXPECT_THAT(refusal(Tensor(memory.data(), {2}, {2})), HasSubstr("must be dense"));
  EXPECT_THAT(refusal(Tensor(nullptr, DType::Float64, {2})), HasSubstr("no address"));
  EXPECT_THAT(refusal(output("y", {2, 2})), HasSubstr("argument 3 is y, which has 2 axes, but must have 1"));
  EXPECT_THAT(refusal(Runtime().field<double>("z", {2})), HasSubstr("a field of another runtime"));
  EXPECT_THAT(refusal(all.last(1)), AllOf(HasSubstr("argument 3"), HasSubstr("arrays_test.cc")));
  EXPECT_THAT(memory, ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace pullback::kernels
