#include "ops/testing/array.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/complex.h"
#include "core/fail.h"
#include "ops/common/floats.h"
#include "ops/common/schedule.h"

namespace pullback {
namespace {

// A NaN in every float dtype.
constexpr int kPoison = 0xFF;
constexpr int64_t kGuardBytes = 128;

template <class Visit>
auto with_float(DType dtype, const Visit& visit) {
  switch (real_dtype(dtype)) {
    case DType::Float16: return visit(Float16());
    case DType::BFloat16: return visit(BFloat16());
    case DType::Float32: return visit(0.0F);
    case DType::Float64: return visit(0.0);
    default: fail<InternalError>("{} is not a float dtype", name_of(dtype));
  }
}

template <class Visit>
void walk(const Tensor& tensor, size_t axis, std::byte* first, int64_t size, const Visit& visit) {
  for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
    std::byte* next = first + i * tensor.strides[axis] * size;
    if (axis + 1 == tensor.shape.size()) {
      visit(next);
    } else {
      walk(tensor, axis + 1, next, size, visit);
    }
  }
}

Shape row_major_strides(const Shape& shape) {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  return strides_for(shape, order);
}

}  // namespace

double rounded(DType dtype, double value) {
  return with_float(dtype, [=]<class T>(T) -> double { return static_cast<Wide<T>>(static_cast<T>(value)); });
}

Shape strides_for(const Shape& shape, const std::vector<size_t>& order) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t place = order.size(); place-- > 0;)
    strides[order[place]] = std::exchange(stride, stride * shape[order[place]]);
  return strides;
}

Array::Array(DType dtype, Shape shape, Shape strides, int64_t lead)
    : tensor_(nullptr, dtype, std::move(shape), std::move(strides)) {
  if (tensor_.strides.empty()) tensor_.strides = row_major_strides(tensor_.shape);
  int64_t below = lead;
  int64_t above = 1;
  for (size_t axis = 0; axis < tensor_.shape.size(); ++axis) {
    const int64_t reach = std::max<int64_t>(tensor_.shape[axis] - 1, 0) * tensor_.strides[axis];
    (reach < 0 ? below : above) += std::abs(reach);
  }
  memory_ = Memory((below + above) * size_of(dtype) + 2 * kGuardBytes);
  tensor_.data = memory_.data() + kGuardBytes + below * size_of(dtype);
  poison();
}

Array Array::of(DType dtype, const Shape& shape, const Values& values) {
  Array array(dtype, shape);
  array.assign(values);
  return array;
}

template <class Visit>
void Array::for_each_element(const Visit& visit) const {
  auto* first = static_cast<std::byte*>(tensor_.data);
  if (tensor_.shape.empty()) return visit(first);
  walk(tensor_, 0, first, static_cast<int64_t>(size_of(tensor_.dtype)), visit);
}

template <class Visit>
void Array::for_each_numbered(const Visit& visit) const {
  if (size() == 0) return;
  if (tensor_.strides != row_major_strides(tensor_.shape)) {
    int64_t index = 0;
    return for_each_element([&](std::byte* element) { visit(element, index++); });
  }
  auto* const first = static_cast<std::byte*>(tensor_.data);
  const auto element_size = static_cast<int64_t>(size_of(tensor_.dtype));
  constexpr int64_t kChunk = 1 << 20;
  const int64_t count = size();
  parallel_for(divide_up(count, kChunk), thread_count(), [&](int64_t chunk, int /*worker*/) {
    const int64_t last = std::min((chunk + 1) * kChunk, count);
    for (int64_t index = chunk * kChunk; index < last; ++index) visit(first + index * element_size, index);
  });
}

void Array::assign(const Values& values) {
  with_float(tensor_.dtype, [&]<class T>(T) {
    const size_t parts = size_of(tensor_.dtype) / sizeof(T);
    if (values.size() != size() * parts) fail<InternalError>("{} values for {} elements", values.size(), size());
    for_each_numbered([parts, from = values.data()](std::byte* element, int64_t index) {
      for (size_t part = 0; part < parts; ++part)
        reinterpret_cast<T*>(element)[part] = static_cast<T>(from[index * parts + part]);
    });
  });
}

Values Array::values() const {
  return with_float(tensor_.dtype, [&]<class T>(T) {
    const size_t parts = size_of(tensor_.dtype) / sizeof(T);
    Values values(size() * parts);
    for_each_numbered([parts, to = values.data()](const std::byte* element, int64_t index) {
      for (size_t part = 0; part < parts; ++part)
        to[index * parts + part] = static_cast<Wide<T>>(reinterpret_cast<const T*>(element)[part]);
    });
    return values;
  });
}

void Array::assign_bytes(const std::string& bytes) {
  const size_t size = size_of(tensor_.dtype);
  size_t done = 0;
  for_each_element([&](std::byte* element) { done += bytes.copy(reinterpret_cast<char*>(element), size, done); });
}

std::string Array::bytes() const {
  const size_t size = size_of(tensor_.dtype);
  std::string bytes;
  for_each_element([&](const std::byte* element) { bytes.append(reinterpret_cast<const char*>(element), size); });
  return bytes;
}

int64_t Array::line_bytes() const {
  const bool fills_memory = std::cmp_equal(memory_.size(), element_bytes() + 2 * kGuardBytes);
  const bool is_expanded = std::ranges::count(tensor_.strides, 0) != 0;
  if (fills_memory && !is_expanded) return round_up(element_bytes(), kCacheLine);
  return line_bytes_where(std::vector(size(), true));
}

int64_t Array::line_bytes(const Origins& elements) const {
  std::vector<bool> is_used(size());
  for (const int64_t element : elements) {
    if (element != kNowhere) is_used[element] = true;
  }
  return line_bytes_where(is_used);
}

int64_t Array::line_bytes_where(const std::vector<bool>& is_used) const {
  std::vector<char> lines(memory_.size() / kCacheLine + 1);
  auto next = is_used.begin();
  for_each_element([&](const std::byte* element) {
    if (*next++) lines[(element - memory_.data()) / kCacheLine] = 1;
  });
  return std::ranges::count(lines, 1) * kCacheLine;
}

void Array::poison() { std::memset(memory_.data(), kPoison, memory_.size()); }

bool Array::has_clean_gaps() const {
  std::vector<std::byte> copy(memory_.data(), memory_.data() + memory_.size());
  const size_t size = size_of(tensor_.dtype);
  for_each_element([&](const std::byte* element) { std::memset(&copy[element - memory_.data()], kPoison, size); });
  return std::ranges::all_of(copy, [](std::byte it) { return it == std::byte{kPoison}; });
}

}  // namespace pullback
