#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "pullback/kernels.h"

namespace pullback::kernels {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Numbers = std::vector<double>;
using Triple = Vector<double, 3>;

enum class Engine : uint8_t { Cpu, Debug, Gpu };

inline void PrintTo(Engine engine, std::ostream* out) {
  *out << (engine == Engine::Cpu ? "Cpu" : engine == Engine::Debug ? "Debug" : "Gpu");
}

/// A runtime whose warnings a test must take if it expects any.
class KernelTest : public testing::Test {
 protected:
  explicit KernelTest(Engine engine = Engine::Cpu)
      : runtime({.debug = engine == Engine::Debug,
                 .on_warning = [this](const std::string& text) { warnings.push_back(text); },
                 .device = engine == Engine::Gpu ? Device::Cuda : Device::Cpu}) {}
  void TearDown() override { EXPECT_THAT(warnings, testing::IsEmpty()); }

  /// With a gradient, and filled with distinct numbers on both sides of zero.
  Field<double> input(const std::string& name, const Shape& shape) {
    Field<double> field = output(name, shape);
    Numbers numbers(field.size());
    for (double& number : numbers) number = 1.5 * std::sin(0.3 + 1.7 * drawn_++);
    field.copy_from(numbers);
    return field;
  }
  Field<double> output(const std::string& name, const Shape& shape) {
    return runtime.field<double>(name, shape, {.needs_grad = true});
  }

  template <class Body>
  auto run(const Body& body) {
    return runtime.kernel("test", body)();
  }

  std::vector<std::string> warnings;
  Runtime runtime;
  Field<double> loss = output("loss", {});

 private:
  int drawn_ = 0;
};

class EngineTest : public KernelTest, public testing::WithParamInterface<Engine> {
 protected:
  EngineTest() : KernelTest(GetParam()) {}
};

#define PULLBACK_ON_BOTH_DEVICES(suite) \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(Engine::Cpu, Engine::Gpu), testing::PrintToStringParamName())

/// Central differences of `function` at `x`.
inline Numbers slopes(const std::function<double(const Numbers&)>& function, Numbers x) {
  constexpr double kStep = 1e-6;
  Numbers result;
  for (double& number : x) {
    const double middle = std::exchange(number, number + kStep);
    const double ahead = function(x);
    number = middle - kStep;
    result.push_back((ahead - function(x)) / (2 * kStep));
    number = middle;
  }
  return result;
}

inline void expect_gradient(const Field<double>& field, const Numbers& expected) {
  SCOPED_TRACE(field.name());
  EXPECT_THAT(expected, testing::Contains(testing::Not(testing::DoubleNear(0, 1e-3))));
  EXPECT_THAT(field.grad().to_vector(), testing::Pointwise(testing::DoubleNear(1e-6), expected));
}

/// The message of the `Exception` that `action` throws.
template <class Exception = InvalidArgument>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  return "(accepted)";
}

/// Matches a message that names the line `offset` from this one.
inline auto names_line(int offset, std::source_location where = std::source_location::current()) {
  const int line = static_cast<int>(where.line()) + offset;
  return testing::ContainsRegex("_test.cc\", line " + std::to_string(line) + "($|[^0-9])");
}

}  // namespace pullback::kernels
