#include "runtime/session/mode.h"

#include <algorithm>

#include "runtime/storage/dense_copy.h"

namespace pullback::runtime {

void HostWrite::perform() const {
  Field& target = *field->find(plane);
  if (array != nullptr) return target.copy_in(array, component);
  if (dense != nullptr) return copy_from_dense(target, *dense, component);
  int next = std::max(component, 0);
  for (const Scalar value : values) {
    cell == kAllCells ? target.space().fill(target.region(box(), next), value) : target.write(cell, next, value);
    ++next;
  }
}

std::unique_ptr<Mode> ModeStack::remove(const Mode& mode) {
  const auto place = std::ranges::find(modes_, &mode, &std::unique_ptr<Mode>::get);
  std::unique_ptr<Mode> removed = std::move(*place);
  if (const auto above = modes_.erase(place); above != modes_.end()) (*above)->below_ = removed->below_;
  return removed;
}

}  // namespace pullback::runtime
