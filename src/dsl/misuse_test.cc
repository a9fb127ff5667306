#include <optional>

#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

class Misuse : public KernelTest {
 protected:
  std::string refusal(const std::function<void()>& body) {
    return message_of([&] { runtime.kernel("bad", body); });
  }

  // Whatever went wrong, the next kernel and tape work.
  void TearDown() override {
    runtime.tape(loss, runtime.kernel("good", [&] { parallel_for(x, [&](Int i) { loss() += (i + 1) * x(i); }); }));
    expect_gradient(x, {1, 2, 3});
    KernelTest::TearDown();
  }

  Field<double> x = input("x", {3});
  std::optional<Int> escaped;
};

TEST_F(Misuse, AValueOutsideAnyKernel) {
  EXPECT_THAT(message_of([&] { x(0) = 1; }), AllOf(HasSubstr("outside any kernel"), names_line(0)));
  run([&] { escaped = 1; });
  EXPECT_THAT(message_of([&] { *escaped + 1; }), AllOf(HasSubstr("outside any kernel"), names_line(0)));
}

TEST_F(Misuse, AValueOfAnotherKernel) {
  run([&] { escaped = 1; });
  EXPECT_THAT(refusal([&] { x(*escaped) = 1; }), AllOf(HasSubstr("belongs to another kernel"), names_line(0)));
}

TEST_F(Misuse, AValueAfterItsScope) {
  const auto made = HasSubstr("misuse_test.cc:" + std::to_string(__LINE__ + 2) + " after the end of the branch");
  const auto read = [&] {
    parallel_for(3, [&](Int i) { escaped.emplace(i + 1); });
    x(0) = 2 * *escaped;
  };
  EXPECT_THAT(refusal(read), AllOf(made, names_line(-2)));
  EXPECT_THAT(refusal([&] { if_(x(0) > 0, [&] { escaped.emplace(1); }, [&] { *escaped = 2; }); }),
              HasSubstr("after the end of the branch"));
}

TEST_F(Misuse, JumpsWithNowhereToGo) {
  EXPECT_THAT(refusal([] { continue_(); }), AllOf(HasSubstr("no loop to leave"), names_line(0)));
  EXPECT_THAT(refusal([] { parallel_for(3, [](Int) { break_(); }); }), HasSubstr("cannot end a parallel loop"));
  const auto return_late = [] {
    std::optional<Return<>> kept;
    function([&](Return<> return_) { kept = return_; });
    function([&](Return<>) { (*kept)(); });
  };
  EXPECT_THAT(refusal(return_late), AllOf(HasSubstr("after the end of the function"), names_line(-2)));
}

TEST_F(Misuse, WrongRanksAndIndices) {
  EXPECT_THAT(refusal([&] { x(0, 1) = 2; }), AllOf(HasSubstr("x has 1 axes but got 2 indices"), names_line(0)));
  EXPECT_THAT(refusal([] { for_({1, 3}, [](Int) {}); }), HasSubstr("a loop has 2 axes but its body takes 1 indices"));
  EXPECT_THAT(refusal([] { Var<Triple>()[3]; }), HasSubstr("index 3 is out of range: the entries run from 0 to 2"));
  EXPECT_EQ(message_of([&] { x.get(); }), "x has 1 axes but got 0 indices");
  EXPECT_EQ(message_of<OutOfRange>([&] { x.set({-1}, 0); }), "x[-1] is out of range: axis 0 runs from 0 to 2");
  EXPECT_EQ(message_of([&] { x.copy_from({1, 2}); }), "copy_from got 2 elements but x, of shape [3], has 3");
}

