#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "pullback/tensor.h"

namespace pullback {

/// The bound on a tensor's size and on the memory it spans. No address space is larger, and it leaves plans room to
/// multiply sizes by small factors without overflow.
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 48;

/// Twice NumPy's limit. Plans take a kilobyte for each axis, and messages print whole shapes.
inline constexpr size_t kMaxTensorRank = 128;

/// A tensor argument whose layout has been checked. Its address is kept apart, since a plan can be bound again.
struct Operand {
  std::string name;  ///< As the user spells it.
  size_t slot = 0;   ///< Its place among the plan's addresses.
  bool is_output = false;
  bool is_given = false;

  DType dtype = {};
  int64_t element_size = 0;
  int64_t elements = 0;  ///< Zero if absent.
  Shape shape;
  Shape strides;  ///< In bytes. Zero along an axis of length 1, and everywhere in an empty tensor.

  int64_t lowest = 0;   ///< The offset of the first byte it touches, never positive.
  int64_t highest = 0;  ///< The offset of the last.

  explicit operator bool() const { return is_given; }
  size_t rank() const { return shape.size(); }
  int64_t bytes() const { return elements * element_size; }
};

}  // namespace pullback
