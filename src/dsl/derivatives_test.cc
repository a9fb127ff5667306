// `grad`, `jacobian` and `hessian` inside kernels.
#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

using testing::DoubleNear;
using testing::Pointwise;
using Pair = Vector<double, 2>;

class FunctionDerivatives : public EngineTest {};
PULLBACK_ON_BOTH_DEVICES(FunctionDerivatives);

Double energy(const Var<Triple>& p, const Double& weight, const Int& trips) {
  return function<double>([&](Return<double> return_) {
    if_(trips == 0, [&] { return_(weight * norm(p)); });
    Double e = p[0];
    for_(trips, [&](Int) { e = sin(e * p[1]) + weight * p[2] * p[2]; });
    return e * e;
  });
}

double plain_energy(const Numbers& p, double weight, int trips) {
  if (trips == 0) return weight * std::hypot(p[0], p[1], p[2]);
  double e = p[0];
  for (int trip = 0; trip < trips; ++trip) e = std::sin(e * p[1]) + weight * p[2] * p[2];
  return e * e;
}

TEST_P(FunctionDerivatives, MatchFiniteDifferencesAndHaveTheirOwn) {
  const auto x = input("x", {3});
  const auto slope = output("slope", {3});
  const auto curvature = runtime.field<Matrix<double, 3, 3>>("curvature", {}, {.needs_grad = false});
  const auto evaluate = runtime.kernel("evaluate", [&](Int trips) {
    const Var<Triple> p = {x(0), x(1), x(2)};
    const Var<Triple> g = grad(energy)(p, 0.7, trips);
    for (int k = 0; k < 3; ++k) slope(k) = g[k];
    curvature() = hessian(energy)(p, 0.7, trips);
    loss() += g[1];
  });
  const Numbers start = x.to_vector();
  for (const int trips : {0, 3}) {
    x.copy_from(start);
    runtime.tape(loss, [&] { evaluate(trips); });
    const Numbers expected = slopes([&](const Numbers& p) { return plain_energy(p, 0.7, trips); }, start);
    EXPECT_THAT(slope.to_vector(), Pointwise(DoubleNear(1e-7), expected));
    const Triple row = curvature.get()[1];
    const auto second_slope = [&](const Numbers& p) {
      x.copy_from(p);
      evaluate(trips);
      return slope.get({1});
    };
    const Numbers expected_row = slopes(second_slope, start);
    EXPECT_THAT(row.entries, Pointwise(DoubleNear(1e-7), expected_row));
    expect_gradient(x, expected_row);
  }
}

TEST_P(FunctionDerivatives, HaveTheShapesOfTheirResultsAndArguments) {
  const auto spread = [](const Var<Triple>& p, const Float& scale) { return Var<Pair>(p[0] * p[1], scale * p[2]); };
  const Triple at = {2, 3, 5};
  EXPECT_EQ(run([&] { return jacobian(spread)(at, 7.0F); }), (Matrix<double, 2, 3>{{{3, 2, 0}, {0, 0, 7}}}));
  EXPECT_EQ(run([&] { return jacobian<1>(spread)(at, 7.0F); }), (Vector<float, 2>{0, 5}));

  const auto mixed = [](const Double& a, const Var<Pair>& b) { return a * a * b[0] * b[1]; };
  const auto blocks = [&] {
    const auto [by_b, by_a] = grad<1, 0>(mixed)(2.0, Pair{3, 5});
    const auto [top, bottom] = hessian<0, 1>(mixed)(2.0, Pair{3, 5});
    const auto nested = jacobian<0, 1>(grad<0, 1>(mixed))(2.0, Pair{3, 5});
    return Var<Vector<double, 6>>(by_a, by_b[0], std::get<0>(top), std::get<1>(top)[1], std::get<1>(bottom)[0][1],
                                  std::get<0>(std::get<1>(nested))[0]);
  };
  EXPECT_THAT(run(blocks).entries, ElementsAre(60, 20, 30, 12, 4, 20));
}

TEST_P(FunctionDerivatives, HoldCapturesFixedAndAssignToThemOnce) {
  const auto evaluate = runtime.kernel("evaluate", [&](Double a) {
    Double total = 1;
    const Double slope = grad([&](Double b) {
      total += b * b;
      return total * a;
    })(a);
    const Double nested = grad([&](Double b) { return b * grad([&](Double c) { return b + c; })(b); })(a);
    return Var<Triple>(slope, total, nested);
  });
  EXPECT_EQ(evaluate(3), (Triple{18, 10, 1}));
}

TEST_F(KernelTest, RefusesADerivativeThatItCannotFollow) {
  const auto through_memory = [&](Double a) {
    loss() = a * a;
    return Double(loss());
  };
  EXPECT_THAT(message_of<GradientError>([&] { run([&] { return grad(through_memory)(1.0); }); }),
              AllOf(HasSubstr("writes loss from its argument"), names_line(-3)));
  const auto through_arrays = runtime.kernel("through_arrays", [](Array<double, 0> to, Array<double, 0> from) {
    return grad([&](Double a) {
      to() = a;
      return a * from();
    })(1.0);
  });
  double two = 2;
  EXPECT_EQ(through_arrays(loss, Tensor(&two, {})), 2);
  EXPECT_THAT(message_of<GradientError>([&] { through_arrays(loss, loss); }), HasSubstr("must be separate arrays"));
  const auto jumping = [](Double a) {
    break_();
    return a;
  };
  EXPECT_THAT(message_of([&] { run([&] { for_(2, [&](Int) { grad(jumping)(1.0); }); }); }),
              AllOf(HasSubstr("cannot leave a loop around it"), names_line(-3)));
}

}  // namespace
}  // namespace pullback::kernels
