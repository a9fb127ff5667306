#include "runtime/tape/undo_log.h"

#include <algorithm>

namespace pullback::runtime {

void UndoLog::save(int64_t moment, Field& field, const Box& box) {
  if (box.empty()) return;
  MemorySpace& space = field.space();
  const Region region = field.region(box);
  if (mover_ != nullptr) {
    insert({moment, &field, nullptr, box, nullptr, mover_->save(field, box)});
  } else {
    auto* contents = contents_.try_emplace(&space, space).first->second.allocate<std::byte>(region.bytes());
    space.apply(BulkOp::Save, region, Counterpart::packed(contents));
    insert({moment, &field, nullptr, box, contents});
  }
  bytes_ += Arena::padded(region.bytes());
}

void UndoLog::add(int64_t moment, std::shared_ptr<SavedCells> cells) {
  bytes_ += cells->bytes();
  insert({moment, nullptr, std::move(cells)});
}

void UndoLog::insert(Entry entry) {
  if (entries_.empty() || entries_.back().moment <= entry.moment) {
    entries_.push_back(std::move(entry));
  } else {
    const auto place = std::ranges::upper_bound(entries_, entry.moment, {}, &Entry::moment);
    entries_.insert(place, std::move(entry));
  }
  ++position_;
}

size_t UndoLog::cost(const Field& field, const Box& box) {
  return Arena::padded(box.cells() * field.layout().components() * size_of(field.type()));
}

void UndoLog::seek(int64_t moment) noexcept {
  while (position_ > 0 && entries_[position_ - 1].moment >= moment)
    swap(entries_[--position_], SavedCells::Direction::Back);
  while (position_ < entries_.size() && entries_[position_].moment < moment)
    swap(entries_[position_++], SavedCells::Direction::Forward);
}

void UndoLog::swap(const Entry& entry, SavedCells::Direction direction) const noexcept {
  if (entry.copy) return mover_->apply(BulkOp::Swap, *entry.field, entry.box, *entry.copy);
  if (entry.cells) return entry.cells->swap(direction);
  entry.field->space().apply(BulkOp::Swap, entry.field->region(entry.box), Counterpart::packed(entry.contents));
}

}  // namespace pullback::runtime
