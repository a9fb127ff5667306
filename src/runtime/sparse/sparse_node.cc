#include "runtime/sparse/sparse_node.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"

namespace pullback::runtime {
namespace {

using compiler::Node;
using Kind = Node::Kind;

template <class T>
std::vector<std::shared_ptr<T>> alive(const std::vector<std::weak_ptr<T>>& all) {
  std::vector<std::shared_ptr<T>> found;
  for (const std::weak_ptr<T>& each : all) {
    if (std::shared_ptr<T> locked = each.lock()) found.push_back(std::move(locked));
  }
  return found;
}

std::string describe(Kind kind) {
  return kind == Kind::Pointer ? "a pointer node" : kind == Kind::Dynamic ? "a dynamic node" : "a bitmasked node";
}

void zero(Session& session, const std::shared_ptr<Field>& field, Plane plane) {
  const std::vector<Scalar> zeros(field->layout().components());
  session.fill(
      {.field = field, .plane = plane, .cell = kAllCells, .component = -1, .values = zeros, .is_literal = true});
}

}  // namespace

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

int64_t SparseField::locate(Session& session, std::span<const int32_t> cell, bool wanted) const {
  PageTable* const pages = node.pages();
  if (pages == nullptr) return *layout.cell(cell);
  int64_t key = 0;
  int64_t place = 0;
  auto coordinate = cell.begin();
  for (const Node::Axis& axis : node.geometry().axes()) {
    key += *coordinate / axis.page * axis.key_stride;
    place += int64_t{*coordinate++ % axis.page} * axis.cell_stride;
  }
  if (wanted && pages->find(key) == compiler::kZeroSlot) {
    session.device().wait();
    if (!pages->has_room(1) && session.may_free_pages()) pages->collect();
    pages->add({&key, 1});
  }
  return (int64_t{pages->find(key)} * node.geometry().page_cells() + place) * layout.components();
}

void SparseField::copy_out(const Field& plane, std::byte* target, int component) const {
  const PageTable* const pages = node.pages();
  if (pages == nullptr) return plane.copy_out(target, component);
  std::vector<std::byte> copy(plane.space().is_host ? 0 : plane.bytes());
  if (!plane.space().is_host) plane.space().download(plane.whole(), copy.data());
  const std::byte* const image = plane.space().is_host ? plane.data() : copy.data();
  const size_t size = size_of(plane.type());
  const size_t whole = size * layout.components();
  const size_t wanted = component < 0 ? whole : size;
  const int64_t cells = node.geometry().page_cells();
  for (int32_t slot = compiler::kFirstSlot; slot < pages->slots(); ++slot) {
    const int64_t key = pages->key_of(slot);
    for (int64_t cell = 0; key >= 0 && cell < cells; ++cell) {
      int64_t position = 0;
      bool is_inside = true;
      for (const Node::Axis& axis : node.geometry().axes()) {
        const int64_t block = axis.pages == 1 ? 0 : key / axis.key_stride % axis.pages;
        const int64_t coordinate = block * axis.page + cell / axis.cell_stride % axis.page;
        is_inside = is_inside && coordinate < axis.extent;
        position = position * axis.extent + coordinate;
      }
      const std::byte* const source = image + (slot * cells + cell) * whole + std::max(component, 0) * size;
      if (is_inside) std::memcpy(target + position * wanted, source, wanted);
    }
  }
}

std::shared_ptr<SparseNode> SparseNode::add_child(Session& session, Kind kind, std::span<const int> letters,
                                                  std::span<const int64_t> lengths, int64_t chunk) {
  auto child = std::make_shared<SparseNode>();
  child->parent_ = shared_from_this();
  child->geometry_ = std::make_unique<Node>(geometry(), kind, letters, lengths, chunk);
  child->pages_ = child->geometry().pager() == &child->geometry()
                      ? std::make_shared<PageTable>(describe(kind), child->geometry().keys(), session.device().space())
                      : pages_;
  if (kind == Kind::Dynamic) {
    child->activity_ = make_field(session, "the lengths of a dynamic node", Type::I32, {}, 1);
  } else if (kind != Kind::Dense) {
    child->activity_ = child->make_field(session, describe(kind), Type::U8, {}, 1);
  }
  std::erase_if(children_, [](const std::weak_ptr<SparseNode>& each) { return each.expired(); });
  children_.push_back(child);
  return child;
}

std::unique_ptr<SparseField> SparseNode::make_field(Session& session, std::string name, Type type,
                                                    std::span<const int64_t> first, int components) {
  auto field = std::make_unique<SparseField>(SparseField{*this, nullptr, geometry().layout(first, components)});
  field->memory = session.make_field(std::move(name), type,
                                     pages_ ? geometry().pool_layout(pages_->slots(), components) : field->layout);
  if (pages_) pages_->attach(field->memory);
  return field;
}

std::shared_ptr<SparseField> SparseNode::place(Session& session, std::string name, Type type,
                                               std::span<const int64_t> first, int components) {
  std::shared_ptr<SparseField> field = make_field(session, std::move(name), type, first, components);
  field->keeper = shared_from_this();
  std::erase_if(placed_, [](const std::weak_ptr<SparseField>& each) { return each.expired(); });
  placed_.push_back(field);
  return field;
}

std::vector<std::shared_ptr<SparseNode>> SparseNode::children() const { return alive(children_); }

std::vector<std::shared_ptr<SparseField>> SparseNode::placed() const { return alive(placed_); }

std::shared_ptr<Field> SparseNode::make_copy_of_flags() const {
  const Field& flags = *activity_->memory;
  auto copy = std::make_shared<Field>(flags.name(), flags.type(), flags.layout(), flags.share_space());
  if (pages_) pages_->attach(copy, /*is_scratch=*/true);
  return copy;
}

void SparseNode::activate(Session& session, std::span<const int32_t> cell) const {
  for (const SparseNode* node = this; node != nullptr; node = node->parent()) {
    const SparseField* activity = node->activity();
    if (activity == nullptr) continue;
    std::vector<int32_t> coarse;
    for (const auto& [axis, scale] : geometry().scales_to(activity->node.geometry()))
      coarse.push_back(cell[axis] / scale);
    const int list_axis = node->geometry().list_axis();
    const Scalar least = Scalar::of_int(Type::I32, list_axis < 0 ? 1 : cell[list_axis] + 1);
    const int64_t place = activity->locate(session, coarse, /*wanted=*/true);
    if (session.read(activity->memory, Plane::Primal, place, 0).as_int() >= least.as_int()) return;
    session.write(activity->memory, Plane::Primal, place, 0, least);
  }
}

void SparseNode::deactivate_all(Session& session) const {
  if (activity_) return clear(session);
  for (const std::shared_ptr<SparseNode>& child : children()) child->deactivate_all(session);
}

// Pages keep their slots, since the next step of a simulation needs nearly the same.
void SparseNode::clear(Session& session) const {
  const bool resets = geometry().pager() == &geometry() && session.may_free_pages() && pages_->is_oversized();
  if (activity_) zero(session, activity_->memory, Plane::Primal);
  for (const std::shared_ptr<SparseField>& field : placed()) {
    zero(session, field->memory, Plane::Primal);
    if (!session.deactivation_clears(*field->memory)) continue;
    session.may_free_pages() ? field->memory->clear_gradient() : zero(session, field->memory, Plane::Gradient);
  }
  for (const std::shared_ptr<SparseNode>& child : children()) child->clear(session);
  if (!resets) return;
  session.device().wait();
  pages_->reset();
}

}  // namespace pullback::runtime
