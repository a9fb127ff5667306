#include "npy/array.h"

#include <fmt/ranges.h>

#include <array>
#include <cctype>
#include <cstring>
#include <utility>

#include "core/fail.h"
#include "core/operand.h"

namespace pullback::npy {

Array::Array(DType type, Shape lengths) : dtype(type), shape(std::move(lengths)), memory(dense_bytes(dtype, shape)) {}

std::optional<DType> dtype_named(std::string_view name) {
  const auto is_named = [&](std::string_view known) {
    return std::ranges::equal(name, known, {}, [](unsigned char letter) { return std::tolower(letter); });
  };
  for (int index = 0; index <= static_cast<int>(DType::HiFloat8); ++index) {
    if (is_named(name_of(static_cast<DType>(index)))) return static_cast<DType>(index);
  }
  constexpr auto kShortForms = std::to_array<std::pair<std::string_view, DType>>({{"fp16", DType::Float16},
                                                                                  {"half", DType::Float16},
                                                                                  {"bf16", DType::BFloat16},
                                                                                  {"fp32", DType::Float32},
                                                                                  {"fp64", DType::Float64},
                                                                                  {"double", DType::Float64}});
  for (const auto& [known, dtype] : kShortForms) {
    if (is_named(known)) return dtype;
  }
  return std::nullopt;
}

int64_t dense_bytes(DType dtype, const Shape& shape) {
  if (std::ranges::any_of(shape, [](int64_t length) { return length < 0; })) {
    fail("shape {} has a negative length", shape);
  }
  if (std::ranges::count(shape, 0) != 0) return 0;
  auto bytes = static_cast<int64_t>(size_of(dtype));
  for (const int64_t length : shape) {
    if (__builtin_mul_overflow(bytes, length, &bytes) || bytes > kMaxTensorBytes) {
      fail("shape {} is more than the 2^48 bytes that a tensor may hold", shape);
    }
  }
  return bytes;
}

Shape strides_of(const Tensor& tensor) {
  if (!tensor.strides.empty()) return tensor.strides;
  Shape strides(tensor.shape.size(), 1);
  // The other lengths of an empty tensor are unbounded.
  if (std::ranges::count(tensor.shape, 0) != 0) return strides;
  for (size_t axis = strides.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * tensor.shape[axis];
  return strides;
}

std::string format_layout(const Tensor& tensor) {
  if (tensor.shape.empty()) return fmt::format("{}:scalar", name_of(tensor.dtype));
  std::string text = fmt::format("{}:{}", name_of(tensor.dtype), fmt::join(tensor.shape, "x"));
  if (tensor.strides.empty() || std::ranges::count(tensor.shape, 0) != 0) return text;
  uint64_t dense = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0; dense *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && std::cmp_not_equal(tensor.strides[axis], dense)) {
      return fmt::format("{}@{}", text, fmt::join(tensor.strides, ","));
    }
  }
  return text;
}

Array gather(const Tensor& tensor) {
  Array array(tensor.dtype, tensor.shape);
  const auto size = static_cast<int64_t>(size_of(tensor.dtype));
  std::byte* to = array.memory.data();
  for_each_row(tensor, [&](int64_t offset, int64_t count, int64_t stride) {
    const std::byte* from = static_cast<const std::byte*>(tensor.data) + offset * size;
    if (stride == 1) {
      std::memcpy(to, from, count * size);
    } else {
      for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * size, from + i * stride * size, size);
    }
    to += count * size;
  });
  return array;
}

}  // namespace pullback::npy
