#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/planner.h"

namespace pullback {

/// Evenly spaced elements. The stride is in bytes, and `data` is null for an absent tensor.
struct Row {
  std::byte* data = nullptr;
  int64_t stride = 0;

  explicit operator bool() const { return data != nullptr; }
  Row from(int64_t column) const { return {data + column * stride, stride}; }
  template <class T>
  T& at(int64_t column) const {
    return *reinterpret_cast<T*>(data + column * stride);
  }
};

/// Evenly spaced rows. An absent matrix has absent rows.
struct Matrix {
  Row first;
  int64_t pitch = 0;

  explicit operator bool() const { return static_cast<bool>(first); }
  Row row(int64_t index) const { return {first.data + index * pitch, first.stride}; }
};

/// An operand seen as a batch of matrices: the leading axes count as one, and the last axis gives the columns. If
/// no axis lies between them, each matrix has one row.
class Matrices {
 public:
  Matrices() = default;
  /// An empty operand counts as absent.
  Matrices(const Operand& operand, size_t batch_rank);

  explicit operator bool() const { return is_present_; }

  Matrix at(Addresses addresses, int64_t index) const {
    if (!is_present_) return {};
    std::byte* data = static_cast<std::byte*>(addresses[slot_]);
    for (const Axis& axis : inner_axes_) {
      data += index % axis.length * axis.stride;
      index /= axis.length;
    }
    return {{data + index * outer_stride_, stride_}, pitch_};
  }

 private:
  struct Axis {
    int64_t length;
    int64_t stride;
  };

  bool is_present_ = false;
  size_t slot_ = 0;
  std::vector<Axis> inner_axes_;  // Innermost first. A batch with one stride has none, and needs no division.
  int64_t outer_stride_ = 0;
  int64_t pitch_ = 0;
  int64_t stride_ = 0;
};

/// The number of matrices in the batch.
int64_t batch_size(const Operand& operand, size_t batch_rank);

/// The batch axes of `operand`, followed by `last`.
Shape batch_shape(const Operand& operand, size_t batch_rank, std::initializer_list<int64_t> last);

/// Copies `count` elements of `size` bytes.
void copy_elements(Row to, Row from, int64_t count, int64_t size);

}  // namespace pullback
