// Runs single ops over arrays: machine code against the IR's definition, and derivative rules against differences.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numbers>
#include <random>

#include "compiler/autodiff/rules.h"
#include "compiler/ir/builder.h"
#include "compiler/ir/evaluate.h"
#include "compiler/ir/verifier.h"
#include "runtime/session/session.h"

namespace pullback::runtime {
namespace {

using compiler::Builder;
using compiler::Op;
using compiler::Value;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A kernel that computes each of its formulas from a[i] and b[i], into a field of its own.
class Table {
 public:
  Table(const Options& options, Type type, const std::vector<std::array<Scalar, 2>>& rows)
      : runtime(options), count_(std::ssize(rows)) {
    const auto bound = [&](int64_t number) { return builder.constant(Type::I32, Scalar::of_int(Type::I32, number)); };
    index_ = builder.begin_for(std::array{Builder::Range(bound(0), bound(count_))});
    for (const int column : {0, 1}) {
      operands[column] = builder.load(add_field(type, count_), index_);
      std::vector<std::byte> image(fields.back()->bytes());
      for (int64_t row = 0; row < count_; ++row) rows[row][column].write(type, &image[row * size_of(type)]);
      runtime.copy_in(fields.back(), Plane::Primal, image.data());
    }
  }

  compiler::Place add_field(Type type, int64_t count) {
    fields.push_back(runtime.make_field(
        "field", type, compiler::Layout(std::array{count}, std::array<int64_t, 1>{}, std::array{0}, 1)));
    if (is_float(type)) fields.back()->add_gradient();
    return {builder.add_buffer(fields.back()->buffer())};
  }

  Value apply(Op op) {
    return info(op).arity == 1 ? builder.unary(op, operands[0]) : builder.binary(op, operands[0], operands[1]);
  }

  std::shared_ptr<Field> output(Value value) {
    builder.store(add_field(value.type, count_), index_, value);
    return fields.back();
  }

  std::shared_ptr<Program> finish() {
    builder.end_loop();
    return runtime.make_program(builder.finish(), fields);
  }

  Session runtime;
  Builder builder{"table"};
  std::array<Value, 2> operands;
  std::vector<std::shared_ptr<Field>> fields;

