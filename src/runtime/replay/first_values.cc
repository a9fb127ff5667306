#include "runtime/replay/first_values.h"

#include <algorithm>
#include <ranges>

namespace pullback::runtime {
namespace {

constexpr size_t kMaxSettled = 8;

}  // namespace

FirstValues::FirstValues(std::shared_ptr<Field> field)
    : field_(std::move(field)), whole_(Box::whole(field_->layout())) {}

bool FirstValues::is_settled(const Box& box) const {
  return is_complete_ || std::ranges::any_of(settled_, [&](const Box& old) { return old.contains(box); });
}

void FirstValues::settle(Box box) {
  const auto joins = [&](const Box& old) { return old.waste(box) == 0; };
  for (auto old = settled_.begin(); (old = std::ranges::find_if(settled_, joins)) != settled_.end();) {
    box = box.hull(*old);
    settled_.erase(old);
  }
  if (settled_.size() == kMaxSettled) settled_.erase(std::ranges::min_element(settled_, {}, &Box::cells));
  settled_.push_back(box);
  is_complete_ = box == whole_;
}

void FirstValues::note_read(const Box& box) {
  if (!is_settled(box)) live_.add(box);
}

void FirstValues::note_write(const Box& box, bool fills) {
  if (is_settled(box)) return;
  if (live_.meets(box)) return save(box);
  if (fills) settle(box);
}

void FirstValues::save(const Box& box) {
  // Many small or overlapping parts must not outweigh their field.
  if (saved_bytes_ > field_->bytes()) {
    saved_ = {recall(whole_)};
    return settle(whole_);
  }
  saved_bytes_ += sizeof(CellCopy) + saved_.emplace_back(CellCopy::of(*field_, box)).contents.size;
  settle(box);
}

bool FirstValues::needs_present_values() const {
  return !std::ranges::all_of(live_.boxes(), [&](const Box& box) { return is_settled(box); });
}

void FirstValues::await_changes() {
  if (needs_present_values()) field_->add_dependant(weak_from_this());
}

void FirstValues::save_live_cells() {
  for (const Box& box : live_.boxes()) {
    if (!is_settled(box)) save(box);
  }
}

CellCopy FirstValues::recall(const Box& box) const {
  const auto meets = [&](const CellCopy& copy) { return copy.box.meets(box); };
  const bool has_memory = field_->data() != nullptr;
  if (has_memory && std::ranges::none_of(saved_, meets)) return CellCopy::of(*field_, box);
  const Block scratch = field_->allocate_alike(MemorySpace::Contents::Sparse);
  if (has_memory) {
    CellCopy::of(*field_, box).put_in(*field_, scratch);
  } else if (present_) {
    present_->put_in(*field_, scratch);
  } else {
    field_->space().fill(field_->region_in(scratch, box));
  }
  for (const CellCopy& copy : std::views::reverse(saved_) | std::views::filter(meets)) copy.put_in(*field_, scratch);
  return CellCopy::of(*field_, scratch, box);
}

}  // namespace pullback::runtime
