#include "acl/tests/operator_support.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

namespace pullback::acl::test {
namespace {

constexpr char kUntouched = '\xEE';

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

uint16_t nearest_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

std::string encode(aclDataType type, double value) {
  const auto single = static_cast<float>(value);
  switch (type) {
    case ACL_FLOAT16: return bytes_of(aclFloatToFloat16(single));
    case ACL_BF16: return bytes_of(nearest_bfloat16(single));
    case ACL_FLOAT: return bytes_of(single);
    case ACL_DOUBLE: return bytes_of(value);
    case ACL_COMPLEX64: return bytes_of(single) + bytes_of(3 * single);
    case ACL_COMPLEX128: return bytes_of(value) + bytes_of(3 * value);
    default: return std::string(aclDataTypeSize(type), static_cast<char>(value));
  }
}

int64_t storage_count_of(const Description& description) {
  const int64_t count = count_of(description.shape);
  return description.layout == Layout::Dense ? count : 2 * count + 3;
}

}  // namespace

int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Shape indices_of(int64_t flat, const Shape& shape) {
  Shape indices(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis]) indices[axis] = flat % shape[axis];
  return indices;
}

TestTensor::TestTensor(const Description& description)
    : description_(description),
      strides_(description.shape.size()),
      storage_count_(storage_count_of(description)),
      block_(std::max<size_t>(storage_count_ * aclDataTypeSize(description.type), 1), kUntouched) {
  const Shape& shape = description.shape;
  if (description.layout == Layout::Dense) {
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides_.rbegin(), int64_t{1}, std::multiplies<>());
  } else if (!shape.empty()) {
    std::exclusive_scan(shape.begin(), shape.end(), strides_.begin(), int64_t{2}, std::multiplies<>());
    offset_ = 3 + (shape.back() - 1) * strides_.back();
    strides_.back() *= -1;
  }
  handle_ = aclCreateTensor(shape.data(), shape.size(), description.type, strides_.data(), offset_, description.format,
                            &storage_count_, 1, block_);
}

TestTensor::~TestTensor() { aclDestroyTensor(handle_); }

std::string TestTensor::storage_with(const Values& values) const {
  EXPECT_EQ(values.size(), count_of(description_.shape));
  const size_t size = aclDataTypeSize(description_.type);
  std::string bytes(std::max<size_t>(storage_count_ * size, 1), kUntouched);
  for (int64_t flat = 0; flat < std::ssize(values); ++flat) {
    const Shape indices = indices_of(flat, description_.shape);
    const int64_t position = std::inner_product(indices.begin(), indices.end(), strides_.begin(), offset_);
    bytes.replace(position * size, size, encode(description_.type, values[flat]));
  }
  return bytes;
}

Values TestTensor::randomize(int lowest, int highest) const {
  static std::minstd_rand generator;
  Values values(count_of(description_.shape));
  // Never zero, which would hide a missing term, and whose products have a sign that plain loops need not match.
  for (double& value : values) {
    while (value == 0) value = std::uniform_int_distribution(lowest, highest)(generator);
  }
  write(values);
  return values;
}

void TestTensor::write(const Values& values) const {
  const std::string bytes = storage_with(values);
  EXPECT_OK(aclrtMemcpy(block_, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE));
}

testing::AssertionResult TestTensor::holds(const Values& expected) const {
  const std::string wanted = storage_with(expected);
  const std::string got = block_.text();
  if (got == wanted) return testing::AssertionSuccess();
  const size_t size = aclDataTypeSize(description_.type);
  const size_t position = (std::ranges::mismatch(got, wanted).in1 - got.begin()) / size;
  return testing::AssertionFailure() << "storage element " << position << " has the bytes "
                                     << testing::PrintToString(got.substr(position * size, size)) << " instead of "
                                     << testing::PrintToString(wanted.substr(position * size, size));
}

bool TestTensor::is_untouched() const { return block_.text().find_first_not_of(kUntouched) == std::string::npos; }

Tensors::Tensors(const Descriptions& descriptions) {
  for (const auto& [name, description] : descriptions) tensors_.emplace(name, description);
}

aclTensor* Tensors::operator()(const std::string& name) const {
  return tensors_.contains(name) ? static_cast<aclTensor*>(tensors_.at(name)) : nullptr;
}

bool Tensors::are_untouched() const {
  return std::ranges::all_of(tensors_, [](const auto& entry) { return entry.second.is_untouched(); });
}

testing::AssertionResult Operator::runs(const Tensors& tensors) const {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  if (const int status = first_phase(tensors, &size, &executor)) return succeeded(status);
  const Block workspace(size + 1, kUntouched);
  const int status = second_phase(size == 0 ? nullptr : static_cast<char*>(workspace), size, executor, nullptr);
  return succeeded(status == ACL_SUCCESS ? aclrtSynchronizeStream(nullptr) : status);
}

testing::AssertionResult Operator::refuses(const Descriptions& call, const std::string& text, int code) const {
  const Tensors tensors(call);
  uint64_t size = 77;
  aclOpExecutor* executor = nullptr;
  const int status = first_phase(tensors, &size, &executor);
  if (size != 77 || executor != nullptr || !tensors.are_untouched()) {
    return testing::AssertionFailure() << "the call returned " << status << " and wrote something";
  }
  return refused(status, code, text);
}

void Operator::expect_every_tensor_checked(const Descriptions& valid, const std::set<std::string>& optional) const {
  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  EXPECT_REFUSED(first_phase(Tensors(valid), nullptr, &executor), 161001, "workspaceSize must not be null");
  EXPECT_REFUSED(first_phase(Tensors(valid), &size, nullptr), 161001, "executor must not be null");

  const std::function<void(Description&)> faults[] = {
      [](Description& tensor) { tensor.type = tensor.type == ACL_BF16 ? ACL_FLOAT16 : ACL_BF16; },
      [](Description& tensor) { tensor.type = ACL_STRING; },
      [](Description& tensor) { tensor.format = ACL_FORMAT_FRACTAL_NZ; },
      [](Description& tensor) { tensor.shape.front() += 1; },
      [](Description& tensor) { tensor.shape.back() += 2; },
      [](Description& tensor) { tensor.shape.resize(9, 1); },
  };
  for (const auto& entry : valid) {
    const std::string& name = entry.first;
    SCOPED_TRACE(name);
    for (const auto& spoil : faults) {
      Descriptions call = valid;
      spoil(call.at(name));
      EXPECT_TRUE(refuses(call, " " + name)) << "fault " << &spoil - faults;
    }
    if (optional.contains(name)) continue;
    // A null argument outranks the other faults.
    Descriptions call = valid;
    call.erase(name);
    for (auto& other : call) other.second.type = ACL_STRING;
    EXPECT_TRUE(refuses(call, ": " + name + " must not be null", 161001));
  }
  EXPECT_TRUE(runs(Tensors(valid)));
}

Descriptions with(const Descriptions& call, Descriptions changes) {
  changes.insert(call.begin(), call.end());
  return changes;
}

}  // namespace pullback::acl::test
