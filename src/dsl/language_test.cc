// A kernel must compute what the same C++ would.
#include <algorithm>
#include <numeric>

#include "dsl/testing.h"

namespace pullback::kernels {
namespace {

using Language = EngineTest;
PULLBACK_ON_BOTH_DEVICES(Language);

using Pair = Vector<int, 2>;
using Whole = Vector<int, 3>;

static_assert(std::same_as<decltype(Int() * 0.5F), Float> && std::same_as<decltype(0.5 * Float()), Double>);
static_assert(std::same_as<decltype(Var<uint8_t>() + Bool()), Int> && std::same_as<decltype(sqrt(Int())), Double>);
static_assert(std::same_as<decltype(Float() * Whole()), Var<Vector<float, 3>>>);

template <class A, class B>
concept Adds = requires(A a, B b) { a + b; };
template <class A>
concept HasRemainder = requires(A a) { a % 2; };
template <class Index>
concept Indexes = requires(Field<int> field, Index index) { field(index); };
static_assert(Adds<Var<Pair>, Int> && !Adds<Var<Pair>, Var<Whole>> && HasRemainder<Int> && !HasRemainder<Float>);
static_assert(Indexes<Int> && Indexes<size_t> && !Indexes<Float> && !Indexes<double>);
static_assert(!std::is_assignable_v<Int, int> && !std::is_assignable_v<const Int&, int>);
static_assert(!std::is_convertible_v<Int, int> && !std::is_convertible_v<Bool, bool>);

// Run on `int` and on `Int`.
template <class Number, class Numbers>
Number shuffle(Number a) {
  Number b = a;
  b += 5;
  Number& alias = a;
  alias *= 3;
  Number c = b;
  c = a;
  a = b = b - 1;
  std::swap(a, c);
  [copy = a]() mutable { copy += 100; }();
  std::vector<Number> list(2, c);
  list.push_back(a);
  list[0] -= 2;
  std::reverse(list.begin(), list.end());
  Numbers v = {a, b};
  const Numbers before = v;
  v = {v[1], v[0]};
  v[0] += v[1];
  Number entry = v[1];
  entry <<= 2;
  entry += b++;
  --v[1];
  return a + 3 * b + 7 * c + 11 * list[0] + 13 * list[1] + 17 * list[2] + 19 * before[0] + 23 * v[0] + 29 * v[1] +
         entry;
}

TEST_P(Language, CopiesAndAssignmentsMeanWhatTheyDoInCpp) {
  const auto kernel = runtime.kernel("shuffle", shuffle<Int, Var<Pair>>);
  for (const int a : {-4, 0, 9}) EXPECT_EQ(kernel(a), (shuffle<int, Pair>(a)));
}

TEST_P(Language, AnElementKeepsTheValueThatItWasReadWith) {
  const auto x = runtime.field<int>("x", {3});
  x.copy_from({1, 2, 3});
  run([&] {
    const auto first = x(0);
    Var second = x(1);
    x(0) = x(2);
    second *= 10;
    x(2) = first + second;
  });
  EXPECT_THAT(x.to_vector(), ElementsAre(3, 2, 21));
}

TEST_P(Language, IntegerArithmeticIsCpps) {
  const auto divide = runtime.kernel("divide", [](Int a, Int b) { return Var<Pair>(a / b, a % b); });
  for (const int a : {-7, -6, 0, 6, 7}) {
    for (const int b : {-3, -1, 2, 8}) EXPECT_EQ(divide(a, b), (Pair{a / b, a % b})) << a << " by " << b;
  }
  EXPECT_THAT(message_of<Error>([&] { divide(-7, 0); }), HasSubstr("divided by zero"));
  const auto mix = []<class Byte, class Number>(Byte small, Number a) {
    a *= 1.5;
    a >>= 1U;
    return (small + small) + (~small ^ (a & 12)) + (-small | 1) + (small > a) + !a + (a != 3 || small <= 2) +
           (200 == small);
  };
  const auto mixed = runtime.kernel("mix", [&](Var<uint8_t> small, Int a) { return mix(small, a); });
  EXPECT_EQ(mixed(200, -37), mix(uint8_t{200}, -37));
}

TEST_P(Language, MathFunctionsAreCmaths) {
  const auto all = []<class Real>(const Real& x) {
    using std::abs, std::acos, std::asin, std::atan2, std::ceil, std::cos, std::exp, std::floor, std::log, std::max,
        std::min, std::pow, std::round, std::sin, std::sqrt, std::tan, std::tanh;
    return sqrt(x) + 2 * exp(x) + 3 * log(x) + 5 * sin(x) + 7 * cos(x) + 11 * tan(x) + 13 * tanh(x) + 17 * asin(x) +
           19 * acos(x) + floor(9 * x) + 2 * ceil(8 * x) + round(7 * x) + abs(-x) + pow(-x, 3) + pow(2.0, x) +
           atan2(x, -2.0) + min(x, 0.5) + 3 * max(0.5, x);
  };
  const auto kernel = runtime.kernel("all", [&](Double x) { return all(x); });
  for (const double x : {0.3, 0.8}) EXPECT_NEAR(kernel(x), all(x), 1e-12);
}

TEST_P(Language, VectorsAndMatrices) {
  using Wide = Matrix<int, 2, 3>;
  static constexpr Wide kWide = {{{1, 2, 3}, {4, 5, 6}}};
  static constexpr Whole kOther = {2, 0, -1};
  EXPECT_EQ(run([] { return matmul(Var<Wide>(kWide), kOther); }), (Pair{-1, 2}));
  EXPECT_EQ(run([] { return matmul(kWide, transpose(Var<Wide>(kWide))); }), (Matrix<int, 2, 2>{{{14, 32}, {32, 77}}}));
  EXPECT_EQ(run([] { return outer(Var<Pair>(1, 3), kOther); }), (Wide{{{2, 0, -1}, {6, 0, -3}}}));
  EXPECT_EQ(run([] { return cross(Var<Whole>(1, 2, 3), kOther); }), (Whole{-2, 7, -4}));
  EXPECT_EQ(run([] { return sum(2 * Var<Wide>(kWide) - 1) + dot(Var<Whole>(3), kOther); }), 39);
  EXPECT_EQ(run([] { return cast<int>(11 * normalized(Var<Triple>(0, -3, 4))); }), (Whole{0, -6, 8}));
  EXPECT_EQ(run([] { return select(norm(Var<Pair>(3, 4)) == 5, kOther, 0); }), kOther);
}

TEST_P(Language, RunTimeIndicesTouchOneEntryOrAreRefused) {
  using Square = Matrix<int, 2, 2>;
  const auto x = runtime.field<Square>("x", {});
  const auto kernel = runtime.kernel("entries", [&](Int row, Int column) {
    Var<Square> local = {1, 2, 3, 4};
    local[row][column] *= 10;
    x() = local;
    x()[row][column] += 5;
    x()[row][0] -= 100;
    return x()[1][column];
  });
  EXPECT_EQ(kernel(1, 1), 45);
  EXPECT_EQ(x.get(), (Square{{{1, 2}, {-97, 45}}}));
  EXPECT_THAT(message_of<OutOfRange>([&] { kernel(0, 2); }), AllOf(HasSubstr("index 2 is out"), names_line(-8)));
  EXPECT_THAT(message_of<OutOfRange>([&] { kernel(-1, 0); }), HasSubstr("index -1 is out of range for 2 entries"));
}

TEST_P(Language, ALoadFromOutsideIsAFaultIfItIsUsedAndChecked) {
  const auto make = [](const Runtime& owner) {
    const auto x = owner.field<int>("x", {3});
    x.fill(5);
    return owner.kernel("previous", [&](Int i, Int first) { return select(i >= first, x(i - 1), 7); });
  };
  const auto previous = make(runtime);
  EXPECT_THAT(message_of<OutOfRange>([&] { previous(0, 0); }), AllOf(HasSubstr("x[-1] is out"), names_line(-3)));
  EXPECT_EQ(previous(0, 1) + previous(1, 1), 12);
  EXPECT_EQ(make(Runtime({.check_out_of_bound = false}))(0, 0), 0);
}

TEST_P(Language, LoopsVisitTheirGrids) {
  const auto x = runtime.field<int>("x", {2, 3});
  const auto kernel = runtime.kernel("loops", [&](Int first) {
    Int order = 0;
    for_(x, [&](Int i, Int j) {
      x(i, j) = order;
      order += 1;
    });
    parallel_for({2, Range(first, 3)}, [&](Int i, Int j) { x(i, j) += 10; });
    parallel_for(Range(2, first), [&](Int i) { x(0, i) = -1; });
  });
  kernel(1);
  EXPECT_THAT(x.to_vector(), ElementsAre(0, 11, 12, 3, 14, 15));
}

TEST_P(Language, AtomicsWorkOnFieldsAndSharedVariables) {
  constexpr int kCount = 100'003;
  const auto next = runtime.field<int>("next", {});
  const auto taken = runtime.field<bool>("taken", {kCount});
  const Whole found = run([&] {
    Var<Whole> shared = {0, kCount, 0};
    parallel_for(kCount, [&](Int i) {
      shared[0] += i % 2;
      atomic_min(shared[1], i + 5);
      atomic_max(shared[2], i);
      taken(atomic_add(next(), 1)) = true;
    });
    return shared;
  });
  EXPECT_EQ(found, (Whole{kCount / 2, 5, kCount - 1}));
  EXPECT_EQ(taken.to_vector(), std::vector<bool>(kCount, true));
}

TEST_P(Language, ALambdaOnTheRightOfAndOrIsSkipped) {
  const auto calls = runtime.field<int>("calls", {2});
  const auto kernel = runtime.kernel("lazy", [&](Bool a) {
    const Bool both = a && [&] { return atomic_add(calls(0), 1) + 2; };
    const Bool either = a || [&] { return atomic_add(calls(1), 1) < 0; };
    return 2 * both + either;
  });
  EXPECT_EQ(kernel(true), 3);
  EXPECT_THAT(calls.to_vector(), ElementsAre(1, 0));
  EXPECT_EQ(kernel(false), 0);
  EXPECT_THAT(calls.to_vector(), ElementsAre(1, 1));
}

TEST_P(Language, AKernelCanEndEarly) {
  const auto x = runtime.field<int>("x", {3});
  const auto kernel = runtime.kernel("early", [&](Int amount) {
    function([&](Return<> return_) {
      if_(amount < 0, [&] { return_(); });
      parallel_for(x, [&](Int i) { x(i) += amount; });
    });
  });
  kernel(-1);
  kernel(4);
  EXPECT_THAT(x.to_vector(), ElementsAre(4, 4, 4));
}

TEST(Options, RandomNumbersFollowTheSeedAndNotTheThreads) {
  const auto draw = [](uint64_t seed, int threads) {
    const Runtime runtime({.deterministic = true, .random_seed = seed, .threads = threads});
    const auto x = runtime.field<float>("x", {20'000});
    runtime.kernel("draw", [&] { parallel_for(x, [&](Int i) { x(i) = sum(random<Vector<float, 2>>()); }); })();
    return x.to_vector();
  };
  const std::vector<float> numbers = draw(1, 1);
  EXPECT_NEAR(std::accumulate(numbers.begin(), numbers.end(), 0.0) / 20'000, 1, 0.02);
  EXPECT_EQ(numbers, draw(1, 3));
  EXPECT_NE(numbers, draw(2, 1));
}

TEST(Handles, KeepWhatTheyNeedAlive) {
  const auto [x, increase] = [] {
    const Runtime runtime;
    const auto field = runtime.field<Pair>("x", {2, 2});
    return std::pair(field, runtime.kernel("increase", [&](const Var<Pair>& by) { field(1, 0) += by; }));
  }();
  x.fill({1, 2});
  x.set({0, 1}, {7, 8});
  increase({10, 20});
  EXPECT_THAT(x.to_vector(), ElementsAre(Pair{1, 2}, Pair{7, 8}, Pair{11, 22}, Pair{1, 2}));
}

}  // namespace
}  // namespace pullback::kernels
