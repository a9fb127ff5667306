// Each mode by itself, over one that notes what reaches it; then their stack, and the observers.
#include <fmt/core.h>

#include "runtime/diagnostics/chain_watch.h"
#include "runtime/session/custom_call_mode.h"
#include "runtime/session/direct_mode.h"
#include "runtime/session/forward_mode.h"
#include "runtime/session/tape_mode.h"
#include "runtime/testing.h"

namespace pullback::runtime {
namespace {

using Log = std::vector<std::string>;

std::string describe(Shield shield) {
  return shield == Shield::None ? "" : shield == Shield::Replaced ? ", replaced" : ", no gradient";
}

std::string describe(const Field& field, Plane plane) {
  return field.name() + (plane == Plane::Gradient ? ".grad" : "");
}

// Passes everything on. It is also a mode that the session has never heard of.
class Recorder final : public Mode {
 public:
  explicit Recorder(Log& log) : log_(log) {}

  void launch(const KernelCall& call) override {
    log_.push_back("launch" + describe(call.shield));
    launched = call.program;
    Mode::launch(call);
  }
  void run(Runnable& runnable, const Launch& launch) override {
    log_.push_back(
        fmt::format("{} of {}", runnable.analysed().task.is_reverse ? "reverse" : "task", launch.range.iterations()));
    Mode::run(runnable, launch);
  }
  void operate(Operation operation) override {
    log_.push_back(operation.name);
    Mode::operate(std::move(operation));
  }
  Scalar read(const HostRead& read) override {
    log_.push_back("read " + describe(*read.field, read.plane) + describe(read.shield));
    return Mode::read(read);
  }
  void write(const HostWrite& write) override {
    log_.push_back("write " + describe(*write.field, write.plane) + describe(write.shield));
    Mode::write(write);
  }
  void note_gradient(Field& field, const Box& box, GradientOrigin origin) override {
    log_.emplace_back(origin == GradientOrigin::Seed ? "seed" : "computed");
    Mode::note_gradient(field, box, origin);
  }
  void begin_call(const CustomCall& call) override {
    log_.push_back("begin " + call.name);
    Mode::begin_call(call);
  }
  void end_call(const CustomCall& call, bool succeeded) override {
    log_.push_back("end " + call.name);
    Mode::end_call(call, succeeded);
  }

  SharedProgram launched;

 private:
  Log& log_;
};

class Scene : public SessionTest {
 protected:
  Log take() { return std::exchange(log, {}); }

  Log log;
  SharedField x = field("x", {2}, {2, 3});
  SharedProgram square =
      kernel([&](Sketch& k) { k.loop(2, [&](Term i) { k.store(x, {i}, k.load(x, {i}) * k.load(x, {i})); }); });
  SharedProgram measure = kernel([&](Sketch& k) { k.add(loss, {}, k.load(x, {0}) + 10 * k.load(x, {1})); });
  const CustomCall skipped{"skipped"};
  const CustomCall replaced{"replaced", {}, [&] { log.emplace_back("partner"); }};
};

// A stack that no session drives.
class Modes : public Scene {
 protected:
  void send(const SharedProgram& program, Shield shield = Shield::None) {
    std::vector<Scalar> parameters;
    program->bind(std::array{Scalar{}}, 0, parameters);
    stack.top().launch({program, parameters, nullptr, nullptr, {}, nullptr, shield});
  }
  double read(const SharedField& source, int64_t cell, Shield shield = Shield::None) {
    return stack.top().read({source, Plane::Primal, cell, 0, shield}).as_double(Type::F64);
  }
  void write(const SharedField& target, int64_t cell, double number, Plane plane = Plane::Primal,
             Shield shield = Shield::None) {
    stack.top().write({target, plane, cell, 0, std::array{real(number)}, nullptr, shield});
  }
  void note(int64_t cell, GradientOrigin origin) {
    stack.top().note_gradient(*x, Box::of_cell(x->layout(), cell), origin);
  }
  void operate() {
    stack.top().operate({.name = "operation", .forward = [&] { log.emplace_back("forward"); }, .backward = [] {}});
  }

  std::shared_ptr<Tape> make_tape() { return std::make_shared<Tape>(session.device(), loss, TapeOptions{}); }
  TapeMode& push_tape() { return stack.push<TapeMode>(make_tape(), observers, nullptr); }
  void reverse(const TapeMode& mode) {
    const std::unique_ptr<Mode> removed = stack.remove(mode);
    Tape& tape = *mode.tape();
    tape.finish_recording();
    const Mode& backward = stack.push<BackwardMode>(tape, nullptr);
    tape.backward(backward.below());
    stack.remove(backward);
  }

