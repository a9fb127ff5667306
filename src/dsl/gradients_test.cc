#include <numeric>

#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

double plain_search(double x) {
  for (int k = 1; k < 6; ++k) {
    if (k == 2) continue;
    if (x * k > 3) return x * x;
    if (x < -1.2) break;
    x = x * 1.1 + 0.1 * std::sin(x);
  }
  while (std::abs(x) < 2) x *= 1.7;
  return x;
}

Double search(Double x) {
  return function<double>([&](Return<double> return_) {
    for_(Range(1, 6), [&](Int k) {
      if_(k == 2, [] { continue_(); });
      if_(x * k > 3, [&] { return_(x * x); });
      if_(x < -1.2, [] { break_(); }, [&] { x = x * 1.1 + 0.1 * sin(x); });
    });
    while_([&] { return abs(x) < 2; }, [&] { x *= 1.7; });
    return x;
  });
}

double plain_loss(const Numbers& x) {
  double total = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    double v[3] = {x[i], x[(i + 1) % x.size()], 0.5};
    v[i % 3] += plain_search(x[i]);
    total += std::hypot(v[0], v[1], v[2]) * v[(i + 1) % 3];
  }
  return std::sqrt(total * total + 1);
}

class Gradients : public EngineTest {
 protected:
  static constexpr int kSize = 19;
  Field<double> x = input("x", {kSize});
  Numbers expected = slopes(plain_loss, x.to_vector());
  std::function<void()> compute = runtime.kernel("compute", [this] {
    Double total = 0;
    parallel_for(x, [&](Int i) {
      Var<Triple> v = {x(i), x((i + 1) % kSize), 0.5};
      v[i % 3] += search(x(i));
      total += norm(v) * v[(i + 1) % 3];
    });
    loss() = sqrt(total * total + 1);
  });
};

TEST_P(Gradients, AnyControlFlowMatchesPlainLoops) {
  const Tape tape = runtime.tape(loss, compute);
  EXPECT_NEAR(loss.get(), plain_loss(x.to_vector()), 1e-12);
  expect_gradient(x, expected);
  EXPECT_TRUE(tape.explain(x).reaches_loss);
  runtime.gradcheck(loss, compute);
}

TEST_P(Gradients, ForwardModeGivesTheDerivativeAlongTheSeed) {
  const Numbers seed = input("seed", {kSize}).to_vector();
  runtime.forward_mode(x, seed, compute);
  const double along = std::inner_product(seed.begin(), seed.end(), expected.begin(), 0.0);
  EXPECT_GT(std::abs(along), 0.1);
  EXPECT_NEAR(loss.dual().get(), along, 1e-6);
}

TEST_P(Gradients, ScatterIntoEntriesChosenAtRunTime) {
  const auto bins = runtime.field<Triple>("bins", {2}, {.needs_grad = true});
  const auto scatter = runtime.kernel("scatter", [&] {
    parallel_for(x, [&](Int i) { bins(i % 2)[i % 3] += x(i); });
    loss() = dot(bins(0), bins(1));
  });
  const auto plain = [](const Numbers& numbers) {
    double sums[2][3] = {};
    for (int i = 0; i < kSize; ++i) sums[i % 2][i % 3] += numbers[i];
    return std::inner_product(sums[0], sums[0] + 3, sums[1], 0.0);
  };
  runtime.tape(loss, scatter);
  expect_gradient(x, slopes(plain, x.to_vector()));
}

TEST_P(Gradients, TapesCanAddUp) {
  runtime.tape(loss, compute);
  runtime.tape(loss, compute, {.clear_gradients = false});
  for (double& slope : expected) slope *= 2;
  expect_gradient(x, expected);
  runtime.clear_gradients();
  EXPECT_EQ(x.grad().to_vector(), Numbers(kSize));
}

TEST_P(Gradients, AKernelCanReadThem) {
  runtime.tape(loss, compute);
  const double before = x.get({3});
  runtime.kernel("descend", [&](Double rate) { parallel_for(x, [&](Int i) { x(i) -= rate * x.grad()(i); }); })(0.5);
  EXPECT_GT(std::abs(expected[3]), 0.01);
  EXPECT_NEAR(x.get({3}), before - 0.5 * expected[3], 1e-6);
}

TEST_P(Gradients, AnExceptionEndsATapeOrForwardMode) {
  const auto fail = [&] {
    compute();
    throw std::logic_error("mine");
  };
  EXPECT_THROW(runtime.tape(loss, fail), std::logic_error);
  EXPECT_THROW(runtime.forward_mode(x, expected, fail), std::logic_error);
  EXPECT_THROW(runtime.gradcheck(loss, fail), std::logic_error);
  runtime.tape(loss, compute);
  expect_gradient(x, expected);
}

INSTANTIATE_TEST_SUITE_P(On, Gradients, testing::Values(Engine::Cpu, Engine::Debug, Engine::Gpu),
                         testing::PrintToStringParamName());

using Diagnostics = EngineTest;
PULLBACK_ON_BOTH_DEVICES(Diagnostics);

TEST_P(Diagnostics, ANormAndItsGradientStayInRange) {
  const auto v = runtime.field<Vector<float, 2>>("v", {}, {.needs_grad = true});
  const auto measure = runtime.kernel("measure", [&] { loss() = norm(v()); });
  for (const float scale : {1e-30F, 1e30F}) {
    v.set({}, {3 * scale, 4 * scale});
    runtime.tape(loss, measure);
    EXPECT_NEAR(loss.get() / scale, 5, 1e-5);
    EXPECT_NEAR(v.grad().get()[1], 0.8, 1e-6);
  }
}

