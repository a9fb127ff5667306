#include "check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/scope_exit.h"
#include "instance.h"
#include "nodes.h"
#include "pullback/threads.h"
#include "reference.h"

namespace pullback::random_programs {
namespace {

using runtime::Plane;

constexpr int kMostRounds = 16;
constexpr int kMostActions = 100;

class Mismatch : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Relative to the largest value or adjoint.
double tolerance_for(const Program& program) { return program.single_precision ? 2e-3 : 1e-9; }

// Whether rounding alone moves a value or a gradient by a good part of the tolerance.
bool is_chaotic(const Program& program, const Expectation& clean, uint32_t noise) {
  const std::optional<Expectation> noisy = expect(program, noise);
  if (!noisy) return true;
  const auto near = [&](double scale) {
    return [bound = scale * tolerance_for(program) / 10](const std::vector<double>& a, const std::vector<double>& b) {
      return std::ranges::equal(a, b, [&](double x, double y) { return std::abs(x - y) <= bound; });
    };
  };
  const auto field_near = [&](const auto& a, const auto& b) {
    return std::ranges::equal(a, b, near(clean.gradient_scale));
  };
  return !std::ranges::equal(clean.values, noisy->values, near(clean.value_scale)) ||
         !std::ranges::equal(clean.retained_gradients, noisy->retained_gradients, field_near) ||
         !field_near(clean.entry_gradients, noisy->entry_gradients);
}

class Checker {
 public:
  Checker(const Program& program, Expectation expected, uint64_t seed, Tally& tally)
      : program_(program),
        expected_(std::move(expected)),
        dice_(seed),
        neutral_(dice_.chance(35)),
        built_(neutral_ ? add_neutral_code(program, seed) : program),
        tolerance_(tolerance_for(program)),
        tally_(tally) {
    for (const FieldSpec& field : program.fields) initial_.push_back(field.initial);
  }

  void run(Engine engine) {
    const auto is_zero = [](const std::vector<double>& field) {
      return std::ranges::count(field, 0.0) == std::ssize(field);
    };
    tally_.with_gradient +=
        std::all_of(expected_.entry_gradients.begin() + 1, expected_.entry_gradients.end(), is_zero) ? 0 : 1;
    tally_.with_neutral_code += neutral_ ? 1 : 0;

    // Debug mode would also raise a false alarm here, or a true one if the generator made a race.
    Instance interpreted(built_,
                         {.interpret = true,
                          .debug = !program_.leaves_range && !program_.may_race && dice_.chance(25),
                          .check_indices = check_indices(),
                          .max_branch_depth = branch_depth()},
                         open_axes());
    Arrays on_entry;
    if (engine == Engine::Interpreter) {
      check_tape(interpreted, /*retain_grad=*/true);
      on_entry = check_tape(interpreted, /*retain_grad=*/false);
      check_under_a_limit(interpreted, dice_.chance(50), 25);
    } else {
      on_entry = check_compiled(engine);
    }
    check_along_a_direction(interpreted, on_entry);
  }

 private:
  std::optional<bool> check_indices() const { return program_.leaves_range ? std::optional(false) : std::nullopt; }
  int open_axes() { return dice_.pick({0, 0, 0, 1, 2, 7}); }
  std::optional<int> branch_depth() { return dice_.pick<std::optional<int>>({std::nullopt, std::nullopt, 0, 1}); }

  // Each rule for stores is compiled apart, so one program takes one of them. Gives the gradients on entry.
  Arrays check_compiled(Engine engine) {
    const bool deterministic = dice_.chance(25);
    Instance compiled(built_,
                      {.device = engine == Engine::Cuda ? runtime::DeviceKind::Cuda : runtime::DeviceKind::Cpu,
                       .lanes = dice_.pick({4, 8, 8, 16}),
                       .piece_size = dice_.pick<size_t>({0, 0, 30, 300}),
                       .check_indices = check_indices(),
                       .deterministic = deterministic,
                       .work_per_thread = 1,
                       .max_branch_depth = branch_depth()},
                      open_axes());
    const bool retain_grad = dice_.chance(50);
    const ScopeExit default_threads([] { set_thread_count(0); });
    Arrays first;
    for (const int threads : {1, 2, 3}) {
      set_thread_count(threads);
      const Arrays gradients = check_tape(compiled, retain_grad);
      if (threads == 1) first = gradients;
      if (deterministic && gradients != first) fail<Mismatch>("the bits differ in run {}", threads);
    }
    set_thread_count(2);
    check_checkpoints(compiled, retain_grad);
    if (engine == Engine::Cuda && dice_.chance(25)) check_along_a_direction(compiled, expected_.entry_gradients);
    return retain_grad ? expected_.entry_gradients : first;
  }

