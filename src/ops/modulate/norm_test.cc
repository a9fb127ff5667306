#include <cmath>
#include <limits>

#include "ops/modulate/job.h"
#include "ops/modulate/test_support.h"

namespace pullback {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Model = reference::AdaNorm;

PULLBACK_TEST_ON_EVERY_TARGET(AdaNorm);

// Far below the bound in the manual, which allows for every rounding going the same way.
constexpr int64_t kRoundings = 24;

Model::Coefficients absolute(const Model::Coefficients& c) {
  return {pullback::absolute(c.scale), pullback::absolute(c.shift), pullback::absolute(c.weight),
          pullback::absolute(c.bias)};
}

// The error of z is in proportion to |z| + 1, however large the mean.
Model::Normalized size_of_terms(Model::Normalized x) {
  for (double& z : x.z) z = std::abs(z) + 1;
  x.rstd = pullback::absolute(x.rstd);
  return x;
}

// The sizes of the terms of each gradient.
Model::Gradients size_of_terms(const Model& model, const Values& grad_y, const Model::Normalized& x,
                               const Model::Coefficients& c) {
  const Model::Coefficients sizes = absolute(c);
  Model::Gradients grad = model.backward(pullback::absolute(grad_y), size_of_terms(x), sizes);
  // That subtracted the two means from e, where they should be added.
  model.shape.for_each([&](int64_t i, int64_t row, int64_t column, int64_t k) {
    grad.x[i] = 2 * std::abs(x.rstd[row] * grad_y[i]) * (1 + sizes.scale[k]) * sizes.weight[column] - grad.x[i];
  });
  return grad;
}

struct Problem : ModulateProblem {
  explicit Problem(Random& random, const ModulateProblem& base)
      : ModulateProblem(base),
        norm{model, !random.one_in(3), random.pick({1e-6, 0.25})},
        x(random.input(dtype, shape)),
        scale(random.input(coefficient_dtype(random), per_column)),
        shift(random.input(coefficient_dtype(random), per_column)),
        weight(random.input(coefficient_dtype(random), {model.columns})),
        bias(random.input(coefficient_dtype(random), {model.columns})),
        given(random.one_in(3) ? 15 : random.between(0, 15)) {
    if (random.one_in(3)) {
      Values values = x.values();
      const double mean = random.pick({1.0, -30.0, 1000.0});
      for (double& value : values) value += mean;
      x.assign(values);
    }
  }

  bool has(int coefficient) const { return (given >> coefficient & 1) != 0; }
  Normalization kind() const { return norm.is_centred ? Normalization::Layer : Normalization::Rms; }
  Model::Coefficients coefficients() const {
    return {has(0) ? scale.values() : zeros(), has(1) ? shift.values() : zeros(),
            has(2) ? weight.values() : Values(model.columns, 1), has(3) ? bias.values() : Values(model.columns)};
  }

