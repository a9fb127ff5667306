#include "runtime/solvers/krylov.h"

#include <cmath>
#include <limits>

namespace pullback::runtime {
namespace {

using compiler::Op;
using Index = Formula::Index;
using Term = Formula::Term;

// Each round starts again from the true residual, which the iterations lose sight of by rounding.
constexpr int kMaxRounds = 8;

// A residual beyond this share of the right-hand side is not put down to rounding: the matrix is singular.
double largest_rounding(Type type) { return type == Type::F32 ? 0.05 : 1e-5; }

// Below this cosine, BiCGSTAB's smoothing step is lengthened, or its next coefficients would be lost to rounding.
constexpr double kLeastCosine = 0.7;

// By how much weighing the rows may raise a relative residual.
constexpr double kMostImbalance = 30;
constexpr int kProbesOfRows = 3;

Term noise_at(const Index& index, Term seed) {
  Term bits = index.axes[0].as(Type::U32) + seed.as(Type::U32) * 0x3C6EF372 + 1;
  for (const double odd : {0x2C1B3C6D, 0x297A2D39}) {
    bits = bits * odd;
    bits = bits.apply(Op::Xor, bits.apply(Op::Shr, bits.like(15)));
  }
  return bits.as(Type::I32).as(Type::F64) * 0x1p-31;
}

bool can_divide_by(double number) { return number != 0 && std::isfinite(number); }

}  // namespace

Krylov::Krylov(Formulas& formulas, Backstage& backstage, const Field& model)
    : formulas_(formulas),
      backstage_(backstage),
      type_(model.type()),
      layout_(flat_layout(model.layout().elements())),
      sums_(std::make_shared<Field>("sums", type_, flat_layout(2), backstage.device().space())),
      wide_sums_(std::make_shared<Field>("sums", Type::F64, flat_layout(2), backstage.device().space())) {}

SharedField Krylov::zeros() const {
  return std::make_shared<Field>("a vector of the solver", type_, layout_, backstage_.device().space());
}

SharedField Krylov::noise(int seed) {
  SharedField vector = zeros();
  formulas_.run(backstage_, {{vector}, {static_cast<double>(seed)}}, [](Formula& f) {
    f.for_each([&](const Index& i) { f.arrays<1>()[0].store(i, noise_at(i, f.number(0, Type::I32))); });
  });
  return vector;
}

double Krylov::epsilon() const {
  return type_ == Type::F32 ? std::numeric_limits<float>::epsilon() : std::numeric_limits<double>::epsilon();
}

Krylov::Sums Krylov::sum(Formulas::Call call, Formulas::Body body, Type type) {
  const SharedField& sums = type == type_ ? sums_ : wide_sums_;
  clear(sums);
  call.views.emplace_back(sums);
  formulas_.run(backstage_, call, body);
  std::array<std::byte, 2 * sizeof(double)> image{};
  backstage_.space().download(sums->whole(), image.data());
  return {Scalar::read(type, image.data()).as_double(type), Scalar::read(type, &image[size_of(type)]).as_double(type)};
}

double Krylov::dot(const SharedField& a, const SharedField& b) {
  const auto body = [](Formula& f) {
    const auto [left, right, sums] = f.arrays<3>();
    f.for_each([&](const Index& i) { sums.add(f.integer(0), left[i] * right[i]); });
  };
  return sum({{a, b}}, body, type_).first;
}

// Squares of very large or small doubles leave the range, so those take a second pass.
double Krylov::norm(const SharedField& vector) {
  const auto body = [](Formula& f) {
    const auto [v, sums] = f.arrays<2>();
    f.for_each([&](const Index& i) {
      const Term entry = v[i].as(Type::F64) * f.number(0, Type::F64);
      sums.add(f.integer(0), entry * entry);
      sums.add(f.integer(1), entry.apply(Op::Abs));
    });
  };
  const auto [squares, size] = sum({{vector}, {1}}, body, Type::F64);
  if (!can_divide_by(size)) return size;
  if (size > 1e-100 && size < 1e100) return std::sqrt(squares);
  const double scale = size < 1 ? 0x1p600 : 0x1p-600;
  return std::sqrt(sum({{vector}, {scale}}, body, Type::F64).first) / scale;
}

double Krylov::distance(const SharedField& a, const SharedField& b) {
  const SharedField difference = zeros();
  combine(difference, 1, a, -1, b);
  return norm(difference);
}

void Krylov::combine(const SharedField& out, double p, const SharedField& a, double q, const SharedField& b) {
  formulas_.run(backstage_, {{out, a, b}, {p, q}}, [](Formula& f) {
    const auto [result, first, second] = f.arrays<3>();
    f.for_each([&](const Index& i) {
      result.store(i, f.number(0, Type::F64) * first[i] + f.number(1, Type::F64) * second[i]);
    });
  });
}

void Krylov::multiply(const SharedField& out, const SharedField& a, const SharedField& b) {
  formulas_.run(backstage_, {{out, a, b}}, [](Formula& f) {
    const auto [product, first, second] = f.arrays<3>();
    f.for_each([&](const Index& i) { product.store(i, first[i] * second[i]); });
  });
}

SharedField Krylov::row_weights(const Map& matrix, EmptyRows empty) {
  SharedField weights = zeros();
  const SharedField image = zeros();
  for (int seed = 0; seed < kProbesOfRows; ++seed) {
    matrix(noise(seed), image);
    formulas_.run(backstage_, {{weights, image}}, [](Formula& f) {
      const auto [size, entry] = f.arrays<2>();
      f.for_each([&](const Index& i) { size.store(i, size[i] + entry[i].apply(Op::Abs)); });
    });
  }
  const double if_empty = empty == EmptyRows::Vanish ? 0 : type_ == Type::F32 ? 1e30 : 1e200;
  formulas_.run(backstage_, {{weights}, {if_empty}}, [](Formula& f) {
    const auto [weight] = f.arrays<1>();
    f.for_each([&](const Index& i) {
      const Term size = weight[i];
      weight.store(i, (size == size.like(0)).select(f.number(0, weight.type()), size.like(1) / size));
    });
  });
  return weights;
}

bool Krylov::is_balanced(const Map& matrix, const SharedField& b, const SharedField& x, double tolerance) {
  const SharedField r = zeros();
  matrix(x, r);
  combine(r, 1, b, -1, r);
  const double bound = std::max(kMostImbalance * std::max(norm(r) / norm(b), tolerance), std::sqrt(epsilon()));
  const SharedField weights = row_weights(matrix, EmptyRows::Vanish);
  multiply(r, weights, r);
  multiply(weights, weights, b);
  return norm(r) <= bound * norm(weights);
}

double Krylov::rounding(const Map& map, const SharedField& x, const SharedField& image) {
  // A longer step than is wanted, so that rounding does not make it the same for all entries.
  constexpr double kExaggeration = 32;
  const SharedField moved = zeros();
  const SharedField other = zeros();
  formulas_.run(backstage_, {{moved, x}, {8 * kExaggeration * epsilon()}}, [](Formula& f) {
    const auto [to, from] = f.arrays<2>();
    f.for_each(
        [&](const Index& i) { to.store(i, from[i] * (noise_at(i, f.integer(0)) * f.number(0, Type::F64) + 1)); });
  });
  map(moved, other);
  return distance(other, image) / kExaggeration;
}

Outcome Krylov::solve(const Problem& problem, const SharedField& b, const SharedField& x) {
  const Map& judge = problem.judge ? problem.judge : problem.matrix;
  const SharedField image = zeros();
  const SharedField r = zeros();
  const SharedField step = zeros();
  const double size = norm(b);
  Outcome outcome;
  bool has_arrived = false;
  for (int round = 0;; ++round) {
    if (round > 0 || norm(x) != 0) judge(x, image);
    combine(r, 1, b, -1, image);
    const double before = std::exchange(outcome.residual, norm(r));
    const double excess = outcome.residual - problem.tolerance;
    const bool has_stalled = round == kMaxRounds || (round > 0 && outcome.residual > before / 2);
    const auto is_rounding = [&] {
      return (has_stalled && excess <= std::sqrt(epsilon()) * size) ||
             (excess <= largest_rounding(type_) * size && excess <= rounding(problem.matrix, x, image));
    };
    outcome.converged = excess <= 0 || (has_arrived && is_rounding() && is_balanced(judge, b, x, 0));
    if (outcome.converged || has_stalled || !std::isfinite(excess) || outcome.iterations >= problem.max_iterations)
      return outcome;

    // At this scale no square leaves the range, whatever the size of `b`.
    const double scale = std::max(outcome.residual, std::numeric_limits<double>::min());
    const double goal = std::max(problem.tolerance / scale, epsilon() / 8);
    combine(r, 1 / scale, r, 0, r);
    clear(step);
    has_arrived = problem.method == Method::BiCgStab ? bicgstab(problem, step, r, goal, outcome.iterations)
                                                     : conjugate_gradients(problem, step, r, goal, outcome.iterations);
    combine(x, 1, x, scale, step);
  }
}

bool Krylov::conjugate_gradients(const Problem& problem, const SharedField& x, const SharedField& r, double goal,
                                 int64_t& iterations) {
  const SharedField p = zeros();
  const SharedField q = zeros();
  // The preconditioned residual.
  const SharedField z = problem.weights ? zeros() : r;
  const auto weigh = [](Formula& f) {
    const auto [weighted, residual, weights, sums] = f.arrays<4>();
    f.for_each([&](const Index& i) {
      const Term entry = weights[i] * residual[i];
      sums.add(f.integer(0), entry * residual[i]);
      weighted.store(i, entry);
    });
  };
  const auto turn = [](Formula& f) {
    const auto [direction, residual] = f.arrays<2>();
    f.for_each([&](const Index& i) { direction.store(i, residual[i] + f.number(0, direction.type()) * direction[i]); });
  };
  const auto advance = [](Formula& f) {
    const auto [solution, residual, direction, image, sums] = f.arrays<5>();
    f.for_each([&](const Index& i) {
      const Term length = f.number(0, solution.type());
      const Term rest = residual[i] - length * image[i];
      solution.store(i, solution[i] + length * direction[i]);
      residual.store(i, rest);
      sums.add(f.integer(0), rest * rest);
    });
  };

  for (double rr = dot(r, r), rz = 1; iterations < problem.max_iterations;) {
    const double last_rz = std::exchange(rz, problem.weights ? sum({{z, r, problem.weights}}, weigh, type_).first : rr);
    if (!can_divide_by(rz)) return false;
    formulas_.run(backstage_, {{p, z}, {rz / last_rz}}, turn);
    problem.matrix(p, q);
    const double curvature = dot(p, q);
    if (!can_divide_by(curvature)) return false;
    rr = sum({{x, r, p, q}, {rz / curvature}}, advance, type_).first;
    ++iterations;
    if (std::sqrt(rr) <= goal) return true;
  }
  return false;
}

bool Krylov::bicgstab(const Problem& problem, const SharedField& x, const SharedField& r, double goal,
                      int64_t& iterations) {
  const SharedField shadow = zeros();
  const SharedField p = zeros();
  const SharedField v = zeros();
  const SharedField t = zeros();
  copy_memory(*shadow, *r);
  const auto turn = [](Formula& f) {
    const auto [direction, residual, image] = f.arrays<3>();
    const Type type = direction.type();
    f.for_each([&](const Index& i) {
      direction.store(i, residual[i] + f.number(0, type) * (direction[i] - f.number(1, type) * image[i]));
    });
  };
  const auto advance = [](Formula& f) {
    const auto [solution, residual, direction, image, fixed, sums] = f.arrays<6>();
    f.for_each([&](const Index& i) {
      const Term length = f.number(0, solution.type());
      const Term rest = residual[i] - length * image[i];
      solution.store(i, solution[i] + length * direction[i]);
      residual.store(i, rest);
      sums.add(f.integer(0), rest * rest);
      sums.add(f.integer(1), rest * fixed[i]);
    });
  };

  double rho = dot(shadow, r);
  for (double beta = 0, omega = 0; iterations < problem.max_iterations && can_divide_by(rho);) {
    formulas_.run(backstage_, {{p, r, v}, {beta, omega}}, turn);
    problem.matrix(p, v);
    const double slope = dot(shadow, v);
    if (!can_divide_by(slope)) return false;
    const double alpha = rho / slope;
    const double halfway = std::sqrt(sum({{x, r, p, v, shadow}, {alpha}}, advance, type_).first);
    ++iterations;
    if (halfway <= goal) return true;

    problem.matrix(r, t);
    const double length = norm(t);
    if (!can_divide_by(length)) return false;
    const double cosine = dot(t, r) / length / halfway;
    omega = std::copysign(std::max(std::abs(cosine), kLeastCosine), cosine) * halfway / length;
    const auto [rr, next_rho] = sum({{x, r, r, t, shadow}, {omega}}, advance, type_);
    if (std::sqrt(rr) <= goal) return true;
    beta = next_rho / rho * alpha / omega;
    rho = next_rho;
  }
  return false;
}

}  // namespace pullback::runtime
