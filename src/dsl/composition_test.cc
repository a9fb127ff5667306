// Gradients by hand, custom gradients, and modes inside one another.
#include <numeric>

#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

constexpr int kMasses = 4;
constexpr double kStep = 0.1;

// A chain whose neighbours hold each other with an energy of stiffness * distance^4 / 4.
class Composition : public EngineTest {
 protected:
  static Numbers plain_gradient(const Numbers& x, double stiffness) {
    Numbers gradient(kMasses);
    for (int i = 1; i < kMasses; ++i) {
      const double pull = stiffness * std::pow(x[i] - x[i - 1], 3);
      gradient[i] += pull;
      gradient[i - 1] -= pull;
    }
    return gradient;
  }

  Field<double> x = input("x", {kMasses});
  Field<double> energy = output("energy", {});
  Numbers start = x.to_vector();
  Kernel<void(Array<double>, double)> add_energy = runtime.kernel("add_energy", [&](Array<double> a, Double stiffness) {
    parallel_for(Range(1, a.length()), [&](Int i) { energy() += stiffness * pow(a(i) - a(i - 1), 4) / 4; });
  });
  Kernel<void()> measure = runtime.kernel("measure", [&] { parallel_for(x, [&](Int i) { loss() += x(i) * x(i); }); });
};
PULLBACK_ON_BOTH_DEVICES(Composition);

TEST_P(Composition, AKernelsReverseRunsByHand) {
  energy.grad().fill(0.5);
  add_energy.grad(x, 3);
  expect_gradient(x, plain_gradient(start, 1.5));
  EXPECT_EQ(energy.get(), 0);

  const auto square = runtime.kernel("square", [&] { parallel_for(x, [&](Int i) { x(i) *= x(i); }); });
  EXPECT_THAT(message_of<GradientError>([&] { square.grad(); }), names_line(-1));
}

TEST_P(Composition, APartnerGetsItsCallsArguments) {
  const auto shift =
      runtime.kernel("shift", [&](Array<double> by, Double) { parallel_for(x, [&](Int i) { x(i) = x(i) + by(i); }); });
  const auto distort = runtime.kernel("distort", [&](Array<double> by, Double gain) {
    parallel_for(x, [&](Int i) { x.grad()(i) = gain * x.grad()(i) + by(i) * x(i); });
  });
  const auto step = runtime.custom_gradient("step", shift, distort);
  runtime.tape(loss, [&] {
    Numbers by(kMasses);
    for (double gain = 1; gain < 3; ++gain) {
      std::ranges::fill(by, gain);
      step(by, gain);
    }
    measure();
  });
  Numbers expected;
  for (const double each : start) expected.push_back(2 * 2 * (each + 3) + 2 * (each + 3) + (each + 1));
  expect_gradient(x, expected);

  runtime.forward_mode(x, Numbers(kMasses, 1), [&] { step(start, 5.0); });
  EXPECT_THAT(x.dual().to_vector(), testing::Each(1));
}

TEST_P(Composition, APartnerCanUseReversesByHand) {
  const auto doubled = runtime.custom_gradient(
      "doubled", [&](double stiffness) { add_energy(x, stiffness); },
      [&](double stiffness) { add_energy.grad(x, 2 * stiffness); });
  runtime.tape(energy, [&] { doubled(3); });
  expect_gradient(x, plain_gradient(start, 6));
  doubled.grad(1);
  expect_gradient(x, plain_gradient(start, 8));

  EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(energy, [&] { doubled(x.get({1})); }); }),
              HasSubstr("a number that the host gave to doubled"));
}

TEST_P(Composition, ATapeRefusesACustomCallThatFailed) {
  const auto failing = runtime.custom_gradient(
      "failing",
      [&] {
        measure();
        throw std::logic_error("stop");
      },
      [] {});
  const auto compute = [&] { EXPECT_THROW(failing(), std::logic_error); };
  EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(loss, compute); }), HasSubstr("something failed"));
}

TEST_P(Composition, ATapeDifferentiatesForcesFromAnEnergy) {
  const auto move = runtime.kernel("move", [&] { parallel_for(x, [&](Int i) { x(i) -= kStep * x.grad()(i); }); });
  const auto in_plain_loops = [](Numbers state) {
    for (int step = 0; step < 3; ++step) {
      const Numbers gradient = plain_gradient(state, 0.5);
      for (int i = 0; i < kMasses; ++i) state[i] -= kStep * gradient[i];
    }
    return std::inner_product(state.begin(), state.end(), state.begin(), 0.0);
  };
  const Numbers expected = slopes(in_plain_loops, start);
  const auto by_hand = [&] {
    x.grad().fill(0);
    energy.grad().fill(1);
    add_energy.grad(x, 0.5);
  };
  const auto by_tape = [&] { runtime.tape(energy, [&] { add_energy(x, 0.5); }); };
  for (const std::function<void()>& find_forces : {std::function<void()>(by_hand), std::function<void()>(by_tape)}) {
    const auto simulate = [&] {
      for (int step = 0; step < 3; ++step) {
        find_forces();
        move();
      }
      measure();
    };
    x.copy_from(start);
    runtime.tape(loss, simulate);
    EXPECT_NEAR(loss.get(), in_plain_loops(start), 1e-12);
    expect_gradient(x, expected);

    x.copy_from(start);
    runtime.forward_mode(x, {0, 1, 0, 0}, simulate);
    EXPECT_NEAR(loss.dual().get(), expected[1], 1e-6);
  }
}

TEST_P(Composition, EitherOrderOfTheModesGivesAHessianVectorProduct) {
  const Numbers direction = {1, -2, 0.5, 3};
  const auto slope_along = [&](const Numbers& at) {
    return std::inner_product(direction.begin(), direction.end(), plain_gradient(at, 2).begin(), 0.0);
  };
  const Numbers expected = slopes(slope_along, start);
  const auto compute = [&] { add_energy(x, 2); };

  runtime.forward_mode(x, direction, [&] { runtime.tape(energy, compute); });
  expect_gradient(x, plain_gradient(start, 2));
  EXPECT_THAT(x.grad().dual().to_vector(), Pointwise(DoubleNear(1e-6), expected));

  const auto take_slope = runtime.kernel("take_slope", [&] { loss() += energy.dual()(); });
  runtime.tape(loss, [&] {
    runtime.forward_mode(x, direction, compute);
    take_slope();
  });
  expect_gradient(x, expected);
}

TEST_P(Composition, RefusesAnInnerDerivativeThatPassedThroughTheHost) {
  const auto inner = [&] { runtime.tape(energy, [&] { add_energy(x, 2); }); };
  const auto as_values = [&] {
    inner();
    x.copy_from(x.grad().to_vector());
    measure();
  };
  const auto take_slope = runtime.kernel("take_slope", [&] { loss() += energy.dual()(); });
  const auto as_seed = [&] {
    inner();
    runtime.forward_mode(x, x.grad().to_vector(), [&] { add_energy(x, 2); });
    take_slope();
  };
  EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(loss, as_values); }), HasSubstr("lost its derivative"));
  EXPECT_THAT(message_of<GradientError>([&] { runtime.tape(loss, as_seed); }), HasSubstr("lost its derivative"));
}

}  // namespace
}  // namespace pullback::kernels
