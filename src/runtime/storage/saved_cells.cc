#include "runtime/storage/saved_cells.h"

#include <algorithm>
#include <ranges>

namespace pullback::runtime {

SavedBoxes::SavedBoxes(Field& field, std::span<const Box> boxes) : field_(field) {
  for (const Box& box : boxes) {
    const Region region = field.region(box);
    parts_.emplace_back(box, field.space().allocate(region.bytes(), MemorySpace::Contents::Unset));
    field.space().apply(BulkOp::Save, region, Counterpart::packed(parts_.back().second.data()));
  }
}

void SavedBoxes::swap(Direction direction) noexcept {
  const auto swap_part = [&](const std::pair<Box, Block>& part) {
    field_.space().apply(BulkOp::Swap, field_.region(part.first), Counterpart::packed(part.second.data()));
  };
  if (direction == Direction::Back) std::ranges::for_each(std::views::reverse(parts_), swap_part);
  if (direction == Direction::Forward) std::ranges::for_each(parts_, swap_part);
}

void SavedBoxes::for_each_box(const std::function<void(const Box&)>& visit) const {
  for (const auto& [box, contents] : parts_) visit(box);
}

size_t SavedBoxes::bytes() const {
  size_t total = 0;
  for (const auto& [box, contents] : parts_) total += contents.size;
  return total;
}

}  // namespace pullback::runtime
