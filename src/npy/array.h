#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/memory.h"
#include "pullback/tensor.h"

namespace pullback::npy {

/// A dense tensor in row-major order, with memory of its own.
struct Array {
  /// Filled with zeros. Throws if the shape is too large.
  Array(DType type, Shape lengths);

  Tensor view() const { return {memory.data(), dtype, shape}; }
  int64_t size() const { return static_cast<int64_t>(memory.size() / size_of(dtype)); }
  std::byte* at(int64_t index) const { return memory.data() + index * size_of(dtype); }

  DType dtype;
  Shape shape;
  Memory memory;
};

/// The inverse of `name_of`. It ignores case, and also knows short forms such as "bf16".
std::optional<DType> dtype_named(std::string_view name);

/// The size of a dense tensor. Refuses a negative length, and more than a tensor may hold.
int64_t dense_bytes(DType dtype, const Shape& shape);

/// A tensor's strides, also when it leaves them out.
Shape strides_of(const Tensor& tensor);

/// As the pullback command takes it: "float16:2x3", "float16:2x3@1,2" if it is not dense, or "float16:scalar".
std::string format_layout(const Tensor& tensor);

/// Calls `visit(offset, count, stride)` for each row of a tensor, in row-major order. All three count elements.
template <class Visit>
void for_each_row(const Tensor& tensor, const Visit& visit) {
  if (std::ranges::count(tensor.shape, 0) != 0) return;
  Shape shape = tensor.shape;
  const Shape strides = strides_of(tensor);
  int64_t count = 1;
  int64_t stride = 1;
  // A row takes in every last axis that continues it.
  for (; !shape.empty(); shape.pop_back()) {
    if (count == 1) stride = strides[shape.size() - 1];
    if (count != 1 && shape.back() != 1 && strides[shape.size() - 1] != count * stride) break;
    count *= shape.back();
  }
  Shape index(shape.size());
  for (int64_t offset = 0;;) {
    visit(offset, count, count == 1 ? 1 : stride);
    size_t axis = shape.size();
    for (; axis > 0 && index[axis - 1] + 1 == shape[axis - 1]; --axis) {
      offset -= index[axis - 1] * strides[axis - 1];
      index[axis - 1] = 0;
    }
    if (axis == 0) return;
    ++index[axis - 1];
    offset += strides[axis - 1];
  }
}

/// A dense copy.
Array gather(const Tensor& tensor);

}  // namespace pullback::npy
