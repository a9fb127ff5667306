#include <cmath>

#include "runtime/diagnostics/leftovers.h"
#include "runtime/launch/faults.h"
#include "runtime/testing.h"

namespace pullback::runtime {
namespace {

// A number and its derivative, for plain loops.
struct Sloped {
  double value = 0;
  double slope = 0;

  friend Sloped operator+(Sloped a, Sloped b) { return {a.value + b.value, a.slope + b.slope}; }
  friend Sloped operator*(Sloped a, Sloped b) { return {a.value * b.value, a.slope * b.value + a.value * b.slope}; }
  friend Sloped sin(Sloped a) { return {std::sin(a.value), a.slope * std::cos(a.value)}; }
};
using State = std::vector<Sloped>;

// Forgets its start slowly, so that a gradient is still far from zero after many steps.
Sloped advance(Sloped x) { return x + Sloped{0.01} * sin(x); }
Term advance(Term x) { return x + 0.01 * sin(x); }

class Taping : public SessionTest {
 protected:
  // `plain` does to the numbers of `start` what the program has done to `state`, whose squares are the loss.
  void expect_like(const SharedField& state, const Numbers& start, const std::function<void(State&)>& plain) {
    Numbers last, slopes;
    for (size_t varied = 0; varied < start.size(); ++varied) {
      State numbers;
      for (const double number : start) numbers.push_back({number, numbers.size() == varied ? 1.0 : 0.0});
      plain(numbers);
      Sloped total;
      for (const Sloped number : numbers) total = total + number * number;
      slopes.push_back(total.slope);
      last.push_back(numbers[varied].value);
    }
    EXPECT_THAT(slopes, testing::Contains(testing::Gt(0.1)));
    EXPECT_THAT(gradient(state), is_near(slopes));
    EXPECT_THAT(values(state), is_near(last));
  }

  static void advance_all(State& numbers, int steps) {
    for (Sloped& number : numbers) {
      for (int count = 0; count < steps; ++count) number = advance(number);
    }
  }
  void simulate(int steps) {
    for (int count = 0; count < steps; ++count) launch(step);
  }

