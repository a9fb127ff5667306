#include "ops/testing/checks.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/complex.h"
#include "ops/common/floats.h"
#include "ops/common/schedule.h"

namespace pullback {
namespace {

double unit_roundoff(DType dtype) {
  switch (dtype) {
    case DType::Float16: return 0x1p-11;
    case DType::BFloat16: return 0x1p-8;
    case DType::Float32: return 0x1p-24;
    default: return 0x1p-53;
  }
}

std::vector<std::string> run_and_read(const Plan& plan, const std::vector<Array*>& outputs, int64_t misalignment) {
  for (Array* output : outputs) output->poison();
  const Array workspace(DType::UInt8, {static_cast<int64_t>(plan.workspace_size())}, {}, misalignment);
  plan.run(workspace.tensor().data);
  EXPECT_TRUE(workspace.has_clean_gaps());
  std::vector<std::string> results;
  for (const Array* output : outputs) {
    EXPECT_TRUE(output->has_clean_gaps());
    results.push_back(output->bytes());
  }
  return results;
}

}  // namespace

std::vector<int64_t> OnEveryTarget::targets() { return hwy::SupportedAndGeneratedTargets(); }

std::string OnEveryTarget::name(const ::testing::TestParamInfo<int64_t>& target) {
  return hwy::TargetName(target.param);
}

void OnEveryTarget::SetUp() {
  hwy::SetSupportedTargetsForTest(GetParam());
  ASSERT_EQ(vector_target(), hwy::TargetName(GetParam()));
}

void OnEveryTarget::TearDown() { hwy::SetSupportedTargetsForTest(0); }

int64_t Random::length(int64_t longest) {
  if (one_in(40)) return 0;
  const int64_t power = int64_t{1} << between(1, std::max(std::ilogb(longest), 1));
  return std::min(one_in(2) ? power + between(-1, 1) : between(1, 2 * power), longest);
}

Shape Random::shape(int64_t rank, int64_t longest) {
  Shape shape(rank);
  for (int64_t& it : shape) it = length(longest);
  return shape;
}

Values Random::values(int64_t count) {
  Values values(count);
  for (double& value : values) value = static_cast<double>(engine_()) * 0x1p-62 - 2;
  return values;
}

Array Random::layout(DType dtype, const Shape& shape, bool may_expand) {
  const int64_t lead = one_in(2) ? 0 : between(1, 40);
  if (one_in(2)) return {dtype, shape, {}, lead};
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (one_in(2)) std::ranges::shuffle(order, engine_);
  Shape strides(shape.size());
  int64_t stride = one_in(4) ? between(2, 3) : 1;
  for (const size_t axis : std::vector(order.rbegin(), order.rend())) {
    strides[axis] = may_expand && one_in(8) ? 0 : one_in(6) ? -stride : stride;
    stride = stride * shape[axis] + (one_in(3) ? between(1, 5) : 0);
  }
  return {dtype, shape, strides, lead};
}

Array Random::output(DType dtype, const Shape& shape) { return layout(dtype, shape, false); }

Array Random::bits(DType dtype, const Shape& shape) {
  Array array = layout(dtype, shape, true);
  std::string bytes(array.size() * size_of(dtype), 0);
  for (char& byte : bytes) byte = static_cast<char>(engine_());
  array.assign_bytes(bytes);
  return array;
}

Array Random::input(DType dtype, const Shape& shape) {
  Array array = layout(dtype, shape, true);
  array.assign(values(array.size() * (real_dtype(dtype) == dtype ? 1 : 2)));
  return array;
}

void for_each_seed(int count, const std::function<void(Random&)>& trial) {
  for (int seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    trial(random);
  }
}

void run_both_ways(Random& random, const std::function<Plan()>& plan, const std::vector<Array*>& outputs) {
  set_thread_count(1);
  const Plan as_small = plan();
  tuning = {.chunk_bytes = random.pick<int64_t>({1, 700, 20000}), .streaming_bytes = 0};
  set_thread_count(random.one_in(8) ? 3 : 1);
  const Plan as_large = plan();
  tuning = {};
  set_thread_count(0);
  const std::vector<std::string> first = run_and_read(as_small, outputs, 0);
  EXPECT_TRUE(run_and_read(as_large, outputs, random.between(0, 63)) == first) << "the bits depend on the schedule";
}

Values absolute(Values values) {
  for (double& value : values) value = std::abs(value);
  return values;
}

void expect_close(const Array& actual, const Values& expected, const Values& magnitudes, int64_t roundings) {
  const DType dtype = real_dtype(actual.tensor().dtype);
  const double last = unit_roundoff(dtype);
  // Twice, because in float64 the reference has the same error as the kernel.
  const double others = 2 * static_cast<double>(roundings) * unit_roundoff(wide_dtype(dtype));
  const double underflow = dtype == DType::Float16 ? 0x1p-25 : 0;
  const Values values = actual.values();
  ASSERT_EQ(values.size(), expected.size());
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_NEAR(values[i], expected[i], last * std::abs(expected[i]) + others * magnitudes[i] + underflow)
        << "element " << i << " of " << name_of(dtype) << ::testing::PrintToString(actual.tensor().shape);
  }
}

void expect_copies(const Array& actual, const Array& source, const Origins& origins, const Array* fill) {
  const size_t size = size_of(actual.tensor().dtype);
  const std::string from = source.bytes();
  const std::string elsewhere = fill != nullptr ? fill->bytes() : std::string(size, 0);
  const std::string bytes = actual.bytes();
  ASSERT_EQ(bytes.size(), origins.size() * size);
  for (size_t i = 0; i < origins.size(); ++i) {
    ASSERT_EQ(bytes.substr(i * size, size), origins[i] == kNowhere ? elsewhere : from.substr(origins[i] * size, size))
        << "element " << i << " of " << ::testing::PrintToString(actual.tensor().shape);
  }
}

void expect_gradient(const Values& gradient, Values& input, const Values& grad_y,
                     const std::function<Values()>& forward) {
  constexpr double kStep = 1e-4;
  ASSERT_EQ(gradient.size(), input.size());
  for (size_t i = 0; i < input.size(); ++i) {
    const double original = input[i];
    const auto loss_at = [&](double value) {
      input[i] = value;
      const Values y = forward();
      return std::inner_product(y.begin(), y.end(), grad_y.begin(), 0.0);
    };
    EXPECT_NEAR(gradient[i], (loss_at(original + kStep) - loss_at(original - kStep)) / (2 * kStep), 1e-8) << i;
    input[i] = original;
  }
}

Values counting(int64_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), 1.0);
  return values;
}

}  // namespace pullback