TEST_P(Diagnostics, RetainGradChoosesWhetherComputedStateHasAGradient) {
  const auto x = input("x", {});
  const auto square = output("square", {});
  const auto first = runtime.kernel("first", [&] { square() = x() * x(); });
  const auto second = runtime.kernel("second", [&] { loss() += 3 * square(); });
  for (const bool retain_grad : {true, false}) {
    runtime.tape(loss, [&] { first(), second(); }, {.retain_grad = retain_grad});
    expect_gradient(x, {6 * x.get()});
    EXPECT_EQ(square.grad().get(), retain_grad ? 3 : 0);
  }
}

TEST_P(Diagnostics, AChainThatIsMeantToEndIsNamedByTheExplanationAndGradcheck) {
  const auto x = input("x", {});
  const auto plain = runtime.field<double>("plain", {}, {.needs_grad = false});
  const auto line = names_line(3);
  const auto first = runtime.kernel("first", [&] {
    const Double square = x() * x();
    plain() = square;
  });
  const auto readers_line = names_line(1);
  const auto second = runtime.kernel("second", [&] { loss() += plain() + loss(); });
  const auto compute = [&] { first(), second(); };

  const Explanation explanation = runtime.tape(loss, compute).explain(x);
  EXPECT_FALSE(explanation.reaches_loss);
  EXPECT_THAT(explanation.text, AllOf(HasSubstr("ends in kernel first, at plain"), line));
  EXPECT_THAT(message_of<GradientError>([&] { runtime.gradcheck(loss, compute, {.inputs = {x}}); }),
              AllOf(HasSubstr("by x, the tape gives 0"), HasSubstr("kernel second"), readers_line));
}

TEST_P(Diagnostics, AChainThroughAFieldWithoutNeedsGradIsAnError) {
  const auto x = input("x", {});
  const auto scratch = runtime.field<double>("scratch", {});
  const auto line = names_line(1);
  const auto first = runtime.kernel("first", [&] { scratch() = x() * x(); });
  const auto second = runtime.kernel("second", [&] { loss() += scratch() + x(); });
  const auto compute = [&] { first(), second(); };
  const auto names_it = AllOf(HasSubstr("scratch was created without needs_grad"), line);
  EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(loss, compute); }), names_it);
  EXPECT_THAT(message_of<GradientError>([&] { runtime.forward_mode(x, {1}, compute); }), names_it);
  runtime.tape(loss, [&] { second(), first(); });
  expect_gradient(x, {1});
}

TEST_P(Diagnostics, ANumberThatComesBackFromTheHostIsAnErrorUnlessItWasTakenWithoutGradient) {
  const auto x = input("x", {});
  const auto square = runtime.kernel("square", [&] { return Double(x() * x()); });
  const auto add = runtime.kernel("add", [&](Double scale) { loss() += scale * x(); });
  for (const std::function<void()>& compute : std::initializer_list<std::function<void()>>{
           [&] { add(square()); },
           [&] { add(std::exp(x.to_vector()[0])); },
           [&] { add(1), loss.set({}, loss.get() / 10); },
       }) {
    EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(loss, compute); }), HasSubstr("runtime.no_grad()"));
  }
  double taken = 0;
  runtime.tape(loss, [&] {
    runtime.no_grad([&] { taken = square(); });
    add(taken);
    EXPECT_EQ(loss.get(), taken * x.get());
    add(taken), add(0.25);
  });
  expect_gradient(x, {2 * taken + 0.25});
}

TEST(Warnings, GoToStderrByDefault) {
  const Runtime runtime({.device = Device::Cpu});
  const auto x = runtime.field<float>("x", {2, 2});
  const auto line = names_line(1);
  const auto write = runtime.kernel("write", [&](Int i) { x(0, i) = 1; });
  testing::internal::CaptureStderr();
  write(3);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), AllOf(testing::StartsWith("pullback: warning: "), line));
  EXPECT_THAT(x.to_vector(), ElementsAre(0, 0, 0, 1));
}

TEST_P(Gradients, OfARaceAreThoseOfRunningInOrder) {
  const auto horner = [](const Numbers& values) {
    return std::accumulate(values.begin(), values.end(), 0.0, [](double sum, double v) { return sum * 0.5 + v * v; });
  };
  const auto kernel = runtime.kernel(
      "horner", [&] { parallel_for(Range(0, kSize), [&](Int i) { loss() = loss() * 0.5 + x(i) * x(i); }); });
  if (GetParam() == Engine::Debug) {
    EXPECT_THROW(kernel(), DataRace);
    return;
  }
  if (GetParam() == Engine::Debug) {
    EXPECT_THAT(message_of<DataRace>([&] { kernel(); }), HasSubstr("race for loss"));
    return;
  }
  runtime.tape(loss, [&] { kernel(); });
  EXPECT_DOUBLE_EQ(loss.get(), horner(x.to_vector()));
  expect_gradient(x, slopes(horner, x.to_vector()));
}

TEST(Debug, NamesTheLinesOfBadIndicesAndRaces) {
  const Runtime runtime({.debug = true});
  const auto x = runtime.field<float>("x", {4});
  const auto kernel = runtime.kernel("shift", [&](Int end) {
    parallel_for(Range(end - 2, end), [&](Int i) {
      const Float next = x(i + 1);
      x(i) = next;
    });
  });
  EXPECT_THAT(message_of<OutOfRange>([&] { kernel(5); }), AllOf(HasSubstr("x[4] is out of range"), names_line(-4)));
  EXPECT_THAT(message_of<DataRace>([&] { kernel(2); }), AllOf(names_line(-5), names_line(-4)));
}

}  // namespace
}  // namespace pullback::kernels
