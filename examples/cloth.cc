// A square of cloth, held at two corners, swings down under gravity. How does its final length depend on the stiffness
// of its springs, and on the drag of the air? One backward pass answers both, and finite differences confirm it.
//
//     cloth [steps]
//     TI_ARCH=cuda cloth [steps]
#include <pullback/kernels.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace {

using namespace pullback::kernels;

constexpr int kSide = 36;
constexpr int kLast = kSide - 1;
constexpr int kMiddle = kLast / 2;
constexpr int kNeighbours[4][2] = {{1, 0}, {-1, 0}, {0, 1}, {0, -1}};

// The tape works in float. The check repeats the simulation in double, where finite differences can be trusted.
template <class Real>
struct Cloth {
  using Point = Vector<Real, 3>;
  static constexpr Real kSpacing = Real{4} / kLast;
  static constexpr Real kTimeStep = 1e-3;
  static constexpr Point kGravity = {0, -9.8, 0};

  Runtime runtime;
  Field<Real> stiffness = runtime.field<Real>("stiffness", {}, {.needs_grad = true});
  Field<Real> drag = runtime.field<Real>("drag", {}, {.needs_grad = true});
  Field<Point> position = runtime.field<Point>("position", {kSide, kSide}, {.needs_grad = true});
  Field<Point> velocity = runtime.field<Point>("velocity", {kSide, kSide}, {.needs_grad = true});
  Field<Real> length = runtime.field<Real>("length", {}, {.needs_grad = true});

  // An ordinary function: calling it adds its code to the kernel.
  Var<Point> spring_force(const Var<Point>& here, const Var<Point>& there) const {
    const Var<Point> spring = there - here;
    return stiffness() * (norm(spring) / kSpacing - 1) * normalized(spring);
  }

  Kernel<void()> lay_flat = runtime.kernel("lay_flat", [this] {
    parallel_for(position, [&](const Int& i, const Int& j) {
      position(i, j) = { i * kSpacing, 0, j * kSpacing };
      velocity(i, j) = { 0, 0, 0 };
    });
  });

  // The state is updated in place. The tape saves what the backward pass will need.
  Kernel<void()> advance = runtime.kernel("advance", [this] {
    parallel_for(position, [&](const Int& i, const Int& j) {
      if_(j == 0 && (i == 0 || i == kLast), [] { continue_(); });
      Var<Point> force = kGravity;
      for (const auto& offset : kNeighbours) {
        const Int row = i + offset[0];
        const Int column = j + offset[1];
        if_(row >= 0 && row < kSide && column >= 0 && column < kSide,
            [&] { force += spring_force(position(i, j), position(row, column)); });
      }
      velocity(i, j) = (velocity(i, j) + kTimeStep * force) * exp(-kTimeStep * drag());
    });
    parallel_for(position, [&](const Int& i, const Int& j) { position(i, j) += kTimeStep * velocity(i, j); });
  });

  Kernel<void()> measure =
      runtime.kernel("measure", [this] { length() = norm(position(kMiddle, kLast) - position(kMiddle, 0)); });

  double simulate(int steps, Real spring_stiffness, Real air_drag) const {
    stiffness.fill(spring_stiffness);
    drag.fill(air_drag);
    lay_flat();
    for (int step = 0; step < steps; ++step) advance();
    measure();
    return length.get();
  }
};

bool report(const char* name, double gradient, double expected) {
  const bool agree = expected != 0 && std::abs(gradient - expected) <= 0.02 * std::abs(expected);
  std::printf("by %-9s  tape %+.5e  finite differences %+.5e  %s\n", name, gradient, expected, agree ? "ok" : "WRONG");
  return agree;
}

}  // namespace

int main(int argument_count, char** arguments) try {
  char* rest = nullptr;
  const long given = argument_count > 1 ? std::strtol(arguments[1], &rest, 10) : 1600;
  if (argument_count > 2 || (rest != nullptr && *rest != '\0') || given < 400 || given > 5000) {
    std::fprintf(stderr, "usage: %s [steps, from 400 to 5000]\n", arguments[0]);
    return 2;
  }
  const int steps = static_cast<int>(given);
  constexpr double kStiffness = 1000;
  constexpr double kDrag = 1;

  const Runtime runtime;
  std::printf("on %s\n", runtime.device_name().c_str());
  const Cloth<float> cloth{runtime};
  const Tape tape = runtime.tape(cloth.length, [&] { cloth.simulate(steps, kStiffness, kDrag); });
  std::printf("length after %d steps: %.5f, with %.1f MB of tape\n", steps, cloth.length.get(),
              static_cast<double>(tape.peak_bytes()) / 1e6);

  const Cloth<double> exact{runtime};
  const auto slope = [&](double more_stiffness, double more_drag) {
    const double ahead = exact.simulate(steps, kStiffness + more_stiffness, kDrag + more_drag);
    const double behind = exact.simulate(steps, kStiffness - more_stiffness, kDrag - more_drag);
    return (ahead - behind) / (2 * (more_stiffness + more_drag));
  };
  const bool by_stiffness = report("stiffness", cloth.stiffness.grad().get(), slope(1e-3, 0));
  const bool by_drag = report("drag", cloth.drag.grad().get(), slope(0, 1e-6));
  return by_stiffness && by_drag ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