  const Numbers first = {0.5, -1, 2};
  SharedField x = field("x", {3}, first);
  SharedProgram step = kernel([&](Sketch& k) { k.loop(3, [&](Term i) { k.store(x, {i}, advance(k.load(x, {i}))); }); });
  SharedProgram measure = sum_of_squares(x);
};

using Overwrites = Taping;
PULLBACK_ON_BOTH_DEVICES(Overwrites);

TEST_P(Overwrites, AreUndoneForTheReverseAndThenRedone) {
  const auto tape = differentiate([&] { simulate(20), launch(measure); });
  expect_like(x, first, [](State& numbers) { advance_all(numbers, 20); });
  EXPECT_GE(tape->peak_bytes(), 19 * x->bytes());
}

TEST_P(Overwrites, StateIndexedByTimeCostsNothing) {
  const SharedField path = field("path", {4, 2}, {1.5, -1});
  const SharedProgram square = kernel([&](Sketch& k) {
    const Term t = k.argument();
    k.loop(2, [&](Term i) { k.store(path, {t + 1, i}, k.load(path, {t, i}) * k.load(path, {t, i})); });
  });
  const SharedProgram end =
      kernel([&](Sketch& k) { k.loop(2, [&](Term i) { k.add(loss, {}, k.load(path, {3, i})); }); });
  const auto tape = differentiate([&] { launch(square, 0), launch(square, 1), launch(square, 2), launch(end); });
  EXPECT_THAT(gradient(path),
              is_near({8 * std::pow(1.5, 7), -8, 4 * std::pow(1.5, 6), 4, 2 * std::pow(1.5, 4), 2, 1, 1}));
  EXPECT_EQ(tape->peak_bytes(), 0);
}

TEST_P(Overwrites, RetainGradChoosesBetweenTheValueFirstReadAndTheValueOnEntry) {
  const SharedField once = field("once", {3}), twice = field("twice", {3});
  const auto scale_into = [&](const SharedField& target) {
    return kernel([&](Sketch& k) { k.loop(3, [&](Term i) { k.store(target, {i}, k.argument() * k.load(x, {i})); }); });
  };
  const SharedProgram set_once = scale_into(once), set_twice = scale_into(twice);
  const SharedProgram use_once = sum_of_squares(once), use_twice = sum_of_squares(twice);
  for (const bool retain_grad : {true, false}) {
    const auto compute = [&] {
      launch(set_once, 2), launch(use_once);
      launch(set_twice, 7);
      launch(set_twice, 3), launch(use_twice);
      launch(set_twice, 5), launch(use_twice);
    };
    differentiate(compute, {.retain_grad = retain_grad});
    // The loss is (4 + 9 + 25) x^2.
    EXPECT_THAT(gradient(x), ElementsAre(38, -76, 152));
    EXPECT_EQ(gradient(once), retain_grad ? Numbers({2, -4, 8}) : Numbers(3));
    EXPECT_EQ(gradient(twice), retain_grad ? Numbers({3, -6, 12}) : Numbers(3));
  }
}

TEST_P(Overwrites, FewWritesToALargeFieldSaveLittle) {
  constexpr int kCells = 20'000, kSteps = 20;
  const SharedField large = field("large", {kCells}, Numbers(kCells, 0.5));
  const SharedField places = field("places", {2}, {7, kCells - 1}, Type::I32);
  const SharedProgram touch = kernel([&](Sketch& k) {
    k.loop(2, [&](Term i) {
      const Term place = k.load(places, {i});
      k.store(large, {place}, advance(k.load(large, {place})));
    });
  });
  const SharedProgram total = sum_of_squares(large);
  const auto tape = differentiate([&] {
    launch(total);
    for (int count = 0; count < kSteps; ++count) launch(touch);
    launch(total);
  });
  State moved = {{0.5, 1}};
  advance_all(moved, kSteps);
  Numbers slopes(kCells, 2), last(kCells, 0.5);
  slopes[7] = slopes.back() = 1 + (moved[0] * moved[0]).slope;
  last[7] = last.back() = moved[0].value;
  EXPECT_THAT(gradient(large), is_near(slopes));
  EXPECT_THAT(values(large), is_near(last));
  EXPECT_LT(tape->peak_bytes(), large->bytes() / 10);
}

TEST_P(Overwrites, ALoopOfUnknownLengthKeepsWhatItOverwrites) {
  const Numbers start = {0.5, -1, 2, 0.25, 1, 1.5}, lengths = {0, 7, 300};
  const SharedField pairs = field("pairs", {3, 2}), counts = field("counts", {3}, lengths, Type::I32);
  const SharedProgram mix = kernel([&](Sketch& k) {
    k.loop(3, [&](Term i) {
      k.loop(k.load(counts, {i}), [&](Term n) {
        k.store(pairs, {i, n % 2}, k.load(pairs, {i, n % 2}) + 0.001 * sin(k.load(pairs, {i, (n + 1) % 2})));
      });
    });
  });
  const SharedProgram total = kernel([&](Sketch& k) {
    k.loop(3,
           [&](Term i) { k.loop(2, [&](Term j) { k.add(loss, {}, k.load(pairs, {i, j}) * k.load(pairs, {i, j})); }); });
  });
  constexpr int kLaunches = 12;
  const auto check = [&](std::optional<size_t> limit) {
    assign(pairs, start);
    const auto compute = [&] {
      for (int count = 0; count < kLaunches; ++count) launch(mix);
      launch(total);
    };
    const size_t peak = differentiate(compute, {.memory_limit = limit})->peak_bytes();
    expect_like(pairs, start, [&](State& numbers) {
      for (int row = 0; row < 3 * kLaunches; ++row) {
        Sloped* pair = &numbers[size_t{2} * (row % 3)];
        for (int n = 0; n < lengths[row % 3]; ++n) pair[n % 2] = pair[n % 2] + Sloped{0.001} * sin(pair[(n + 1) % 2]);
      }
    });
    return peak;
  };
  const size_t whole = check({});
  EXPECT_GE(whole, sizeof(double) * 300 * kLaunches);
  EXPECT_LE(check(whole / 2), whole / 2);
}

TEST_P(Overwrites, AnOperationIsReversedOnTheValuesThatItSaw) {
  const SharedField y = field("y", {3});
  const auto forward = [&] {
    for (int i = 0; i < 3; ++i) y->write(i, 0, real(values(x)[i] * values(x)[i]));
  };
  const auto backward = [&] {
    for (int i = 0; i < 3; ++i) x->gradient().write(i, 0, real(gradient(x)[i] + 2 * values(x)[i] * gradient(y)[i]));
  };
  const SharedProgram total = sum_of_squares(y);
  differentiate([&] { session.run({"square", {x}, {y}, forward, backward}), simulate(2), launch(total); });
  EXPECT_THAT(gradient(x), ElementsAre(0.5, -4, 32));
}

// Kernels whose index leaves the first row of a grid and lands in the second.
class Strays : public Taping {
 protected:
  void TearDown() override {
    EXPECT_THAT(session.warnings().take(), testing::ElementsAre(testing::HasSubstr("another element of the field")));
  }

