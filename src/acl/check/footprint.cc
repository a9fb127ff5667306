#include "acl/check/footprint.h"

#include <algorithm>
#include <bit>

#include "core/overlap.h"

namespace pullback::acl {

Footprint::Footprint(size_t first, size_t bytes, std::vector<Axis> axes) : begin_(first), run_(bytes) {
  std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
  for (Axis& axis : axes) {
    if (axis.step >= 0) continue;
    axis.step = -axis.step;
    begin_ -= (axis.count - 1) * axis.step;
  }
  std::ranges::sort(axes, {}, &Axis::step);
  size_t reach = 0;
  for (const Axis& axis : axes) {
    const size_t length = (axis.count - 1) * axis.step;
    if (static_cast<size_t>(axis.step) <= run_) {
      run_ += length;
    } else {
      axes_.push_back(axis);
      reach += length;
    }
  }
  end_ = begin_ + run_ + reach;
}

bool Footprint::overlaps(const Footprint& other) const {
  if (end_ <= other.begin_ || other.end_ <= begin_) return false;
  if (begin_ == other.begin_ || (is_contiguous() && other.is_contiguous())) return true;
  const auto operand_of = [](const Footprint& footprint) {
    Operand operand = {.element_size = static_cast<int64_t>(footprint.run_),
                       .highest = static_cast<int64_t>(footprint.end_ - footprint.begin_ - 1)};
    for (const Axis& axis : footprint.axes_) {
      operand.shape.push_back(axis.count);
      operand.strides.push_back(axis.step);
    }
    return operand;
  };
  return overlap(operand_of(*this), std::bit_cast<const void*>(begin_), operand_of(other),
                 std::bit_cast<const void*>(other.begin_)) == Overlap::Yes;
}

}  // namespace pullback::acl
