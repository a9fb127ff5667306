#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

constexpr int kTokens = 3;
constexpr int kStreams = 2;
constexpr int kWidth = 5;
constexpr int kLayers = 40;
constexpr double kPadValue = 0.25;

// Layers of all four operators and a kernel, on state that each layer overwrites.
class Mixed : public EngineTest {
 protected:
  void compute() const {
    start();
    for (int layer = 0; layer < kLayers; ++layer) {
      modulate({.x = state, .scale = scale, .shift = shift, .y = modulated});
      mhc_post({.x = modulated, .h_res = h_res, .h_out = h_out, .h_post = h_post, .y = mixed});
      pad({.x = mixed, .pads = {2, 0}, .mode = PadMode::Reflect, .y = padded});
      strided_slice({.x = padded,
                     .slice = {.begin = {0, 0}, .end = {0, kWidth}, .strides = {1, 1}, .ellipsis_mask = 1},
                     .y = sliced});
      activate();
    }
  }

  // The same in plain loops, with `numbers` in place of the contents of `varied`.
  double plain_loss(const Field<double>& varied, const Numbers& numbers) const {
    const auto contents = [&](const Field<double>& field) { return &field == &varied ? numbers : field.to_vector(); };
    const Numbers scales = contents(scale), shifts = contents(shift), residual = contents(h_res);
    const Numbers block = contents(h_out), post = contents(h_post);
    Numbers now = contents(x);
    double total = 0;
    for (int layer = 0; layer < kLayers; ++layer) {
      const Numbers before = now;
      for (int n = 0; n < std::ssize(now); ++n) {
        const int token = n / (kStreams * kWidth), stream = n / kWidth % kStreams;
        const int source = std::abs(n % kWidth - 2), column = token * kWidth + source;
        double value = post[token * kStreams + stream] * block[column];
        for (int row = token * kStreams; row < (token + 1) * kStreams; ++row) {
          value += residual[row * kStreams + stream] *
                   (before[row * kWidth + source] * (1 + scales[column]) + shifts[column]);
        }
        now[n] = 0.1 * std::sin(value);
        total += now[n] * now[n] * (n % kWidth);
      }
    }
    return total;
  }

  void expect_gradients(double times = 1) const {
    EXPECT_NEAR(loss.get(), plain_loss(x, x.to_vector()), 1e-10);
    for (const Field<double>* field : {&x, &scale, &shift, &h_res, &h_out, &h_post}) {
      expect_gradient(
          *field, slopes([&](const Numbers& moved) { return times * plain_loss(*field, moved); }, field->to_vector()));
    }
  }

  const Shape shape = {kTokens, kStreams, kWidth};
  Field<double> x = input("x", shape);
  Field<double> scale = input("scale", {kTokens, kWidth});
  Field<double> shift = input("shift", {kTokens, kWidth});
  Field<double> h_res = input("h_res", {kTokens, kStreams, kStreams});
  Field<double> h_out = input("h_out", {kTokens, kWidth});
  Field<double> h_post = input("h_post", {kTokens, kStreams});
  Field<double> state = output("state", shape);
  Field<double> modulated = output("modulated", shape);
  Field<double> mixed = output("mixed", shape);
  Field<double> padded = output("padded", {kTokens, kStreams, kWidth + 2});
  Field<double> sliced = output("sliced", shape);
  Kernel<void()> start =
      runtime.kernel("start", [this] { parallel_for(x, [&](Int t, Int s, Int d) { state(t, s, d) = x(t, s, d); }); });
  Kernel<void()> activate = runtime.kernel("activate", [this] {
    parallel_for(state, [&](Int t, Int s, Int d) {
      state(t, s, d) = 0.1 * sin(sliced(t, s, d));
      loss() += pow(state(t, s, d), 2) * d;
    });
  });
};

PULLBACK_ON_BOTH_DEVICES(Mixed);

TEST_P(Mixed, MatchesPlainLoops) {
  runtime.tape(loss, [&] { compute(); });
  expect_gradients();
  runtime.tape(loss, [&] { compute(); }, {.clear_gradients = false, .retain_grad = false});
  expect_gradients(2);
}

TEST_P(Mixed, MatchesUnderAMemoryLimit) {
  const size_t limit = runtime.tape(loss, [&] { compute(); }).peak_bytes() / 2;
  const Numbers last = state.to_vector();
  EXPECT_LE(runtime.tape(loss, [&] { compute(); }, {.memory_limit = limit}).peak_bytes(), limit);
  expect_gradients();
  EXPECT_EQ(state.to_vector(), last);
}

TEST_P(Mixed, PassesGradcheck) {
  runtime.gradcheck(loss, [&] { compute(); });
}

class Operators : public EngineTest {
 protected:
  // Records `apply`, and makes the loss the sum of its result, `y`.
  Tape differentiate(const std::function<void()>& apply) {
    const auto add_up = runtime.kernel("add_up", [&] { parallel_for(y, [&](Int i, Int j) { loss() += y(i, j); }); });
    return runtime.tape(loss, [&] { apply(), add_up(); });
  }

  Field<double> x = input("x", {2, 2});
  Field<double> y = output("y", {2, 2});
};

