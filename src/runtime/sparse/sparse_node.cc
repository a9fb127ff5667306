#include "runtime/sparse/sparse_node.h"

#include "runtime/sparse/sparse_kernel.h"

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
  auto field = std::make_unique<SparseField>(SparseField{geometry(), nullptr, geometry().layout(first, components)});
  field->memory = session.make_field(std::move(name), type,
                                     pages_ ? geometry().pool_layout(pages_->slots(), components) : field->layout);
  if (pages_) pages_->attach(field->memory);
  return field;
}

std::shared_ptr<SparseField> SparseNode::place(Session& session, std::string name, Type type,
                                               std::span<const int64_t> first, int components) {
  std::shared_ptr<SparseField> field = make_field(session, std::move(name), type, first, components);
  field->keeper = shared_from_this();
  for (const SparseNode* node = this; field->activity == nullptr; node = node->parent())
    field->activity = node->activity();
  std::erase_if(placed_, [](const std::weak_ptr<SparseField>& each) { return each.expired(); });
  placed_.push_back(field);
  prepare_clearing(session, field);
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
    const std::vector<int32_t> coarse = coarsen(geometry(), cell, activity->node);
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
