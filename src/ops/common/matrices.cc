#include "ops/common/matrices.h"

#include <cstring>

namespace pullback {
namespace {

template <size_t kSize>
void copy_each(Row to, Row from, int64_t count) {
  // One element, expanded, is the gradient of a sum. It is common enough to deserve a loop that vectorises.
  if (from.stride == 0 && to.stride == kSize && count > 0) {
    std::byte element[kSize];
    std::memcpy(element, from.data, kSize);
    for (int64_t i = 0; i < count; ++i) std::memcpy(to.data + i * kSize, element, kSize);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(to.from(i).data, from.from(i).data, kSize);
}

}  // namespace

Matrices::Matrices(const Operand& operand, size_t batch_rank) : is_present_(operand.elements > 0), slot_(operand.slot) {
  if (!is_present_) return;
  stride_ = operand.shape.back() == 1 ? operand.element_size : operand.strides.back();
  if (operand.rank() == batch_rank + 2) pitch_ = operand.strides[batch_rank];

  Axis merged{1, 0};
  for (size_t axis = batch_rank; axis-- > 0;) {
    const Axis next{operand.shape[axis], operand.strides[axis]};
    if (merged.length == 1) {
      merged = next;
    } else if (next.length == 1 || next.stride == merged.length * merged.stride) {
      merged.length *= next.length;
    } else {
      inner_axes_.push_back(merged);
      merged = next;
    }
  }
  outer_stride_ = merged.stride;
}

int64_t batch_size(const Operand& operand, size_t batch_rank) {
  int64_t size = 1;
  for (size_t axis = 0; axis < batch_rank; ++axis) size *= operand.shape[axis];
  return size;
}

Shape batch_shape(const Operand& operand, size_t batch_rank, std::initializer_list<int64_t> last) {
  Shape shape;
  shape.reserve(batch_rank + last.size());
  shape.assign(operand.shape.data(), operand.shape.data() + batch_rank);
  shape.insert(shape.end(), last);
  return shape;
}

void copy_elements(Row to, Row from, int64_t count, int64_t size) {
  switch (size) {
    case 1: return copy_each<1>(to, from, count);
    case 2: return copy_each<2>(to, from, count);
    case 4: return copy_each<4>(to, from, count);
    case 8: return copy_each<8>(to, from, count);
    default: return copy_each<16>(to, from, count);
  }
}

}  // namespace pullback
