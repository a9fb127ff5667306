// With J the derivative of a tape's gradients by the values on entry, forward mode around the tape gives J v, and a
// tape around it J' u. Gradients on entry make J the Hessian.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "check.h"
#include "core/fail.h"
#include "core/scope_exit.h"
#include "instance.h"
#include "nodes.h"
#include "reference.h"

namespace pullback::random_programs {
namespace {

using compiler::Op;
using compiler::Scalar;
using compiler::Type;
using runtime::derive;
using runtime::Plane;

class Mismatch : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

double dot(const Arrays& a, const Arrays& b) {
  double sum = 0;
  for (size_t id = 0; id < a.size(); ++id) sum = std::inner_product(a[id].begin(), a[id].end(), b[id].begin(), sum);
  return sum;
}

double largest(const Arrays& arrays) {
  double found = 0;
  for (const std::vector<double>& numbers : arrays) {
    for (const double number : numbers) found = std::isnan(number) ? number : std::max(found, std::abs(number));
  }
  return found;
}

Arrays combine(Arrays a, double factor, const Arrays& b) {
  for (size_t id = 0; id < a.size(); ++id)
    std::ranges::transform(a[id], b[id], a[id].begin(), [&](double x, double y) { return x + factor * y; });
  return a;
}

class SecondOrder {
 public:
  SecondOrder(const Program& program, Expectation expected, Engine engine, uint64_t seed, Tally& tally)
      : program_(program),
        expected_(std::move(expected)),
        dice_(seed),
        tally_(tally),
        instance_(program,
                  {.device = engine == Engine::Cuda ? runtime::DeviceKind::Cuda : runtime::DeviceKind::Cpu,
                   .interpret = engine == Engine::Interpreter,
                   .lanes = dice_.pick({4, 8, 16}),
                   .check_indices = program.leaves_range ? std::optional(false) : std::nullopt,
                   .work_per_thread = 1},
                  dice_.pick({0, 0, 1, 7})),
        retains_(dice_.chance(40)) {
    for (const FieldSpec& field : program.fields) initial_.push_back(field.initial);
    outer_loss_->add_gradient();
  }

  void run() {
    const Arrays u = direction();
    const Arrays v = direction();
    const Arrays along_v = forward_over_reverse(v);
    scale_ = std::max({largest(along_v), expected_.gradient_scale, 1.0});
    tally_.with_gradient += largest(along_v) > 0 ? 1 : 0;
    compare_with_differences(v, along_v);
    under_a_limit([&](size_t limit) { compare("with an inner limit", forward_over_reverse(v, limit), along_v); });

    const Arrays back_from_u = reverse_over_reverse(u);
    scale_ = std::max(scale_, largest(back_from_u));
    under_a_limit([&](size_t limit) { compare("with an outer limit", reverse_over_reverse(u, limit), back_from_u); });
    const double product = dot(u, along_v);
    compare("reverse over reverse", {{dot(v, back_from_u)}}, {{product}});
    if (retains_) return;
    compare("the Hessian's transpose", forward_over_reverse(u), back_from_u);
    compare("reverse over forward", reverse_over_forward(v), along_v);
    compare("forward over forward", {{forward_over_forward(u, v)}}, {{product}});
  }

 private:
  Arrays direction() {
    Arrays numbers = initial_;
    for (size_t id = 0; id < numbers.size(); ++id) {
      for (double& number : numbers[id]) number = is_input(id) ? dice_.real() : 0;
    }
    return numbers;
  }

  void compare(const char* what, const Arrays& got, const Arrays& wanted) const {
    const double error = largest(combine(got, -1, wanted));
    if (std::isnan(error) || error > 1e-7 * scale_) fail<Mismatch>("{} is off by {} in {}", what, error, scale_);
  }

  // A limit below what the last run took.
  template <class Check>
  void under_a_limit(const Check& check) {
    const size_t limit = peak_bytes_ * dice_.between(40, 95) / 100;
    try {
      if (limit != 0) check(limit);
      tally_.with_checkpoints += limit != 0 ? 1 : 0;
    } catch (const OutOfMemory&) {
      return;
    }
  }

  void on_tape(const std::shared_ptr<runtime::Field>& loss, bool retains, std::optional<size_t> limit,
               const std::function<void()>& compute) {
    const auto tape =
        session_.begin_tape(loss, {.retain_grad = retains, .memory_limit = limit, .host_writes_inputs = retains});
    try {
      compute();
    } catch (...) {
      session_.end_tape(/*differentiate=*/false);
      throw;
    }
    session_.end_tape();
    peak_bytes_ = tape->peak_bytes();
  }

  void along(const Arrays& seed, const std::function<void()>& compute) {
    session_.begin_forward_mode();
    const ScopeExit end([&] { session_.end_forward_mode(); });
    instance_.seed_duals(seed);
    compute();
  }

  void first_order(std::optional<size_t> limit = {}) {
    on_tape(instance_.loss(), retains_, limit, [&] { instance_.run_actions(); });
  }