  Observers observers;
  ModeStack stack{std::make_unique<DirectMode>(session.device())};
  Recorder& recorder = stack.push<Recorder>(log);
};
PULLBACK_ON_BOTH_DEVICES(Modes);

TEST_P(Modes, DirectDoesJustWhatIsAsked) {
  stack.remove(recorder);
  const SharedProgram two_tasks = kernel([&](Sketch& k) {
    k.loop(2, [&](Term i) { k.store(x, {i}, k.load(x, {i}) + 1); });
    k.store(loss, {}, k.load(x, {0}) * k.load(x, {1}));
  });
  write(x, 1, 5);
  send(two_tasks);
  EXPECT_EQ(read(loss, 0), 18);
  write(x, kAllCells, 4, Plane::Gradient);
  EXPECT_THAT(gradient(x), ElementsAre(4, 4));
  operate();
  EXPECT_THAT(take(), ElementsAre("forward"));
  EXPECT_TRUE(stack.top().takes_steps());
}

TEST_P(Modes, DirectTellsSeedsFromResults) {
  const Box one = Box::of_cell(x->layout(), 0), other = Box::of_cell(x->layout(), 1);
  note(0, GradientOrigin::Seed);
  note(1, GradientOrigin::Computed);
  EXPECT_TRUE(x->gradient_state.seeds == std::vector{one});
  EXPECT_FALSE(x->gradient_state.computed.meets(one));
  EXPECT_TRUE(x->gradient_state.computed.meets(other));
}

TEST_P(Modes, ForwardSendsTheTangentUnlessThereIsNoGradient) {
  stack.push<ForwardMode>(observers, *session.device().space(), nullptr, 0).add_parameter(*x);
  assign(x, {1, 2}, Plane::Dual);
  send(square, Shield::Replaced);
  EXPECT_EQ(recorder.launched, square->tangent());
  EXPECT_THAT(dual(x), ElementsAre(4, 12));
  send(square, Shield::NoGradient);
  EXPECT_EQ(recorder.launched, square);
  EXPECT_THAT(values(x), ElementsAre(16, 81));
  send(measure);
  EXPECT_THAT(dual(loss), ElementsAre(124));
  EXPECT_THAT([&] { operate(); }, throws<Unsupported>("operation has no forward mode"));
  EXPECT_THAT(take(), ElementsAre("launch", "launch, no gradient", "launch"));
}

TEST_P(Modes, ForwardZeroesTheDualOfAConstantButNotOfAnUpdate) {
  stack.push<ForwardMode>(observers, *session.device().space(), nullptr, 0).add_parameter(*x);
  assign(x, {1, 2}, Plane::Dual);
  write(x, 0, 5);
  send(square);
  EXPECT_THAT(dual(x), ElementsAre(10, 12));
  stack.push<CustomCallMode>(skipped);
  Number ignored;
  stack.top().track({x, Plane::Primal, 0, 0}, ignored);
  write(x, 0, 1);
  EXPECT_THAT(dual(x), ElementsAre(10, 12));
  write(x, 1, 7);
  EXPECT_THAT(dual(x), ElementsAre(10, 0));
  EXPECT_THAT(take(), ElementsAre("write x", "launch", "write x, no gradient", "write x, no gradient"));
}

TEST_P(Modes, TapePassesDownTasksAndWhatTheHostDoes) {
  const TapeMode& mode = push_tape();
  send(square);
  operate();
  EXPECT_EQ(read(x, 1), 9);
  write(x, 0, 7);
  write(x, 0, 0, Plane::Gradient);
  note(0, GradientOrigin::Seed);
  note(0, GradientOrigin::Computed);
  send(measure);
  EXPECT_THAT(take(), ElementsAre("task of 2", "forward", "read x", "write x", "write x.grad", "seed", "computed",
                                  "task of 1"));
  std::vector<size_t> kinds;
  for (const Step& step : mode.tape()->steps()) kinds.push_back(step.action.index());
  EXPECT_THAT(kinds, ElementsAre(0, 2, 1, 0));

  reverse(mode);
  EXPECT_THAT(take(), ElementsAre("reverse of 1", "reverse of 2"));
  EXPECT_THAT(gradient(x), ElementsAre(0, 60));
}

TEST_P(Modes, TapePutsAPartnerInPlaceOfItsCallAndSkipsOneWithout) {
  const TapeMode& mode = push_tape();
  for (const CustomCall* call : {&replaced, &skipped}) {
    stack.top().begin_call(*call);
    send(square, call->shield());
    stack.top().end_call(*call, /*succeeded=*/true);
  }
  send(measure);
  EXPECT_THAT(take(), ElementsAre("task of 2", "task of 2", "task of 1"));
  reverse(mode);
  EXPECT_THAT(take(), ElementsAre("reverse of 1", "partner"));
  EXPECT_THAT(values(x), ElementsAre(16, 81));
  EXPECT_THAT(gradient(x), ElementsAre(1, 10));
}

TEST_P(Modes, BackwardRunsWhatAPartnerAsksAndUndoesWhatTheTapeNeeds) {
  const SharedField scratch = field("scratch", {});
  const CustomCall call{"call", {}, [&] {
                          EXPECT_FALSE(stack.top().takes_steps());
                          EXPECT_EQ(read(x, 1), 9);
                          stack.top().begin_call(skipped);
                          send(square);
                          stack.top().end_call(skipped, /*succeeded=*/true);
                          EXPECT_EQ(read(x, 1), 81);
                          write(x, 0, -1);
                          write(scratch, 0, 5);
                          write(x, 0, 100, Plane::Gradient);
                          note(0, GradientOrigin::Seed);
                        }};
  const TapeMode& mode = push_tape();
  const std::shared_ptr<Tape> tape = mode.tape();
  send(square);
  send(sum_of_squares(x));
  stack.top().begin_call(call);
  stack.top().end_call(call, /*succeeded=*/true);
  reverse(mode);
  EXPECT_THAT(take(), ElementsAre("task of 2", "task of 2", "task of 2", "computed", "reverse of 2", "reverse of 2"));
  EXPECT_EQ(tape->steps().size(), 3);
  EXPECT_THAT(values(x), ElementsAre(4, 9));
  EXPECT_THAT(values(scratch), ElementsAre(5));
  EXPECT_THAT(gradient(x), ElementsAre((100 + 8) * 4, 18 * 6));
}

TEST_P(Modes, CustomCallShieldsWhatPassesAndHidesInnerCalls) {
  stack.push<CustomCallMode>(replaced);
  EXPECT_FALSE(stack.top().takes_steps());
  send(square);
  write(x, 0, read(x, 1));
  EXPECT_THAT(take(), ElementsAre("launch, replaced", "read x, replaced", "write x, replaced"));
  stack.top().begin_call(skipped);
  const Mode& inner = stack.push<CustomCallMode>(skipped);
  send(square);
  stack.remove(inner);
  stack.top().end_call(skipped, /*succeeded=*/true);
  EXPECT_THAT(take(), ElementsAre("launch, no gradient"));
  EXPECT_THAT(values(x), ElementsAre(81, 81));
}

TEST_P(Modes, OneCanLeaveTheMiddleOfTheStack) {
  const Mode& middle = stack.push<CustomCallMode>(skipped);
  Log upper_log;
  const Recorder& upper = stack.push<Recorder>(upper_log);
  EXPECT_EQ(stack.find<Recorder>(), &upper);
  EXPECT_EQ(stack.find<CustomCallMode>(), &middle);
  read(x, 0);
  EXPECT_EQ(stack.remove(middle).get(), &middle);
  EXPECT_EQ(stack.find<CustomCallMode>(), nullptr);
  EXPECT_EQ(&upper.below(), &recorder);
  read(x, 0);
  stack.remove(upper);
  read(loss, 0);
  EXPECT_THAT(upper_log, ElementsAre("read x", "read x"));
  EXPECT_THAT(take(), ElementsAre("read x, no gradient", "read x", "read loss"));
}

using NewModes = Scene;
PULLBACK_ON_BOTH_DEVICES(NewModes);

class Twice final : public Mode {
 public:
  void launch(const KernelCall& call) override {
    below().launch(call);
    below().launch(call);
  }
};

TEST_P(NewModes, OneAboveATapeOrForwardModeIsDifferentiated) {
  const auto compute = [&] {
    const Mode& twice = session.push_mode<Twice>();
    launch(square);
    session.remove_mode(twice);
    launch(measure);
  };
  differentiate(compute);
  EXPECT_EQ(get(loss), 16 + 810);
  EXPECT_THAT(gradient(x), ElementsAre(32, 1080));

  assign(x, {2, 3});
  session.begin_forward_mode();
  assign(x, {1, 1}, Plane::Dual);
  compute();
  session.end_forward_mode();
  EXPECT_THAT(dual(loss), ElementsAre(32 + 1080));
}

TEST_P(NewModes, OneAtTheBottomGetsLaunchesCallsAndAllOfATapesTasks) {
  const Mode& recorder = session.push_mode<Recorder>(log);
  session.begin_custom_call(skipped);
  launch(square);
  session.end_custom_call();
  set(x, 0, 1, Plane::Gradient);
  differentiate([&] { launch(square), launch(measure); });
  session.remove_mode(recorder);
  launch(square);
  EXPECT_THAT(take(), ElementsAre("begin skipped", "launch, no gradient", "end skipped", "write x.grad", "seed",
                                  "write loss", "task of 2", "task of 1", "reverse of 1", "reverse of 2"));
  EXPECT_THAT(gradient(x), ElementsAre(8, 180));
}

class Listener final : public Observer {
 public:
  Listener(Session& session, Log& log) : Observer(session.observers()), log_(log) {}

