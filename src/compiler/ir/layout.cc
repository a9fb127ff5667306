#include "compiler/ir/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <ranges>
#include <tuple>
#include <utility>

#include "core/fail.h"

namespace pullback::compiler {
namespace {

// Offsets within a plane are 32-bit, so that a vector holds as many of them as of floats.
constexpr int64_t kMaxCells = std::numeric_limits<int32_t>::max();
constexpr int kMaxComponents = 4096;

// Planes a power of two apart would compete for the same cache sets.
int64_t padded_plane(int64_t cells) {
  constexpr int64_t kLine = 16;
  if (cells < 16 * kLine) return cells;
  return (((cells + kLine - 1) / kLine) | 1) * kLine;
}

}  // namespace

Layout::Layout(std::span<const int64_t> shape, std::span<const int64_t> first, std::span<const int> nesting,
               int components)
    : axes_(shape.size()), components_(components) {
  if (shape.size() > kMaxAxes) fail("shape {} has {} axes but a field has at most {}", shape, shape.size(), kMaxAxes);
  if (first.size() != shape.size()) fail("offset {} must have one entry for each axis of shape {}", first, shape);
  if (nesting.size() != shape.size()) fail<InternalError>("nesting {} does not fit shape {}", nesting, shape);
  if (components < 1 || components > kMaxComponents) {
    fail("an element has {} components but must have from 1 to {}", components, kMaxComponents);
  }
  for (const int axis : std::views::reverse(nesting)) {
    if (shape[axis] < 0) fail("shape {} has an axis of length {}; none may be negative", shape, shape[axis]);
    if (shape[axis] > kMaxCells / std::max<int64_t>(cells_, 1))
      fail("shape {} has more than {} elements, the limit", shape, kMaxCells);
    if (first[axis] < -kMaxCells || first[axis] > kMaxCells - shape[axis]) {
      fail("offset {} puts indices of shape {} outside the 32-bit range", first, shape);
    }
    axes_.at(axis) = {static_cast<int32_t>(first[axis]), static_cast<int32_t>(shape[axis]),
                      static_cast<int32_t>(cells_)};
    cells_ *= shape[axis];
  }
  plane_ = components == 1 ? cells_ : padded_plane(cells_);
}

Layout::Layout(std::vector<Axis> axes, int components) : axes_(std::move(axes)), components_(components) {
  // Beside an empty axis, the product of the others may overflow.
  if (std::ranges::count(axes_, 0, &Axis::extent) != 0) cells_ = 0;
  for (const Axis& axis : axes_) cells_ *= axis.extent;
  plane_ = components == 1 ? cells_ : padded_plane(cells_);
}

std::vector<int> Layout::nesting() const {
  std::vector<int> order(axes_.size());
  std::iota(order.begin(), order.end(), 0);
  // An axis of length 1 has the stride of the one around it.
  std::ranges::sort(order, std::greater(),
                    [&](int axis) { return std::tuple(axes_[axis].stride, axes_[axis].extent, -axis); });
  return order;
}

std::optional<int64_t> Layout::cell(std::span<const int32_t> indices) const {
  int64_t sum = 0;
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    if (__builtin_add_overflow(sum, int64_t{indices[axis]} * axes_[axis].stride, &sum)) return std::nullopt;
  }
  if (sum < 0 || sum >= cells_) return std::nullopt;
  return sum;
}

bool Layout::within_axes(std::span<const int32_t> indices) const {
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    if (indices[axis] < 0 || indices[axis] >= axes_[axis].extent) return false;
  }
  return true;
}

}  // namespace pullback::compiler