  void compare(const char* what, size_t id, size_t entry, double got, std::span<const double> answers,
               double scale) const {
    if (std::ranges::any_of(answers, [&](double answer) { return std::abs(got - answer) <= tolerance_ * scale; }))
      return;
    fail<Mismatch>("{} of f{}, entry {}, is {} but should be {}", what, id, entry, got, answers.front());
  }

  Arrays check_tape(Instance& instance, bool retain_grad, std::optional<size_t> limit = {}) {
    instance.set(Plane::Primal, initial_);
    const auto recording = instance.runtime().begin_tape(
        instance.loss(), {.retain_grad = retain_grad, .memory_limit = limit, .host_writes_inputs = retain_grad});
    std::exception_ptr failure;
    try {
      for (int round = 0; round < rounds_; ++round) instance.run_actions();
    } catch (const OutOfMemory&) {
      instance.runtime().end_tape(/*differentiate=*/false);
      throw;
    }
    const Arrays values = instance.get(Plane::Primal);
    try {
      instance.runtime().end_tape();
    } catch (const OutOfMemory&) {
      failure = std::current_exception();
    }
    if (instance.get(Plane::Primal) != values) fail<Mismatch>("the backward pass changed the fields");
    if (failure) std::rethrow_exception(failure);
    peak_bytes_ = recording->peak_bytes();

    Arrays gradients = instance.get(Plane::Gradient);
    for (size_t id = 0; id < values.size(); ++id) {
      for (size_t entry = 0; entry < values[id].size(); ++entry) {
        compare("the value", id, entry, values[id][entry], {&expected_.values[id][entry], 1}, expected_.value_scale);
        if (!program_.fields[id].has_gradient) continue;
        const std::span<const double> answers = retain_grad
                                                    ? std::span<const double>(expected_.retained_gradients[id][entry])
                                                    : std::span<const double>(&expected_.entry_gradients[id][entry], 1);
        compare(retain_grad ? "the retained gradient" : "the gradient on entry", id, entry, gradients[id][entry],
                answers, expected_.gradient_scale);
      }
    }
    return gradients;
  }

  // A limit below what the whole trail takes forces replays. Gives whether the program fitted one.
  bool check_under_a_limit(Instance& instance, bool retain_grad, int least_percent) {
    const size_t limit = peak_bytes_ * dice_.between(least_percent, 95) / 100;
    if (limit == 0) return false;
    try {
      check_tape(instance, retain_grad, limit);
    } catch (const OutOfMemory&) {
      return false;
    } catch (const Mismatch& mismatch) {
      fail<Mismatch>("with a memory limit of {}, {}", limit, mismatch.what());
    }
    ++tally_.with_checkpoints;
    return true;
  }

  // Most programs are so short that their trail is smaller than the few copies of their state that checkpoints take.
  // Those get a second try with their actions repeated, which costs little beside compiling them.
  void check_checkpoints(Instance& instance, bool retain_grad) {
    if (check_under_a_limit(instance, retain_grad, 25)) return;
    const int rounds =
        std::min(kMostRounds, kMostActions / static_cast<int>(std::max<size_t>(program_.actions.size(), 1)));
    if (rounds < 2) return;
    Program longer = program_;
    for (int round = 1; round < rounds; ++round)
      std::ranges::copy(program_.actions, std::back_inserter(longer.actions));
    std::optional<Expectation> other = expect_steadily(longer);
    if (!other) return;
    std::swap(expected_, *other);
    rounds_ = rounds;
    const ScopeExit shorten([&] {
      std::swap(expected_, *other);
      rounds_ = 1;
    });
    try {
      check_tape(instance, retain_grad);
      check_under_a_limit(instance, retain_grad, 60);
    } catch (const Mismatch& mismatch) {
      fail<Mismatch>("with the actions run {} times, {}", rounds, mismatch.what());
    }
  }

