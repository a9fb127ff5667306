#include "runtime/launch/cpu/cell_list.h"

#include <algorithm>

namespace pullback::runtime {
namespace {

// Saving one cell as it is written costs about as much as copying this many.
constexpr int64_t kCopiesPerSavedCell = 32;

}  // namespace

CellList::CellList(Field& field, std::span<const Box> boxes) : field_(field), boxes_(boxes) {
  for (const Box& box : boxes) allowance_ += box.cells() / kCopiesPerSavedCell + kCopiesPerSavedCell;
}

std::byte* CellList::address(int64_t cell, int component) const {
  return field_.data() + (component * field_.layout().plane() + cell) * size_of(field_.type());
}

void CellList::save(int64_t cell) {
  if (rest_ || (!cells_.empty() && cells_.back() == cell)) return;
  if (cells_.size() == allowance_) rest_.emplace(field_, boxes_);
  if (rest_) return;
  for (int component = 0; component < field_.layout().components(); ++component)
    contents_.insert(contents_.end(), address(cell, component), address(cell, component) + size_of(field_.type()));
  cells_.push_back(static_cast<int32_t>(cell));
}

void CellList::swap(Direction direction) noexcept {
  const bool back = direction == Direction::Back;
  const size_t size = size_of(field_.type());
  const int components = field_.layout().components();
  if (rest_ && back) rest_->swap(direction);
  for (size_t step = 0; step < cells_.size(); ++step) {
    const size_t entry = back ? cells_.size() - 1 - step : step;
    for (int component = 0; component < components; ++component) {
      std::byte* saved = &contents_[(entry * components + component) * size];
      std::swap_ranges(saved, saved + size, address(cells_[entry], component));
    }
  }
  if (rest_ && !back) rest_->swap(direction);
}

void CellList::for_each_box(const std::function<void(const Box&)>& visit) const {
  if (rest_) rest_->for_each_box(visit);
  for (const int32_t cell : cells_) visit(Box::of_cell(field_.layout(), cell));
}

size_t CellList::bytes() const {
  return cells_.size() * sizeof(int32_t) + contents_.size() + (rest_ ? rest_->bytes() : 0);
}

}  // namespace pullback::runtime
