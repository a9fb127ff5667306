#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/memory.h"
#include "ops/testing/values.h"
#include "pullback/tensor.h"

namespace pullback {

/// `value` after a trip through a float dtype.
double rounded(DType dtype, double value);

/// Dense strides with the axes nested in `order`, outermost first.
Shape strides_for(const Shape& shape, const std::vector<size_t>& order);

/// A tensor with memory of its own, for tests and benchmarks. It starts poisoned: no output can pass for written.
class Array {
 public:
  /// The lowest element lies `lead` elements after the start of a cache line.
  Array(DType dtype, Shape shape, Shape strides = {}, int64_t lead = 0);
  /// A dense array of floats.
  static Array of(DType dtype, const Shape& shape, const Values& values);

  /// An array is meant to stand wherever a tensor does.
  operator Tensor() const { return tensor_; }
  const Tensor& tensor() const { return tensor_; }
  int64_t size() const { return element_count(tensor_.shape); }
  int64_t element_bytes() const { return size() * static_cast<int64_t>(size_of(tensor_.dtype)); }

  /// For float dtypes. A complex element is two values.
  void assign(const Values& values);
  Values values() const;

  /// The elements in row-major order, for any dtype.
  void assign_bytes(const std::string& bytes);
  std::string bytes() const;

  /// The size of the cache lines that hold the elements, or only those listed.
  int64_t line_bytes() const;
  int64_t line_bytes(const Origins& elements) const;

  void poison();
  /// Whether the memory around and between the elements is as `poison` left it.
  bool has_clean_gaps() const;

 private:
  template <class Visit>
  void for_each_element(const Visit& visit) const;

  /// Calls `visit(element, index)`, on several threads if the array is large and dense.
  template <class Visit>
  void for_each_numbered(const Visit& visit) const;

  int64_t line_bytes_where(const std::vector<bool>& is_used) const;

  Tensor tensor_;
  Memory memory_;
};

}  // namespace pullback