  const Numbers start = {0.5, 1, 1.5, 2, -0.5, 0.25};
  SharedField grid = field("grid", {2, 3}, start);
  SharedProgram advance_row = kernel([&](Sketch& k) {
    k.loop(3, [&](Term i) { k.store(grid, {k.argument(), i}, advance(k.load(grid, {k.argument(), i}))); });
  });
  SharedProgram total = kernel([&](Sketch& k) {
    k.loop(2,
           [&](Term i) { k.loop(3, [&](Term j) { k.add(loss, {}, k.load(grid, {i, j}) * k.load(grid, {i, j})); }); });
  });
};
PULLBACK_ON_BOTH_DEVICES(Strays);

TEST_P(Strays, WhatALoadFoundIsSavedFromLaterStores) {
  const SharedProgram peek =
      kernel([&](Sketch& k) { k.loop(3, [&](Term i) { k.add(loss, {}, sin(k.load(grid, {0, i + k.argument()}))); }); });
  const SharedProgram erase = kernel([&](Sketch& k) { k.loop(3, [&](Term i) { k.store(grid, {1, i}, 9.0); }); });
  differentiate([&] { launch(peek, 2), launch(erase); });
  EXPECT_THAT(gradient(grid), is_near({0, 0, std::cos(1.5), std::cos(2), std::cos(-0.5), 0}));
  EXPECT_THAT(values(grid), ElementsAre(0.5, 1, 1.5, 9, 9, 9));
}

TEST_P(Strays, WhatAStoreOverwroteIsSavedWithOrWithoutCheckpoints) {
  constexpr int kRounds = 100;
  const SharedProgram poke = kernel([&](Sketch& k) { k.store(grid, {0, k.argument()}, k.load(grid, {0, 0}) * 0.5); });
  const auto check = [&](std::optional<size_t> limit) {
    assign(grid, start);
    const auto compute = [&] {
      for (int round = 0; round < kRounds; ++round) {
        launch(advance_row, 1), launch(advance_row, 0);
        if (round % 40 == 39) launch(total), launch(poke, 4);
      }
      set(loss, 0, 0);
      launch(total);
    };
    const size_t peak = differentiate(compute, {.retain_grad = false, .memory_limit = limit})->peak_bytes();
    expect_like(grid, start, [&](State& numbers) {
      for (int round = 0; round < kRounds; ++round) {
        advance_all(numbers, 1);
        if (round % 40 == 39) numbers[4] = numbers[0] * Sloped{0.5};
      }
    });
    return peak;
  };
  const size_t limit = check({}) / 2;
  EXPECT_LE(check(limit), limit);
}

TEST_P(Strays, TheReverseOfAnEarlierLoadFindsWhatAStoreOverwrote) {
  const SharedProgram poke = kernel([&](Sketch& k) { k.store(grid, {0, k.argument()}, 9.0); });
  differentiate([&] { launch(total), launch(poke, 4), launch(total); });
  EXPECT_THAT(gradient(grid), ElementsAre(2, 4, 6, 8, -1, 1));
  EXPECT_THAT(values(grid), ElementsAre(0.5, 1, 1.5, 2, 9, 0.25));
}

TEST_P(Strays, OneThatMeetsAStoreOfItsOwnLoopIsRefused) {
  const SharedProgram shift = kernel(
      [&](Sketch& k) { k.loop(3, [&](Term i) { k.store(grid, {1, i}, sin(k.load(grid, {0, i + k.argument()}))); }); });
  EXPECT_THAT([&] { differentiate([&] { launch(shift, 1), launch(total); }); },
              throws<GradientError>("an index of grid leaves its axis"));
}

using MemoryLimits = Taping;
PULLBACK_ON_BOTH_DEVICES(MemoryLimits);

TEST_P(MemoryLimits, ChangeNeitherGradientsNorValues) {
  constexpr int kSteps = 400;
  for (const size_t limit : {2'400, 4'000, 100'000}) {
    SCOPED_TRACE(limit);
    assign(x, first);
    EXPECT_LE(differentiate([&] { simulate(kSteps), launch(measure); }, {.memory_limit = limit})->peak_bytes(), limit);
    expect_like(x, first, [](State& numbers) { advance_all(numbers, kSteps); });
  }
}

TEST_P(MemoryLimits, ReplaysRepeatWhatTheHostWrote) {
  const SharedField push = field("push", {3});
  const SharedProgram shove =
      kernel([&](Sketch& k) { k.loop(3, [&](Term i) { k.store(x, {i}, k.load(x, {i}) * k.load(push, {i})); }); });
  const auto compute = [&] {
    simulate(100);
    assign(push, {0.5, 0.25, 0.125}), launch(shove), simulate(100);
    set(push, 1, 0.75), launch(shove), simulate(100);
    session.fill(push, Plane::Primal, std::array{real(0.3)}), launch(shove), simulate(100);
    launch(measure);
  };
  EXPECT_LE(differentiate(compute, {.memory_limit = 3'000})->peak_bytes(), 3'000);
  expect_like(x, first, [](State& numbers) {
    advance_all(numbers, 100);
    for (const Numbers& factors : {Numbers{0.5, 0.25, 0.125}, Numbers{0.5, 0.75, 0.125}, Numbers(3, 0.3)}) {
      for (int i = 0; i < 3; ++i) numbers[i] = numbers[i] * Sloped{factors[i]};
      advance_all(numbers, 100);
    }
  });
}

TEST_P(MemoryLimits, OneThatIsTooSmallIsAnErrorBetweenLaunches) {
  int launches = 0;
  const auto compute = [&] {
    while (++launches < 100) launch(step);
  };
  EXPECT_THAT([&] { differentiate(compute, {.memory_limit = 100}); }, throws<OutOfMemory>("memory_limit"));
  State numbers = {{first[0]}};
  advance_all(numbers, launches);
  EXPECT_NEAR(get(x), numbers[0].value, 1e-12);
}

using HostWrites = Taping;
PULLBACK_ON_BOTH_DEVICES(HostWrites);

TEST_P(HostWrites, StoreConstants) {
  differentiate([&] { launch(measure), set(x, 1, 5), launch(measure), assign(x, {7, 7, 7}), launch(measure); });
  EXPECT_THAT(gradient(x), ElementsAre(2, -2, 8));
  EXPECT_THAT(values(x), ElementsAre(7, 7, 7));
}

TEST_P(HostWrites, SetAnInputIfNoKernelHasTouchedIt) {
  const auto compute = [&] { set(x, 1, 5), launch(measure); };
  differentiate(compute, {.retain_grad = false});
  EXPECT_THAT(gradient(x), ElementsAre(1, 10, 4));
  differentiate(compute, {.retain_grad = false, .host_writes_inputs = false});
  EXPECT_THAT(gradient(x), ElementsAre(1, 0, 4));
}

TEST_P(HostWrites, OfATrackedNumberCarryItsDerivative) {
  differentiate([&] {
    launch(measure);
    std::array<Number::Operand, 2> operands;
    operands[0].value = session.read(loss, Plane::Primal, 0, 0, &operands[0].number).as_double(Type::F64);
    operands[1].value = session.read(x, Plane::Primal, 2, 0, &operands[1].number).as_double(Type::F64);
    set(x, 2, 7);
    const double product = operands[0].value * operands[1].value;
    const std::array value{real(product)};
    session.write({.field = loss,
                   .plane = Plane::Primal,
                   .cell = 0,
                   .component = 0,
                   .values = value,
                   .number = derive(compiler::Op::Mul, product, operands)});
  });
  EXPECT_EQ(get(loss), 10.5);
  EXPECT_THAT(gradient(x), ElementsAre(2, -4, 8 + 5.25));
}

class Seeds : public Taping {
 protected:
  void compute() { launch(triple), launch(total); }

  // The loss is 9 x^2, so by x its gradient is 9, -18 and 36, and by y it is 3, -6 and 12.
  SharedField y = field("y", {3});
  SharedProgram triple = kernel([&](Sketch& k) { k.loop(3, [&](Term i) { k.store(y, {i}, 3 * k.load(x, {i})); }); });
  SharedProgram total = sum_of_squares(y);
};
PULLBACK_ON_BOTH_DEVICES(Seeds);

TEST_P(Seeds, EarlierGradientsAreClearedOrAddedToButNeverCarriedBack) {
  for (const bool clear : {true, true, false}) {
    differentiate([&] { compute(); }, {.clear_gradients = clear});
    EXPECT_EQ(gradient(x), clear ? Numbers({9, -18, 36}) : Numbers({18, -36, 72}));
    EXPECT_EQ(gradient(y), clear ? Numbers({3, -6, 12}) : Numbers({6, -12, 24}));
  }
}

TEST_P(Seeds, WhatTheHostWritesOverEarlierGradientsIsCarriedBackOnce) {
  differentiate([&] { compute(); });
  set(y, 1, 100, Plane::Gradient);
  differentiate([&] { compute(); }, {.clear_gradients = false});
  EXPECT_THAT(gradient(x), ElementsAre(18, 300 - 36, 72));
  EXPECT_THAT(gradient(y), ElementsAre(6, 100 - 6, 24));
  differentiate([&] { compute(); }, {.clear_gradients = false});
  EXPECT_THAT(gradient(x), ElementsAre(27, 300 - 54, 108));
}

TEST_P(Seeds, WhatAKernelWritesIsCarriedBack) {
  const SharedProgram seed = kernel([&](Sketch& k) { k.store(y, {k.argument()}, 10.0, Plane::Gradient); });
  differentiate([&] { compute(), launch(seed, 2); });
  EXPECT_THAT(gradient(x), ElementsAre(9, -18, 66));
}

TEST_P(Seeds, SeedingOverEarlierGradientsUnderABranchIsRefused) {
  const SharedProgram seed = kernel([&](Sketch& k) {
    k.loop(3, [&](Term i) { k.when(k.load(x, {i}) < 0, [&] { k.store(y, {i}, 10.0, Plane::Gradient); }); });
  });
  differentiate([&] { compute(), launch(seed); });
  EXPECT_THAT(gradient(x), ElementsAre(9, 12, 36));
  EXPECT_THAT([&] { differentiate([&] { compute(), launch(seed); }, {.clear_gradients = false}); },
              throws<GradientError>("y.grad holds seeds that are mixed"));
}

class Deferring : public Taping {
 protected:
  std::shared_ptr<DeferredTape> defer(const std::function<void()>& compute) {
    session.begin_tape(nullptr, {.retain_grad = false});
    compute();
    return session.defer_tape();
  }
  Adjoints from_loss() const {
    Adjoints adjoints;
    const Block& plane = adjoints[loss] = loss->allocate_alike(MemorySpace::Contents::Unset);
    loss->space().fill(loss->region_in(plane, Box::whole(loss->layout())), real(1));
    return adjoints;
  }
  // Shows the adjoints as the gradient, where `expect_like` looks.
  void publish(const Adjoints& adjoints) const {
    x->space().apply(BulkOp::Restore, x->gradient().whole(), Counterpart::packed(adjoints.at(x).data()));
  }
};
PULLBACK_ON_BOTH_DEVICES(Deferring);

TEST_P(Deferring, ATapeCanBeReversedAgainWhateverHappensToItsFields) {
  const auto tape = defer([&] { simulate(5), launch(measure); });
  const Numbers last = values(x);
  for (const Numbers& meanwhile : {last, Numbers{7, 8, 9}, Numbers{1, 1, 1}}) {
    if (meanwhile != last) assign(x, meanwhile);
    assign(x, {4, 5, 6}, Plane::Gradient);
    Adjoints adjoints = from_loss();
    session.reverse(*tape, adjoints);
    EXPECT_EQ(values(x), meanwhile);
    EXPECT_THAT(gradient(x), ElementsAre(4, 5, 6));
    publish(adjoints);
    if (meanwhile != last) assign(x, last);
    expect_like(x, first, [](State& numbers) { advance_all(numbers, 5); });
  }
}

TEST_P(Deferring, AdjointsPassFromOneTapeToTheOneBefore) {
  const auto earlier = defer([&] { simulate(3); });
  const auto later = defer([&] { simulate(4), launch(measure); });
  Leftovers leftovers(session, [] { return true; });
  leftovers.add(*earlier, std::make_shared<Leftovers::Origin>("the earlier tape"));
  const Leftovers::Inheritance inherited = leftovers.inherit();
  Adjoints adjoints = from_loss();
  EXPECT_FALSE(inherited.find_dependence(adjoints));
  session.reverse(*later, adjoints);
  EXPECT_EQ(inherited.find_dependence(adjoints), std::pair(x->name(), std::string("the earlier tape")));
  session.reverse(*earlier, adjoints);
  publish(adjoints);
  expect_like(x, first, [](State& numbers) { advance_all(numbers, 7); });
}

class Failures : public Taping {
 protected:
  void expect_the_next_tape_to_work() {
    assign(x, first);
    differentiate([&] { launch(measure); });
    EXPECT_THAT(gradient(x), ElementsAre(1, -2, 4));
  }
};
PULLBACK_ON_BOTH_DEVICES(Failures);

TEST_P(Failures, AKernelThatFailsSpoilsTheTape) {
  const SharedProgram insist = kernel(
      [&](Sketch& k) { k.loop(3, [&](Term i) { k.when(k.load(x, {i}) < 0, [&] { k.fail_with("negative"); }); }); });
  const auto compute = [&] {
    launch(measure);
    EXPECT_THAT(([&] { launch(insist), session.device().wait(); }), throws<FailedAssertion>("negative"));
    launch(measure);
  };
  EXPECT_THAT([&] { differentiate(compute); }, throws<GradientError>("failed part of the way through"));
  EXPECT_EQ(get(loss), 10.5);
  expect_the_next_tape_to_work();
}

TEST_P(Failures, ACallWithAPartnerSpoilsTheTapeIfItFails) {
  const auto compute = [&] {
    session.begin_custom_call({"call", {}, [] {}});
    launch(measure);
    session.end_custom_call(/*succeeded=*/false);
  };
  EXPECT_THAT([&] { differentiate(compute); }, throws<GradientError>("failed part of the way through"));
  expect_the_next_tape_to_work();
}

TEST_P(Failures, ABackwardPassThatThrowsLeavesTheForwardValues) {
  Numbers last;
  const auto compute = [&] {
    simulate(2);
    session.begin_custom_call({"call", {}, [] { throw std::logic_error("mine"); }});
    session.end_custom_call();
    simulate(3), launch(measure);
    last = values(x);
  };
  EXPECT_THAT([&] { differentiate(compute); }, throws<std::logic_error>("mine"));
  EXPECT_EQ(values(x), last);
  expect_the_next_tape_to_work();
}

}  // namespace
}  // namespace pullback::runtime