 private:
  void on_launch(const SharedProgram& /*program*/, std::span<const Scalar> arguments, bool is_step) override {
    log_.push_back(fmt::format("{} {}", is_step ? "step" : "part", arguments[0].to_string(Type::I32)));
  }
  void on_hand_reverse(const Program& /*program*/) override { log_.emplace_back("by hand"); }
  void on_operation(const Operation& operation) override { log_.push_back(operation.name); }
  void on_track(const HostRead& read, const NumberPointer& /*number*/) override {
    log_.push_back("read " + read.field->name());
  }
  void on_write(const HostWrite& write) override {
    log_.push_back(fmt::format("write over {}", values(write.field)[0]));
  }
  void on_call(const CustomCall& call) override { log_.push_back("call " + call.name); }
  void on_return() override { log_.emplace_back("return"); }
  void on_open() override { log_.emplace_back("open"); }
  void on_differentiate(const SharedProgram& /*program*/) override { log_.emplace_back("differentiate"); }
  void on_backward(const Tape& tape) override {
    log_.push_back(fmt::format("backward from {}", gradient(tape.loss())[0]));
  }
  void on_close() override { log_.emplace_back("close"); }

  Log& log_;
};

using Observing = Scene;
PULLBACK_ON_BOTH_DEVICES(Observing);

TEST_P(Observing, EachEventOfATapeComesBeforeItsDeed) {
  const Listener listener(session, log);
  differentiate([&] {
    set(x, 0, 5);
    launch(square, 1);
    session.begin_custom_call(replaced);
    session.begin_custom_call(skipped);
    launch(measure, 2);
    session.end_custom_call();
    session.end_custom_call();
    session.run({.name = "operation", .forward = [&] { log.emplace_back("forward"); }, .backward = [] {}});
    get(loss);
  });
  EXPECT_THAT(take(),
              ElementsAre("open", "write over 2", "step 1", "differentiate", "call replaced", "part 2", "return",
                          "operation", "forward", "read loss", "backward from 0", "partner", "close"));
}

TEST_P(Observing, OtherModesAreHeardUntilTheObserverIsGone) {
  {
    const Listener listener(session, log);
    session.begin_forward_mode();
    launch(square, 1);
    session.end_forward_mode();
    session.launch_reverse(*measure, std::array{Scalar{}});
    session.begin_tape(loss);
    session.end_tape(/*differentiate=*/false);
  }
  launch(square, 2);
  EXPECT_THAT(take(), ElementsAre("open", "step 1", "differentiate", "close", "by hand", "open", "close"));
}

TEST_P(Observing, ChangesNoResult) {
  const auto check = [&] {
    assign(x, {2, 3});
    const auto tape = differentiate([&] { launch(square), launch(square), set(x, 0, 1), launch(measure); });
    EXPECT_THAT(values(x), ElementsAre(1, 81));
    EXPECT_THAT(gradient(x), ElementsAre(0, 1080));
    return std::pair(tape->steps().size(), tape->peak_bytes());
  };
  const auto unobserved = check();
  const Listener listener(session, log);
  const ChainWatch watch(session);
  EXPECT_EQ(check(), unobserved);
  EXPECT_THAT(take(), testing::Contains("close"));
}

}  // namespace
}  // namespace pullback::runtime