 private:
  int64_t count_;
  std::vector<Value> index_;
};

double number_at(Field& field, Plane plane, int64_t row) {
  return field.find(plane)->read(row, 0).as_double(field.type());
}

std::vector<Scalar> scalars_of(const Field& field) {
  std::vector<std::byte> image(field.bytes());
  field.copy_out(image.data());
  std::vector<Scalar> scalars(field.layout().cells());
  for (size_t row = 0; row < scalars.size(); ++row)
    scalars[row] = Scalar::read(field.type(), &image[row * size_of(field.type())]);
  return scalars;
}

std::vector<std::array<Scalar, 2>> awkward_pairs(Type type) {
  std::vector<Scalar> values;
  for (const int64_t whole :
       {int64_t{0}, int64_t{1}, int64_t{-1}, int64_t{2}, int64_t{-7}, int64_t{33}, int64_t{127}, int64_t{-128},
        int64_t{INT16_MIN}, int64_t{INT32_MAX}, int64_t{INT32_MIN}, INT64_MAX, INT64_MIN}) {
    values.push_back(Scalar::of_int(type, whole));
  }
  for (const double real : {0.5, -2.5, 0.49999997, 3e9, 1.5e19, 1e-40, kInfinity, -kInfinity, kNan}) {
    if (is_float(type)) values.push_back(Scalar::of_float(type, real));
  }
  std::vector<std::array<Scalar, 2>> pairs;
  for (const Scalar a : values) {
    for (const Scalar b : values) pairs.push_back({a, b});
  }
  return pairs;
}

void check_exact_ops(const Options& options) {
  constexpr int kTypes = static_cast<int>(Type::F64) + 1;
  for (int number = 0; number < kTypes; ++number) {
    const auto type = static_cast<Type>(number);
    const std::vector<std::array<Scalar, 2>> rows = awkward_pairs(type);
    Table table(options, type, rows);
    std::vector<std::tuple<std::string, std::shared_ptr<Field>, std::function<Scalar(Scalar, Scalar)>>> columns;
    for (auto code = static_cast<int>(Op::Neg); code < static_cast<int>(Op::Select); ++code) {
      const auto op = static_cast<Op>(code);
      if (is_approximate(op) || op == Op::Rough || !accepts(info(op).domain, type)) continue;
      Value result = table.apply(op);
      // To use what a divisor of zero gives would be a fault.
      if (!is_float(type) && (op == Op::FloorDiv || op == Op::Mod))
        result = table.builder.select(table.operands[1], result, table.operands[op == Op::Mod ? 0 : 1]);
      columns.emplace_back(info(op).name, table.output(result),
                           [=](Scalar a, Scalar b) { return evaluate(op, type, a, b); });
    }
    for (int other = 0; other < kTypes; ++other) {
      const auto to = static_cast<Type>(other);
      columns.emplace_back(name_of(to), table.output(table.builder.cast(table.operands[0], to)),
                           [=](Scalar a, Scalar) { return convert(a, type, to); });
    }
    table.runtime.launch(table.finish(), {});
    for (const auto& [name, field, define] : columns) {
      const std::vector<Scalar> results = scalars_of(*field);
      for (int64_t row = 0; row < std::ssize(rows); ++row) {
        const auto [a, b] = rows[row];
        const Scalar got = results[row];
        if (std::isnan(got.as_double(field->type())) && std::isnan(define(a, b).as_double(field->type()))) continue;
        ASSERT_EQ(got.to_string(field->type()), define(a, b).to_string(field->type()))
            << name << " of " << name_of(type) << " " << a.to_string(type) << ", " << b.to_string(type);
      }
    }
  }
}

class MachineCode : public testing::TestWithParam<int> {};

TEST_P(MachineCode, GivesTheBitsThatTheIrDefines) { check_exact_ops({.lanes = GetParam()}); }

TEST(GpuCode, GivesTheBitsThatTheIrDefines) { check_exact_ops({.device = DeviceKind::Cuda}); }

long double exact_value(Op op, long double a, long double b) {
  switch (op) {
    case Op::Exp: return std::exp(a);
    case Op::Log: return std::log(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tan: return std::tan(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Atan2: return std::atan2(a, b);
    // glibc has the wrong long double for minus infinity to the power -2^63.
    default: return std::isinf(a) ? std::pow(static_cast<double>(a), static_cast<double>(b)) : std::pow(a, b);
  }
}

std::vector<std::array<Scalar, 2>> arguments_for_functions(Type type) {
  std::vector<std::array<Scalar, 2>> rows = awkward_pairs(type);
  std::mt19937_64 random;
  const auto add = [&](double a) {
    const double b = std::uniform_real_distribution(-9.0, 9.0)(random);
    rows.push_back({Scalar::of_float(type, a), Scalar::of_float(type, rows.size() % 4 == 0 ? std::trunc(b) : b)});
  };
  // Adding zero makes signalling NaNs quiet, as the exact value's arguments will be.
  for (int count = 0; count < 30'000; ++count) add(Scalar{random() >> (64 - 8 * size_of(type))}.as_double(type) + 0.0);
  for (int step = -10'000; step < 10'000; ++step) {
    for (const double unit : {0.000113, 0.0761}) add(step * unit);
  }
  for (int turn = 1; turn < 600'000; turn += 97) add(turn * std::numbers::pi / 2);
  return rows;
}

std::map<Op, std::vector<Scalar>> run_functions(const Options& options, Type type,
                                                const std::vector<std::array<Scalar, 2>>& rows) {
  Table table(options, type, rows);
  std::vector<std::pair<Op, std::shared_ptr<Field>>> columns;
  for (const Op op : {Op::Exp, Op::Log, Op::Sin, Op::Cos, Op::Tanh, Op::Tan, Op::Asin, Op::Acos, Op::Atan2, Op::Pow}) {
    columns.emplace_back(op, table.output(table.apply(op)));
  }
  table.runtime.launch(table.finish(), {});
  std::map<Op, std::vector<Scalar>> results;
  for (const auto& [op, field] : columns) results[op] = scalars_of(*field);
  return results;
}

template <class T>
void check_functions(Type type, int lanes) {
  const std::vector<std::array<Scalar, 2>> rows = arguments_for_functions(type);
  for (const auto& [op, results] : run_functions({.lanes = lanes}, type, rows)) {
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const auto [a, b] = rows[row];
      const long double exact = exact_value(op, a.as_double(type), b.as_double(type));
      const double got = results[row].as_double(type);
      const T rounded = std::abs(static_cast<T>(exact));
      const long double unit = std::nextafter(rounded, std::numeric_limits<T>::infinity()) - rounded;
      const bool close =
          got == static_cast<T>(exact) || std::abs(got - exact) <= 3 * unit || (std::isnan(got) && std::isnan(exact));
      ASSERT_TRUE(close) << info(op).name << "(" << a.to_string(type) << ", " << b.to_string(type) << ") is " << got
                         << ", not " << exact << "; off by " << (got - exact) / unit;
    }
  }
}

TEST_P(MachineCode, HasFunctionsWithinThreeUnitsInTheLastPlace) {
  check_functions<float>(Type::F32, GetParam());
  check_functions<double>(Type::F64, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Lanes, MachineCode, testing::Values(1, 4, 8, 16));

TEST(GpuCode, HasFunctionsWithTheBitsOfTheCpus) {
  for (const Type type : {Type::F32, Type::F64}) {
    const std::vector<std::array<Scalar, 2>> rows = arguments_for_functions(type);
    const std::map<Op, std::vector<Scalar>> on_cpu = run_functions({}, type, rows);
    for (const auto& [op, results] : run_functions({.device = DeviceKind::Cuda}, type, rows)) {
      for (size_t row = 0; row < rows.size(); ++row) {
        const Scalar got = results[row];
        const Scalar wanted = on_cpu.at(op)[row];
        if (std::isnan(got.as_double(type)) && std::isnan(wanted.as_double(type))) continue;
        ASSERT_EQ(got.bits, wanted.bits) << info(op).name << " of " << name_of(type) << " "
                                         << rows[row][0].to_string(type) << ", " << rows[row][1].to_string(type);
      }
    }
  }
}

// A new rule is tested here without any change. The ops that only pass a value on are covered by random programs.
TEST(DerivativeRules, AgreeWithFiniteDifferencesInBothModes) {
  for (const compiler::Rule& rule : compiler::all_rules()) {
    if (rule.op == Op::Cast || rule.op == Op::Keep || rule.op == Op::Graft || rule.op == Op::Select) continue;
    if (rule.op == Op::ToHalf) continue;  // Its derivative passes over its steps.
    if (rule.op == Op::Rough) continue;   // The tests of decompositions check what it refuses.
    std::mt19937 random(1);
    std::uniform_real_distribution<double> range(rule.test_low, rule.test_high);
    std::vector<std::array<Scalar, 2>> rows(21);
    for (auto& row : rows)
      row = {Scalar::of_float(Type::F64, range(random)), Scalar::of_float(Type::F64, range(random))};
    Table table({.interpret = true}, Type::F64, rows);
    const Value result = table.apply(rule.op);
    const std::shared_ptr<Field> values = table.output(result);
    table.builder.atomic(Op::Add, table.add_field(Type::F64, 1), std::array{table.builder.constant(Type::I32, {})},
                         result);
    const std::shared_ptr<Program> program = table.finish();
    table.runtime.begin_tape(table.fields.back());
    table.runtime.launch(program, {});
    table.runtime.end_tape();

    for (int operand = 0; operand < info(rule.op).arity; ++operand) {
      table.runtime.begin_forward_mode();
      table.runtime.fill(table.fields[operand], Plane::Dual, std::array{Scalar::of_float(Type::F64, 1)});
      table.runtime.launch(program, {});
      table.runtime.end_forward_mode();
      for (int64_t row = 0; row < std::ssize(rows); ++row) {
        const auto moved = [&](double distance) {
          std::array<Scalar, 2> point = rows[row];
          point[operand] = Scalar::of_float(Type::F64, point[operand].as_double(Type::F64) + distance);
          return evaluate(rule.op, Type::F64, point[0], point[1]).as_double(Type::F64);
        };
        const double slope = (moved(1e-6) - moved(-1e-6)) / 2e-6;
        const double tolerance = 1e-7 * (1 + std::abs(slope));
        EXPECT_NEAR(number_at(*table.fields[operand], Plane::Gradient, row), slope, tolerance) << info(rule.op).name;
        EXPECT_NEAR(number_at(*values, Plane::Dual, row), slope, tolerance) << info(rule.op).name;
      }
    }
  }
}

TEST(DerivativeRules, ExistForEveryFloatOpThatIsNotPiecewiseConstant) {
  for (auto code = static_cast<int>(Op::Cast); code <= static_cast<int>(Op::Select); ++code) {
    const auto op = static_cast<Op>(code);
    const bool flat = is_comparison(op) || op == Op::Bitcast || op == Op::FloorDiv || op == Op::Floor ||
                      op == Op::Ceil || op == Op::Round;
    const bool wanted = accepts(info(op).domain, Type::F32) && !flat;
    EXPECT_EQ(compiler::find_rule(op) != nullptr, wanted) << info(op).name;
  }
}

}  // namespace
}  // namespace pullback::runtime