PULLBACK_ON_BOTH_DEVICES(Operators);

TEST_P(Operators, SeeWhatKernelsWroteAndAreSeenByThem) {
  const auto from = runtime.field<int16_t>("from", {3});
  const auto to = runtime.field<int16_t>("to", {5});
  const auto count =
      runtime.kernel("count", [&](Int first) { parallel_for(from, [&](Int i) { from(i) = first + i; }); });
  const auto negate = runtime.kernel("negate", [&] { parallel_for(to, [&](Int i) { to(i) = -to(i); }); });
  for (const int first : {1, 10}) {
    count(first);
    pad({.x = from, .pads = {2, 0}, .value = 7, .y = to});
    negate();
    EXPECT_THAT(to.to_vector(), ElementsAre(-7, -7, -first, -first - 1, -first - 2));
  }
}

TEST_P(Operators, OptionalInputsMayBeAbsentOrWithoutGradients) {
  const auto fixed = runtime.field<double>("fixed", {2});
  fixed.copy_from({2, 3});
  differentiate([&] { modulate({.x = x, .scale = fixed, .y = y}); });
  expect_gradient(x, {3, 4, 3, 4});

  const auto mixing = runtime.field<double>("mixing", {2, 2});
  mixing.copy_from({1, 2, 3, 4});
  differentiate([&] { mhc_post({.x = x, .h_res = mixing, .y = y}); });
  expect_gradient(x, {3, 3, 7, 7});
}

TEST_P(Operators, AFieldGivenTwiceGetsBothGradients) {
  const auto both = input("both", {2});
  differentiate([&] { modulate({.x = x, .scale = both, .shift = both, .y = y}); });
  const Numbers numbers = x.to_vector();
  expect_gradient(both, {numbers[0] + numbers[2] + 2, numbers[1] + numbers[3] + 2});
}

TEST_P(Operators, AConstantPadValueIsKept) {
  differentiate([&] { pad({.x = x, .pads = {1, -1}, .value = kPadValue, .y = y}); });
  EXPECT_THAT(y.to_vector(), ElementsAre(kPadValue, x.get({0, 0}), kPadValue, x.get({1, 0})));
  expect_gradient(x, {1, 0, 1, 0});
}

TEST_P(Operators, TheAxesOfAnElementComeLast) {
  // Long enough for the planes of the components to be padded.
  using Square = Matrix<double, 2, 2>;
  const auto squares = runtime.field<Square>("squares", {300}, {.needs_grad = true});
  squares.set({299}, {{{1, 2}, {3, 4}}});
  differentiate([&] {
    strided_slice({.x = squares, .slice = {.begin = {-1}, .end = {0}, .strides = {1}, .shrink_axis_mask = 1}, .y = y});
  });
  EXPECT_THAT(y.to_vector(), ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(squares.grad().get({299}), (Square{{{1, 1}, {1, 1}}}));
  EXPECT_EQ(squares.grad().get({298}), Square{});
}

TEST_P(Operators, AnOutputWithoutAGradientIsExplainedOrRefused) {
  const auto line = names_line(3);
  const auto through = [&](const Field<double>& plain) {
    return differentiate([&] {
      modulate({.x = x, .y = plain});
      modulate({.x = plain, .shift = input("shift", {2}), .y = y});
    });
  };
  const Tape tape = through(runtime.field<double>("plain", {2, 2}, {.needs_grad = false}));
  EXPECT_THAT(tape.explain(x).text, AllOf(HasSubstr("ends in modulate, at plain"), line));
  EXPECT_THAT(message_of<GradientError>([&] { through(runtime.field<double>("plain", {2, 2})); }),
              AllOf(HasSubstr("plain was created without needs_grad"), line));
}

TEST_P(Operators, ARefusalLeavesTheTapeWorking) {
  const auto foreign = Runtime().field<double>("foreign", {2, 2});
  const auto whole = runtime.field<int>("whole", {2, 2});
  const auto other = runtime.field<int>("other", {2, 2});
  differentiate([&] {
    EXPECT_THAT(message_of([&] { modulate({.x = y, .y = y}); }), AllOf(HasSubstr("x and y are both y"), names_line(0)));
    EXPECT_THAT(message_of([&] { modulate({.x = foreign, .y = y}); }), HasSubstr("x is foreign, a field of another"));
    EXPECT_THAT(message_of([&] { modulate({.x = x, .y = y.grad()}); }), HasSubstr("y is y.grad() but must be"));
    EXPECT_THAT(message_of([&] { pad({.x = x, .pads = {1, 0}, .y = y}); }), AllOf(HasSubstr("[2, 3]"), names_line(0)));
    EXPECT_THAT(message_of([&] { pad({.x = whole, .pads = {1, -1}, .value = 0.5, .y = other}); }),
                HasSubstr("value is 0.5 but must fit x, which is i32"));
    modulate({.x = x, .y = y});
  });
  expect_gradient(x, {1, 1, 1, 1});
  EXPECT_THAT(
      message_of<Unsupported>([&] { runtime.forward_mode(x, Numbers(4), [&] { modulate({.x = x, .y = y}); }); }),
      HasSubstr("modulate has no forward mode"));
}

}  // namespace
}  // namespace pullback::kernels
