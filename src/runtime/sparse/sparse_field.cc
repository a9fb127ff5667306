#include "runtime/sparse/sparse_field.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "runtime/storage/page_table.h"

namespace pullback::runtime {
namespace {

using compiler::Node;
using Cell = SparseField::Cell;

int64_t key_of(const Node& node, Cell cell) {
  int64_t key = 0;
  for (int axis = 0; axis < node.rank(); ++axis)
    key += cell[axis] / node.axes()[axis].page * node.axes()[axis].key_stride;
  return key;
}

// With the last axis fastest.
int64_t position_of(const Node& node, Cell cell) {
  int64_t position = 0;
  for (int axis = 0; axis < node.rank(); ++axis) position = position * node.axes()[axis].extent + cell[axis];
  return position;
}

// Through the box that begins at `corner`, with the last axis fastest.
template <class Size>
void step(const Node& node, std::span<int32_t> cell, Cell corner, const Size& size) {
  for (int axis = node.rank() - 1; axis >= 0; --axis) {
    if (++cell[axis] - corner[axis] != size(node.axes()[axis])) return;
    cell[axis] = corner[axis];
  }
}

std::vector<std::byte> image_of(const Field& field) {
  std::vector<std::byte> image(field.layout().cells() * field.layout().components() * size_of(field.type()));
  field.copy_out(image.data());
  return image;
}

}  // namespace

std::vector<int32_t> coarsen(const Node& node, Cell cell, const Node& ancestor) {
  std::vector<int32_t> coarse;
  for (const auto& [axis, scale] : node.scales_to(ancestor)) coarse.push_back(cell[axis] / scale);
  return coarse;
}

compiler::Buffer SparseField::declaration() const {
  compiler::Buffer buffer = memory->buffer();
  buffer.layout = layout;
  return buffer;
}

std::vector<int32_t> SparseField::coordinates(std::span<const int64_t> indices) const {
  if (std::cmp_not_equal(indices.size(), layout.rank()))
    fail<OutOfRange>("{} has {} axes but got {} indices", memory->name(), layout.rank(), indices.size());
  constexpr int64_t kFar = int64_t{1} << 62;
  std::vector<int64_t> wide;
  std::vector<int32_t> cell;
  for (const compiler::Layout::Axis& axis : layout.axes()) {
    wide.push_back(std::clamp(indices[wide.size()], -kFar, kFar) - axis.first);
    cell.push_back(static_cast<int32_t>(std::clamp<int64_t>(wide.back(), -1, axis.extent)));
  }
  if (!layout.within_axes(cell)) throw OutOfRange(describe_bad_index(declaration(), wide));
  return cell;
}

int64_t SparseField::row_of(Cell cell) const {
  if (!memory->pages) return position_of(node, cell);
  int64_t row = int64_t{memory->pages->find(key_of(node, cell))} * node.page_cells();
  for (int axis = 0; axis < node.rank(); ++axis)
    row += int64_t{cell[axis] % node.axes()[axis].page} * node.axes()[axis].cell_stride;
  return row;
}

int64_t SparseField::locate(Session& session, Cell cell, bool wanted) const {
  PageTable* const pages = memory->pages.get();
  if (pages == nullptr) return layout.cell(cell).value_or(0);
  if (wanted && pages->find(key_of(node, cell)) == compiler::kZeroSlot) {
    if (!pages->has_room(1) && session.may_free_pages()) pages->collect();
    reserve(session, cell, 1);
  }
  return row_of(cell) * layout.components();
}

void SparseField::reserve(Session& session, Cell cells, size_t count) const {
  std::vector<int64_t> keys;
  for (size_t i = 0; i < count; ++i) {
    const Cell cell = cells.subspan(i * node.rank(), node.rank());
    if (!layout.within_axes(cell)) fail("a cell lies outside {}", memory->name());
    if (memory->pages && memory->pages->find(key_of(node, cell)) == compiler::kZeroSlot)
      keys.push_back(key_of(node, cell));
  }
  if (keys.empty()) return;
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  session.device().wait();
  memory->pages->add(keys);
}

void SparseField::for_each_cell(bool only_active, const std::function<void(int64_t row, Cell)>& visit) const {
  const std::vector<std::byte> states = only_active ? image_of(*activity->memory) : std::vector<std::byte>();
  const auto is_wanted = [&](Cell cell) {
    if (!only_active) return true;
    const Type type = activity->memory->type();
    const int64_t row = activity->row_of(coarsen(node, cell, activity->node));
    return Scalar::read(type, &states[row * size_of(type)]).as_int() >
           (node.list_axis() < 0 ? 0 : cell[node.list_axis()]);
  };
  std::vector<int32_t> corner(node.rank());
  std::vector<int32_t> cell = corner;
  const PageTable* const pages = memory->pages.get();
  for (int64_t row = 0; pages == nullptr && row < rows(); ++row) {
    if (is_wanted(cell)) visit(row, cell);
    step(node, cell, corner, [](const Node::Axis& axis) { return axis.extent; });
  }
  for (int32_t slot = compiler::kFirstSlot; pages != nullptr && slot < pages->slots(); ++slot) {
    const int64_t key = pages->key_of(slot);
    if (key < 0) continue;
    std::ranges::transform(node.axes(), corner.begin(), [&](const Node::Axis& axis) {
      return axis.pages == 1 ? 0 : static_cast<int32_t>(key / axis.key_stride % axis.pages * axis.page);
    });
    cell = corner;
    for (int64_t place = 0; place < node.page_cells(); ++place) {
      if (layout.within_axes(cell) && is_wanted(cell)) visit(int64_t{slot} * node.page_cells() + place, cell);
      step(node, cell, corner, [](const Node::Axis& axis) { return axis.page; });
    }
  }
}

void SparseField::copy_out(const Field& plane, std::byte* target, int component) const {
  if (!memory->pages) return plane.copy_out(target, component);
  const std::vector<std::byte> copy = plane.space().is_host ? std::vector<std::byte>() : image_of(plane);
  const size_t size = size_of(plane.type());
  const std::byte* const image = (plane.space().is_host ? plane.data() : copy.data()) + std::max(component, 0) * size;
  const size_t whole = size * layout.components();
  const size_t wanted = component < 0 ? whole : size;
  for_each_cell(/*only_active=*/false, [&](int64_t row, Cell cell) {
    std::memcpy(target + position_of(node, cell) * wanted, image + row * whole, wanted);
  });
}

}  // namespace pullback::runtime