TEST_F(Misuse, UpdatesThatCannotMeanWhatTheyDoInCpp) {
  const auto count = runtime.field<int>("count", {});
  EXPECT_THAT(refusal([&] { count() += 0.5; }), HasSubstr("add in place got f64 for a target of type i32"));
  EXPECT_THAT(refusal([] {
                Var<Vector<bool, 2>> flags;
                flags &= 2;
              }),
              HasSubstr("got i32 for a target of type u1"));
  EXPECT_THAT(refusal([&] { x(0) %= 2; }), HasSubstr("% needs integers but got f64"));
}

TEST_F(Misuse, TheHostsCallsInsideAKernel) {
  const auto other = runtime.kernel("other", [] {});
  EXPECT_THAT(refusal([&] { x(1) = x.get({0}); }),
              HasSubstr("get() is for the host, but was called inside kernel bad"));
  EXPECT_THAT(refusal([&] { x.fill(0); }), HasSubstr("fill() is for the host"));
  EXPECT_THAT(refusal(other), HasSubstr("a launch is for the host"));
  EXPECT_THAT(refusal([&] { Runtime().kernel("inner", [] {}); }), HasSubstr("kernel() is for the host"));
}

TEST_F(Misuse, FieldsOfAnotherRuntime) {
  const auto foreign = Runtime().field<double>("foreign", {}, {.needs_grad = true});
  EXPECT_THAT(refusal([&] { x(0) = foreign(); }), HasSubstr("kernel bad uses foreign, a field of another runtime"));
  EXPECT_THAT(message_of([&] { runtime.tape(foreign, [] {}); }),
              HasSubstr("tape: loss is foreign, a field of another"));
  EXPECT_THAT(message_of([&] { runtime.gradcheck(loss, [] {}, {.inputs = {foreign}}); }), HasSubstr("another runtime"));
}

TEST_F(Misuse, AnExceptionWhileAKernelIsBuilt) {
  const auto throw_in_loop = [] { parallel_for(3, [](Int) { throw std::logic_error("mine"); }); };
  EXPECT_THROW(runtime.kernel("bad", throw_in_loop), std::logic_error);
  EXPECT_THAT(refusal([&] { message_of<std::logic_error>(throw_in_loop); }), HasSubstr("half built"));
  EXPECT_THAT(refusal([&] { for_(2, [&](Int) { message_of<std::logic_error>(throw_in_loop); }); }),
              HasSubstr("half built"));
}

TEST_F(Misuse, BadOptionsAndArguments) {
  const auto plain = runtime.field<float>("plain", {});
  EXPECT_EQ(message_of([&] { plain.grad(); }), "plain has no grad(); create it with {.needs_grad = true}");
  EXPECT_THAT(message_of([&] { x.dual().grad(); }), HasSubstr("a derivative of x has no grad()"));
  EXPECT_THAT(message_of([&] { runtime.field<int>("n", {}, {.needs_grad = true}); }), HasSubstr("only a float field"));
  EXPECT_THAT(message_of([&] { runtime.field<int>("n", {-2}); }), HasSubstr("none may be negative"));
  EXPECT_THAT(message_of([] { Runtime({.threads = -1}); }), HasSubstr("threads is -1 but must be"));
  EXPECT_THAT(message_of([&] { runtime.tape(plain, [] {}); }), HasSubstr("loss is plain, which has no gradient"));
  EXPECT_THAT(message_of([&] { runtime.tape(loss.grad(), [] {}); }), HasSubstr("loss is loss.grad() but must be"));
  EXPECT_THAT(message_of([&] { runtime.tape(x, [] {}); }), HasSubstr("has 3 numbers but must be one"));
  EXPECT_THAT(message_of([&] { runtime.tape(loss, {}); }), HasSubstr("compute is empty"));
  EXPECT_THAT(message_of([&] { runtime.tape(loss, [] {}, {.memory_limit = 0}); }), HasSubstr("memory_limit is 0"));
  EXPECT_THAT(message_of([&] { runtime.forward_mode(x, {1}, [] {}); }), HasSubstr("seed has 1 elements"));
}

}  // namespace
}  // namespace pullback::kernels
