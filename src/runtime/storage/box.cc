#include "runtime/storage/box.h"

#include <algorithm>
#include <limits>

namespace pullback::runtime {
namespace {

using compiler::Layout;

constexpr size_t kMaxBoxes = 8;

}  // namespace

Box Box::whole(const Layout& layout) {
  Box box{.rank = layout.rank()};
  for (int axis = 0; axis < box.rank; ++axis) box.sides[axis].end = layout.axes()[axis].extent;
  return box;
}

Box Box::of_cell(const Layout& layout, int64_t cell) {
  Box box{.rank = layout.rank()};
  for (int axis = 0; axis < box.rank; ++axis) {
    const auto index = static_cast<int32_t>(cell / layout.axes()[axis].stride % layout.axes()[axis].extent);
    box.sides[axis] = {index, index + 1};
  }
  return box;
}

int64_t Box::cells() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= std::max(0, sides[axis].end - sides[axis].begin);
  return count;
}

bool Box::meets(const Box& other) const {
  for (int axis = 0; axis < rank; ++axis) {
    if (std::max(sides[axis].begin, other.sides[axis].begin) >= std::min(sides[axis].end, other.sides[axis].end)) {
      return false;
    }
  }
  return true;
}

bool Box::contains(const Box& other) const {
  for (int axis = 0; axis < rank; ++axis) {
    if (other.sides[axis].begin < sides[axis].begin || other.sides[axis].end > sides[axis].end) return false;
  }
  return true;
}

Box Box::hull(const Box& other) const {
  if (empty() || other.empty()) return empty() ? other : *this;
  Box box = *this;
  for (int axis = 0; axis < rank; ++axis) {
    box.sides[axis] = {std::min(sides[axis].begin, other.sides[axis].begin),
                       std::max(sides[axis].end, other.sides[axis].end)};
  }
  return box;
}

Box Box::intersection(const Box& other) const {
  Box box = *this;
  for (int axis = 0; axis < rank; ++axis) {
    box.sides[axis] = {std::max(sides[axis].begin, other.sides[axis].begin),
                       std::min(sides[axis].end, other.sides[axis].end)};
  }
  return box;
}

int64_t Box::waste(const Box& other) const {
  return hull(other).cells() - cells() - other.cells() + intersection(other).cells();
}

std::pair<int64_t, int64_t> Box::span_in(const Layout& layout) const {
  if (empty()) return {0, 0};
  int64_t first = 0;
  int64_t last = 0;
  for (int axis = 0; axis < rank; ++axis) {
    first += int64_t{sides[axis].begin} * layout.axes()[axis].stride;
    last += int64_t{sides[axis].end - 1} * layout.axes()[axis].stride;
  }
  return {first, last + 1};
}

// Where there is one box, and `box` lies in it or carries it on along one axis, as the next time step does.
bool BoxSet::extend_only_box(const Box& box) {
  Box& only = boxes_.front();
  int longer = -1;
  int unlike = 0;
  for (int axis = 0; axis < box.rank; ++axis) {
    const Box::Side old = only.sides[axis];
    const Box::Side side = box.sides[axis];
    if (side.begin >= side.end) return true;
    if (side != old) ++unlike;
    if (side.begin < old.begin || side.end > old.end) longer = axis;
  }
  if (longer < 0) return true;
  Box::Side& old = only.sides[longer];
  const Box::Side side = box.sides[longer];
  if (unlike != 1 || side.begin > old.end || side.end < old.begin) return false;
  old = {std::min(old.begin, side.begin), std::max(old.end, side.end)};
  return true;
}

void BoxSet::add(const Box& box) {
  if (boxes_.size() == 1 && extend_only_box(box)) return;
  if (box.empty() || contains(box)) return;
  auto closest = boxes_.end();
  int64_t least = std::numeric_limits<int64_t>::max();
  for (auto old = boxes_.begin(); old != boxes_.end(); ++old) {
    if (const int64_t wasted = old->waste(box); wasted < least) {
      least = wasted;
      closest = old;
    }
  }
  if (least != 0 && boxes_.size() < kMaxBoxes) return boxes_.push_back(box);
  // The larger box may in turn join another.
  const Box merged = closest->hull(box);
  boxes_.erase(closest);
  add(merged);
}

void BoxSet::remove_within(const Box& box) {
  std::erase_if(boxes_, [&](const Box& old) { return box.contains(old); });
  for (Box& old : boxes_) {
    for (int axis = 0; axis < box.rank; ++axis) {
      Box slab = old;
      Box::Side& side = old.sides[axis];
      const Box::Side cut = slab.sides[axis] = box.sides[axis];
      if (!box.contains(slab) || !old.meets(box)) continue;
      if (cut.begin <= side.begin) {
        side.begin = cut.end;
      } else if (cut.end >= side.end) {
        side.end = cut.begin;
      }
    }
  }
}

bool BoxSet::contains(const Box& box) const {
  return std::ranges::any_of(boxes_, [&](const Box& old) { return old.contains(box); });
}

bool BoxSet::meets(const Box& box) const {
  return std::ranges::any_of(boxes_, [&](const Box& old) { return old.meets(box); });
}

}  // namespace pullback::runtime