  Model norm;
  Array x, scale, shift, weight, bias;
  int64_t given;
};

void check_forward(Random& random, const Problem& it) {
  Array y = random.output(it.dtype, it.shape);
  Array mean = random.output(it.coefficient_dtype(random), it.per_row);
  Array rstd = random.output(it.coefficient_dtype(random), it.per_row);
  const AdaNormArguments arguments{it.x,
                                   given_if(it.has(0), it.scale),
                                   given_if(it.has(1), it.shift),
                                   given_if(it.has(2), it.weight),
                                   given_if(it.has(3), it.bias),
                                   y,
                                   given_if(it.norm.is_centred && it.model.columns > 0 && random.one_in(2), mean),
                                   given_if(it.model.columns > 0 && random.one_in(2), rstd),
                                   it.norm.eps,
                                   it.kind()};
  run_both_ways(random, [&] { return plan_ada_norm(arguments); }, {&y, &mean, &rstd});

  const Values xs = it.x.values();
  const auto x = it.norm.normalize(xs);
  const auto c = it.coefficients();
  expect_close(y, it.norm.forward(x, c), it.norm.forward(size_of_terms(x), absolute(c)), kRoundings);
  if (arguments.mean)
    expect_close(mean, x.mean, it.norm.row_means([&](int64_t i) { return std::abs(xs[i]); }), kRoundings);
  if (arguments.rstd) expect_close(rstd, x.rstd, x.rstd, kRoundings);
}

void check_backward(Random& random, const Problem& it, bool wants_all = false) {
  const Array grad_y = random.input(it.dtype, it.shape);
  const Array residual = random.input(it.dtype, it.shape);
  // Not those of x, to show that they are used.
  const Array mean = random.input(it.coefficient_dtype(random), it.per_row);
  const Array rstd = random.input(it.coefficient_dtype(random), it.per_row);
  const bool has_statistics = random.one_in(3) && it.dtype != DType::Float16 && !wants_all &&
                              it.scale.tensor().dtype != DType::Float16 && it.weight.tensor().dtype != DType::Float16;
  const auto gradient_of = [&](const Array& input) {
    return random.output(input.tensor().dtype, input.tensor().shape);
  };
  const auto maybe = [&](const Array& array) { return given_if(wants_all || !random.one_in(3), array); };
  Array grad_x = gradient_of(it.x), grad_scale = gradient_of(it.scale), grad_shift = gradient_of(it.shift);
  Array grad_weight = gradient_of(it.weight), grad_bias = gradient_of(it.bias);
  const AdaNormBackwardArguments arguments{grad_y,
                                           it.x,
                                           given_if(has_statistics, rstd),
                                           given_if(has_statistics && it.norm.is_centred, mean),
                                           given_if(it.has(0), it.scale),
                                           given_if(it.has(1), it.shift),
                                           given_if(it.has(2), it.weight),
                                           given_if(it.has(3), it.bias),
                                           given_if(random.one_in(2), residual),
                                           maybe(grad_x),
                                           maybe(grad_scale),
                                           maybe(grad_shift),
                                           maybe(grad_weight),
                                           maybe(grad_bias),
                                           it.norm.eps,
                                           it.kind()};
  run_both_ways(random, [&] { return plan_ada_norm_backward(arguments); },
                {&grad_x, &grad_scale, &grad_shift, &grad_weight, &grad_bias});

  const Values xs = it.x.values(), grads = grad_y.values();
  const auto x = has_statistics
                     ? it.norm.normalize(xs, arguments.mean ? mean.values() : Values(mean.size()), rstd.values())
                     : it.norm.normalize(xs);
  auto expected = it.norm.backward(grads, x, it.coefficients());
  auto sizes = size_of_terms(it.norm, grads, x, it.coefficients());
  if (arguments.grad_residual) {
    const Values addends = residual.values();
    for (size_t i = 0; i < addends.size(); ++i) {
      expected.x[i] += addends[i];
      sizes.x[i] += std::abs(addends[i]);
    }
  }
  const int64_t roundings = kRoundings + std::min(it.model.rows, ModulateJob::kBlockRows);
  if (arguments.grad_x) expect_close(grad_x, expected.x, sizes.x, kRoundings);
  if (arguments.grad_scale) expect_close(grad_scale, expected.of.scale, sizes.of.scale, roundings);
  if (arguments.grad_shift) expect_close(grad_shift, expected.of.shift, sizes.of.shift, roundings);
  if (arguments.grad_weight) expect_close(grad_weight, expected.of.weight, sizes.of.weight, roundings);
  if (arguments.grad_bias) expect_close(grad_bias, expected.of.bias, sizes.of.bias, roundings);
}

TEST_P(AdaNorm, ForwardMatchesTheReference) {
  for_each_seed(120, [](Random& random) { check_forward(random, Problem(random, ModulateProblem(random))); });
}

TEST_P(AdaNorm, BackwardMatchesTheReference) {
  for_each_seed(150, [](Random& random) { check_backward(random, Problem(random, ModulateProblem(random))); });
}

// Tiles, segments and groups all at once, which takes too many elements to repeat on every target.
TEST(AdaNormSums, SpanEveryKindOfTask) {
  Random random(0);
  for (const Shape& shape : {Shape{2, 256, 12289}, Shape{3, 1100, 130}, Shape{300, 1, 12289}}) {
    ModulateProblem base(random);
    base.dtype = DType::BFloat16;
    base.model = {shape[0], shape[1], shape[2]};
    base.shape = shape;
    base.per_column = {shape[0], shape[2]};
    base.per_row = {shape[0], shape[1]};
    check_backward(random, Problem(random, base), true);
  }
}

TEST(AdaNormReference, MatchesFiniteDifferences) {
  Random random(1);
  for (const bool is_centred : {true, false}) {
    const Model model{{2, 3, 7}, is_centred, 0.5};
    Values x = random.values(42);
    Model::Coefficients c{random.values(14), random.values(14), random.values(7), random.values(7)};
    Values grad_y = random.values(42);
    for (double& value : grad_y) value /= 8;  // The step of the differences suits gentler functions.
    const auto grad = model.backward(grad_y, model.normalize(x), c);
    const auto forward = [&] { return model.forward(model.normalize(x), c); };
    expect_gradient(grad.x, x, grad_y, forward);
    expect_gradient(grad.of.scale, c.scale, grad_y, forward);
    expect_gradient(grad.of.shift, c.shift, grad_y, forward);
    expect_gradient(grad.of.weight, c.weight, grad_y, forward);
    expect_gradient(grad.of.bias, c.bias, grad_y, forward);
  }
}

// With eps zero, moving and stretching a row changes nothing but the size of the gradient.
TEST_P(AdaNorm, NeitherTheMeanNorTheSizeOfARowCostsAccuracy) {
  Random random(3);
  for (const int64_t columns : {3, 77, 12300}) {
    const Shape shape{1, columns};
    const Model model{{1, 1, columns}, true, 0};
    const Model::Coefficients c{Values(columns), Values(columns), Values(columns, 1), Values(columns)};
    Values plain(columns);
    for (int64_t i = 0; i < columns; ++i) plain[i] = static_cast<double>(i * i % 7);
    const auto x = model.normalize(plain);
    for (const DType dtype : {DType::Float32, DType::Float64}) {
      const bool is_double = dtype == DType::Float64;
      const Array grad_y = random.input(dtype, shape);
      const Values expected = model.backward(grad_y.values(), x, c).x;
      const Values sizes = size_of_terms(model, grad_y.values(), x, c).x;
      for (const double mean : {0.0, is_double ? 0x1p52 : 0x1p23}) {
        for (const int power : {0, is_double ? 900 : 90, is_double ? -900 : -90}) {
          SCOPED_TRACE(testing::Message() << columns << " columns, mean " << mean << ", power " << power);
          Values moved = plain;
          for (double& value : moved) value = std::ldexp(value + mean, power);
          const Array input = Array::of(dtype, shape, moved);
          const Array output(dtype, shape);
          ada_norm({.x = input, .y = output, .eps = 0});
          expect_close(output, x.z, size_of_terms(x).z, kRoundings);
          ada_norm_backward({.grad_y = grad_y, .x = input, .grad_x = output, .eps = 0});
          Values stretched = output.values();
          for (double& value : stretched) value = std::ldexp(value, power);
          expect_close(Array::of(dtype, shape, stretched), expected, sizes, kRoundings);
        }
      }
    }
  }
}

TEST_P(AdaNorm, AConstantRowGivesExactlyTheShift) {
  for (const int64_t columns : {1, 7, 1153}) {
    for (const double value : {0.0, 0.1, -12345.678, 3e37}) {
      const Array y(DType::Float32, {1, columns});
      ada_norm({.x = Array::of(DType::Float32, {1, columns}, Values(columns, value)),
                .shift = Array::of(DType::Float32, {columns}, Values(columns, 0.5)),
                .y = y});
      EXPECT_THAT(y.values(), Each(0.5)) << value;
    }
  }
}

TEST_P(AdaNorm, ALoneColumnHasNoGradient) {
  const Array values = Array::of(DType::Float32, {5, 1}, {0.1, -0.7, 1.3, 1e6, 0});
  const Array grad_x(DType::Float32, {5, 1});
  ada_norm_backward({.grad_y = values, .x = values, .scale = Array::of(DType::Float32, {1}, {0.3}), .grad_x = grad_x});
  EXPECT_THAT(grad_x.values(), Each(0));
}

TEST_P(AdaNorm, NanAndInfinityReachOnlyWhatDependsOnThem) {
  constexpr int64_t kRows = 5, kColumns = 37;
  const Shape shape{2, kRows, kColumns};
  const Model model{{2, kRows, kColumns}};
  const auto finite = [](Values values) {
    for (double& value : values) value = std::isfinite(value) ? 1 : 0;
    return values;
  };
  for_each_seed(40, [&](Random& random) {
    const DType dtype = random.float_dtype();
    Values x = random.values(element_count(shape)), grad_y = random.values(element_count(shape));
    Model::Coefficients c{random.values(2 * kColumns), Values(2 * kColumns), random.values(kColumns), Values(kColumns)};
    Values& spoilt = *random.pick({&x, &grad_y, &c.scale, &c.weight});
    spoilt[random.between(0, std::ssize(spoilt) - 1)] =
        random.pick({std::nan(""), std::numeric_limits<double>::infinity()});
    const Array input = Array::of(dtype, shape, x), scale = Array::of(dtype, {2, kColumns}, c.scale);
    const Array weight = Array::of(dtype, {kColumns}, c.weight);
    const Array y(dtype, shape), grad_x(dtype, shape), grad_scale(dtype, {2, kColumns}),
        grad_shift(dtype, {2, kColumns});
    const Array grad_weight(dtype, {kColumns}), grad_bias(dtype, {kColumns});
    ada_norm({.x = input, .scale = scale, .weight = weight, .y = y});
    ada_norm_backward({.grad_y = Array::of(dtype, shape, grad_y),
                       .x = input,
                       .scale = scale,
                       .weight = weight,
                       .grad_x = grad_x,
                       .grad_scale = grad_scale,
                       .grad_shift = grad_shift,
                       .grad_weight = grad_weight,
                       .grad_bias = grad_bias});
    const auto grad = model.backward(grad_y, model.normalize(x), c);
    EXPECT_EQ(finite(y.values()), finite(model.forward(model.normalize(x), c)));
    EXPECT_EQ(finite(grad_x.values()), finite(grad.x));
    EXPECT_EQ(finite(grad_scale.values()), finite(grad.of.scale));
    EXPECT_EQ(finite(grad_shift.values()), finite(grad.of.shift));
    EXPECT_EQ(finite(grad_weight.values()), finite(grad.of.weight));
    EXPECT_EQ(finite(grad_bias.values()), finite(grad.of.bias));
  });
}

TEST_P(AdaNorm, ResultsDoNotDependOnTheStrides) {
  for_each_seed(15, [](Random& random) {
    const ModulateProblem it(random);
    const Array strided = random.input(it.dtype, it.shape);
    const Array dense = Array::of(it.dtype, it.shape, strided.values());
    const Array from_strided = random.output(it.dtype, it.shape);
    const Array from_dense(it.dtype, it.shape);
    ada_norm_backward({.grad_y = strided, .x = strided, .grad_x = from_strided});
    ada_norm_backward({.grad_y = dense, .x = dense, .grad_x = from_dense});
    EXPECT_EQ(from_strided.bytes(), from_dense.bytes());
  });
}

TEST_P(AdaNorm, ErrorDoesNotGrowWithTheBatch) {
  constexpr int64_t kBatch = 1 << 17;
  const float tenth = 0.1F;
  const Tensor rows(&tenth, {kBatch, 1, 1}, {0, 0, 0});
  float sum = 0;
  ada_norm_backward({.grad_y = rows, .x = rows, .grad_bias = Tensor(&sum, {1})});
  EXPECT_NEAR(sum / (double{tenth} * kBatch), 1, 2e-7);
}

TEST(AdaNormPlan, EmptyTensorsStillGetEveryOutputWritten) {
  for (const Shape& shape : {Shape{0, 3, 2}, Shape{int64_t{1} << 60, 0, 2}}) {
    const Array grad_weight(DType::Float32, {2});
    ada_norm_backward({.grad_y = floats(shape), .x = floats(shape), .grad_weight = grad_weight});
    EXPECT_THAT(grad_weight.values(), ElementsAre(0, 0));
  }
  const Array rstd(DType::Float32, {2});
  ada_norm({.x = floats({2, 0}), .y = floats({2, 0}), .rstd = rstd});
  EXPECT_THAT(rstd.values(), Each(::testing::IsNan()));
}

TEST(AdaNormPlan, NeedsLittleWorkspace) {
  set_thread_count(64);
  for (const Shape& shape : kWorkspaceShapes) {
    for (const DType dtype : {DType::BFloat16, DType::Float64}) {
      const Tensor rows(nullptr, dtype, shape);
      const Tensor shared(nullptr, dtype, {shape[2]});
      const size_t budget = 2 * element_count(shape) * size_of(dtype) / 50 + 1'000'000;
      EXPECT_LE(plan_ada_norm({.x = rows, .y = rows}).workspace_size(), budget);
      EXPECT_LE(plan_ada_norm_backward({.grad_y = rows, .x = rows, .grad_weight = shared, .grad_bias = shared})
                    .workspace_size(),
                budget + 2 * shape[2] * size_of(dtype) / 50);
    }
  }
  set_thread_count(0);
}

TEST(AdaNormPlan, SaysWhatIsWrong) {
  const Tensor x = floats({2, 3, 4});
  const Tensor per_row = floats({2, 3});
  EXPECT_REFUSAL(plan_ada_norm({.x = x, .weight = floats({2, 4}), .y = x}),
                 "ada_norm: weight has shape [2, 4] but must be [4], since x has shape [2, 3, 4]");
  EXPECT_REFUSAL(plan_ada_norm({.x = x, .y = x, .rstd = floats({3, 2})}),
                 "ada_norm: rstd has shape [3, 2] but must be [2, 3], since x has shape [2, 3, 4]");
  EXPECT_REFUSAL(plan_ada_norm({.x = x, .y = x, .eps = -1}), "ada_norm: eps is -1 but must be finite and not negative");
  EXPECT_REFUSAL(plan_ada_norm({.x = x, .y = x, .eps = std::nan("")}),
                 "ada_norm: eps is nan but must be finite and not negative");
  EXPECT_REFUSAL(plan_ada_norm({.x = x, .y = x, .mean = per_row, .normalization = Normalization::Rms}),
                 "ada_norm: mean is given, but an RMS norm has none");
  EXPECT_REFUSAL(plan_ada_norm_backward({.grad_y = x, .x = x, .rstd = per_row}),
                 "ada_norm_backward: rstd is given, so mean must be given too");
  EXPECT_REFUSAL(plan_ada_norm_backward({.grad_y = x, .x = x, .mean = per_row}),
                 "ada_norm_backward: mean is given, so rstd must be given too");
  EXPECT_REFUSAL(plan_ada_norm_backward({.grad_y = floats({2, 0, 4}), .x = x}),
                 "ada_norm_backward: grad_y has shape [2, 0, 4] but must be [2, 3, 4], like x");
  EXPECT_REFUSAL(plan_ada_norm_backward(
                     {.grad_y = x, .x = x, .weight = floats({4}), .grad_weight = Tensor(nullptr, DType::Float16, {4})}),
                 "ada_norm_backward: grad_weight has dtype float16 but must be float32, like weight");
}

}  // namespace
}  // namespace pullback