  void check_along_a_direction(Instance& instance, const Arrays& gradients) {
    Arrays direction = initial_;
    double claimed = 0;
    double size = 1;
    for (size_t id = 0; id < direction.size(); ++id) {
      for (size_t entry = 0; entry < direction[id].size(); ++entry) {
        direction[id][entry] = id != 0 && program_.fields[id].has_gradient ? dice_.real() : 0;
        claimed += direction[id][entry] * gradients[id][entry];
        size += std::abs(direction[id][entry] * gradients[id][entry]);
      }
    }
    size = std::max(size, expected_.gradient_scale);
    instance.set(Plane::Primal, initial_);
    instance.runtime().begin_forward_mode();
    instance.set(Plane::Dual, direction);
    instance.run_actions();
    instance.runtime().end_forward_mode();
    compare("the derivative in forward mode", 0, 0, instance.get(Plane::Dual)[0][0], {&claimed, 1}, size);
    if (!program_.single_precision) check_finite_difference(instance, direction, claimed, size);
  }

  // Nothing unless both sides take the same path as the middle, so that no kink lies between them.
  std::optional<double> central_difference(Instance& instance, const Arrays& direction, double step) const {
    double losses[2];
    for (const int side : {0, 1}) {
      Program moved = program_;
      Arrays values;
      for (size_t id = 0; id < direction.size(); ++id) {
        std::vector<double>& initial = moved.fields[id].initial;
        for (size_t entry = 0; entry < initial.size(); ++entry)
          initial[entry] += (2 * side - 1) * step * direction[id][entry];
        values.push_back(initial);
      }
      const std::optional<Expectation> there = expect(moved);
      if (!there || there->path != expected_.path) return std::nullopt;
      instance.set(Plane::Primal, values);
      instance.run_actions();
      losses[side] = instance.get(Plane::Primal)[0][0];
    }
    return (losses[1] - losses[0]) / (2 * step);
  }

  // A long nonlinear program can curve too sharply for the usual step, so shorter ones get a try.
  void check_finite_difference(Instance& instance, const Arrays& direction, double claimed, double size) {
    std::optional<double> measured;
    for (const double step : {1e-7, 1e-9, 1e-11}) {
      measured = central_difference(instance, direction, step);
      if (!measured) return;
      if (std::abs(*measured - claimed) <= 1e-4 * size + 1e-6 * expected_.value_scale) {
        ++tally_.with_finite_differences;
        return;
      }
    }
    fail<Mismatch>("finite differences give {} but the tape gives {}", *measured, claimed);
  }

  const Program& program_;
  Expectation expected_;
  Dice dice_;
  bool neutral_;
  Program built_;
  double tolerance_;
  Tally& tally_;
  Arrays initial_;
  size_t peak_bytes_ = 0;
  int rounds_ = 1;  // How often a tape runs the actions, which `expected_` must agree with.
};

}  // namespace

std::optional<Expectation> expect_steadily(const Program& program) {
  std::optional<Expectation> expected = expect(program);
  if (expected && (is_chaotic(program, *expected, 1) || is_chaotic(program, *expected, 2))) expected.reset();
  return expected;
}

std::optional<std::string> check(const Program& program, Engine engine, uint64_t seed, Tally& tally) {
  std::optional<Expectation> expected = expect_steadily(program);
  if (!expected) {
    ++tally.redrawn;
    return std::nullopt;
  }
  ++tally.programs;
  try {
    Checker(program, std::move(*expected), seed, tally).run(engine);
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::optional<std::string> check_seed(uint64_t seed, Engine engine, Tally& tally, decltype(&check) judge) {
  const int64_t wanted = tally.programs + 1;
  for (uint64_t draw = seed; tally.programs < wanted; draw += uint64_t{1} << 40) {
    const Program program = seed % 5 == 4 ? make_sparse(generate(draw), draw) : generate(draw);
    if (!judge(program, engine, draw, tally)) continue;
    std::string problem = "it failed once, and passed when it was run again";
    const Program small = shrink(program, [&](const Program& candidate) {
      Tally ignored;
      const std::optional<std::string> found = judge(candidate, engine, draw, ignored);
      problem = found.value_or(problem);
      return found.has_value();
    });
    return fmt::format("seed {}: {}\n{}", seed, problem, to_string(small));
  }
  return std::nullopt;
}

}  // namespace pullback::random_programs