  // Stores what the host makes of a plane in the outer loss: its product with `weights`.
  void weigh(Plane plane, const Arrays& weights) {
    runtime::Number::Operand sum;
    instance_.for_each_entry([&](size_t id, size_t entry, const auto& field, int64_t cell, int component) {
      if (weights[id][entry] == 0) return;
      runtime::Number::Operand term;
      term.value = session_.read(field, plane, cell, component, &term.number).as_double(Type::F64);
      const double product = term.value * weights[id][entry];
      term = {derive(Op::Mul, product, {term, runtime::Number::Operand{.value = weights[id][entry]}}), product};
      sum = {derive(Op::Add, sum.value + product, {sum, term}), sum.value + product};
    });
    const Scalar value = Scalar::of_float(Type::F64, sum.value);
    session_.write({.field = outer_loss_, .plane = Plane::Primal, .values = {&value, 1}, .number = sum.number});
  }

  void weigh_loss() {
    Arrays weights = combine(initial_, -1, initial_);
    weights[0][0] = 1;
    weigh(Plane::Dual, weights);
  }

  bool is_input(size_t id) const { return id != 0 && program_.fields[id].has_gradient; }

  Arrays of_inputs(Arrays arrays) const {
    for (size_t id = 0; id < arrays.size(); ++id) {
      if (!is_input(id)) std::ranges::fill(arrays[id], 0);
    }
    return arrays;
  }

  Arrays forward_over_reverse(const Arrays& seed, std::optional<size_t> limit = {}) {
    instance_.set(Plane::Primal, initial_);
    along(seed, [&] { first_order(limit); });
    return of_inputs(instance_.get(Plane::Gradient, Plane::Dual));
  }

  Arrays reverse_over(std::optional<size_t> limit, const std::function<void()>& compute) {
    instance_.set(Plane::Primal, initial_);
    on_tape(outer_loss_, /*retains=*/false, limit, compute);
    return of_inputs(instance_.get(Plane::Gradient));
  }

  Arrays reverse_over_reverse(const Arrays& weights, std::optional<size_t> limit = {}) {
    return reverse_over(limit, [&] {
      first_order();
      weigh(Plane::Gradient, weights);
    });
  }

  Arrays reverse_over_forward(const Arrays& seed) {
    return reverse_over({}, [&] {
      along(seed, [&] { instance_.run_actions(); });
      weigh_loss();
    });
  }

  double forward_over_forward(const Arrays& outer, const Arrays& inner) {
    instance_.set(Plane::Primal, initial_);
    along(outer, [&] {
      along(inner, [&] { instance_.run_actions(); });
      weigh_loss();
    });
    return session_.read(outer_loss_, Plane::Dual, 0, 0).as_double(Type::F64);
  }

  // Nothing unless it takes the same path as the program itself, so that no kink lies between them.
  std::optional<Arrays> gradients_at(const Arrays& values) {
    Program moved = program_;
    for (size_t id = 0; id < values.size(); ++id) moved.fields[id].initial = values[id];
    const std::optional<Expectation> there = expect(moved);
    if (!there || there->path != expected_.path) return std::nullopt;
    if (!retains_) return of_inputs(there->entry_gradients);
    instance_.set(Plane::Primal, values);
    first_order();
    return of_inputs(instance_.get(Plane::Gradient));
  }

  // A long nonlinear program can curve too sharply for the usual step, so shorter ones get a try.
  void compare_with_differences(const Arrays& direction, const Arrays& claimed) {
    const size_t peak = peak_bytes_;
    const ScopeExit put_back([&] { peak_bytes_ = peak; });
    double error = 0;
    for (const double step : {1e-6, 1e-8, 1e-10}) {
      const std::optional<Arrays> ahead = gradients_at(combine(initial_, step, direction));
      const std::optional<Arrays> behind = gradients_at(combine(initial_, -step, direction));
      if (!ahead || !behind) return;
      error = largest(combine(claimed, -0.5 / step, combine(*ahead, -1, *behind)));
      if (error <= 1e-4 * scale_) return void(++tally_.with_finite_differences);
    }
    fail<Mismatch>("forward over reverse is off from finite differences by {} in {}", error, scale_);
  }

  const Program& program_;
  Expectation expected_;
  Dice dice_;
  Tally& tally_;
  Instance instance_;
  runtime::Session& session_ = instance_.runtime();
  std::shared_ptr<runtime::Field> outer_loss_ = session_.make_field("outer", Type::F64, {});
  bool retains_;
  Arrays initial_;
  double scale_ = 1;
  size_t peak_bytes_ = 0;
};

}  // namespace

std::optional<std::string> check_second_order(const Program& program, Engine engine, uint64_t seed, Tally& tally) {
  std::optional<Expectation> expected = program.single_precision ? std::nullopt : expect_steadily(program);
  if (!expected) {
    ++tally.redrawn;
    return std::nullopt;
  }
  ++tally.programs;
  try {
    SecondOrder(program, std::move(*expected), engine, seed, tally).run();
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace pullback::random_programs
