#include "compiler/sparse/sparse_builder.h"

#include <algorithm>
#include <limits>

#include "compiler/sparse/paging.h"
#include "core/fail.h"

namespace pullback::compiler {
namespace {

using Kind = Node::Kind;

std::vector<Value> in_list(const Node& node, std::span<const Value> list, Value position) {
  std::vector<Value> cell(list.begin(), list.end());
  cell.insert(cell.begin() + node.list_axis(), position);
  return cell;
}

void require_kind(bool holds, std::string_view operation, std::string_view wanted) {
  if (!holds) fail("{} needs {} node; take it from the field with parent()", operation, wanted);
}

}  // namespace

std::vector<Value> SparseBuilder::accept(const Node& node, std::span<const Value> coordinates,
                                         std::string_view operation) {
  if (std::cmp_not_equal(coordinates.size(), node.rank()))
    fail("{} needs {} indices for this node but got {}", operation, node.rank(), coordinates.size());
  std::vector<Value> cell;
  for (Value index : coordinates) {
    if (is_float(index.type))
      fail("an index of {} is {} but must be an integer; convert it with int()", operation, name_of(index.type));
    // A wide one that is out of range stays so.
    if (size_of(index.type) == 8) {
      index = builder_.binary(Op::Min, index, number(std::numeric_limits<int32_t>::max()));
      if (is_signed(index.type)) index = builder_.binary(Op::Max, index, number(-1));
    }
    cell.push_back(builder_.cast(index, Type::I32));
  }
  return cell;
}

// Any cell of a list may stand for it.
std::vector<Value> SparseBuilder::accept_list(const Node& node, std::span<const Value> coordinates,
                                              std::string_view operation) {
  std::vector<Value> list(coordinates.begin(), coordinates.end());
  if (std::ssize(list) == node.rank()) list.erase(list.begin() + node.list_axis());
  return accept(*node.parent(), list, operation);
}

// Unlike the builder's, its indices count from zero.
void SparseBuilder::store(Place place, std::span<const Value> cell, Value value, SparseWrite kind) {
  std::vector<Value> indices;
  for (const Layout::Axis& axis : builder_.signature().buffers[place.buffer].layout.axes())
    indices.push_back(builder_.binary(Op::Add, cell[indices.size()], number(axis.first)));
  builder_.store(place, indices, value);
  mark_last(kind);
}

Value SparseBuilder::is_active(const Node& node, std::span<const Value> coordinates) {
  require_kind(node.gate() != nullptr, "is_active", "a sparse");
  const std::vector<Value> cell = accept(node, coordinates, "is_active");
  uses_.asks = true;
  if (node.kind() == Kind::Dynamic) {
    const Value length = length_at(node, coarsen(builder_.emitter(), node, cell, *node.parent()));
    return builder_.binary(Op::Lt, builder_.cast(cell[node.list_axis()], Type::U32), length);
  }
  return builder_.truth(builder_.load(activity(*node.gate()), coarsen(builder_.emitter(), node, cell, *node.gate())));
}

void SparseBuilder::activate(const Node& node, std::span<const Value> coordinates) {
  require_kind(node.gate() != nullptr, "activate", "a sparse");
  const std::vector<Value> cell = accept(node, coordinates, "activate");
  const Node& gate = *node.gate();
  if (gate.kind() != Kind::Dynamic)
    return store(activity(gate), coarsen(builder_.emitter(), node, cell, gate), number(1), kActivates);
  const Value end = builder_.binary(Op::Add, cell[node.list_axis()], number(1));
  builder_.atomic(Op::Max, activity(node), coarsen(builder_.emitter(), node, cell, *node.parent()), end);
  mark_last(kActivates);
}

void SparseBuilder::deactivate(const Node& node, std::span<const Value> coordinates) {
  require_kind(node.kind() != Kind::Dense, "deactivate", "a pointer, bitmasked or dynamic");
  uses_.deactivates = true;
  if (node.kind() != Kind::Dynamic) return clear_cell(node, accept(node, coordinates, "deactivate"));
  clear_list(node, accept_list(node, coordinates, "deactivate"));
}

void SparseBuilder::clear_fields(const Node& node, std::span<const Value> cell) {
  for (const int buffer : directory_.declare_placed(node)) {
    for (int component = 0; component < builder_.signature().buffers[buffer].layout.components(); ++component)
      store({buffer, component}, cell, number(0), kDeactivates);
  }
}

void SparseBuilder::clear_cell(const Node& node, std::span<const Value> cell) {
  if (node.kind() != Kind::Dense) store(activity(node), cell, number(0), kDeactivates);
  clear_fields(node, cell);
  for (const Node* child : directory_.children(node))
    child->kind() == Kind::Dynamic ? clear_list(*child, cell) : clear_cells_in(*child, cell);
}

void SparseBuilder::clear_list(const Node& node, std::span<const Value> list) {
  const Builder::Range range{number(0), length_at(node, list)};
  clear_fields(node, in_list(node, list, builder_.begin_for({&range, 1}, /*serial=*/true).front()));
  builder_.end_loop();
  store(activity(node), list, number(0), kDeactivates);
}

void SparseBuilder::clear_cells_in(const Node& node, std::span<const Value> parent_cell) {
  std::vector<Builder::Range> ranges;
  for (const Node::Axis& axis : node.axes()) ranges.emplace_back(number(0), number(axis.extent));
  auto coarse = parent_cell.begin();
  for (const auto& [axis, scale] : node.scales_to(*node.parent())) {
    const Value begin = builder_.binary(Op::Mul, *coarse++, number(scale));
    ranges[axis] = {begin, builder_.binary(Op::Add, begin, number(scale))};
  }
  const std::vector<Value> cell = builder_.begin_for(ranges, /*serial=*/true);
  if (node.kind() == Kind::Pointer) builder_.begin_if(builder_.load(activity(node), cell));
  clear_cell(node, cell);
  if (node.kind() == Kind::Pointer) builder_.end_if();
  builder_.end_loop();
}

// What was appended to a full list has been counted, but not stored.
Value SparseBuilder::length_at(const Node& node, std::span<const Value> list) {
  return builder_.binary(Op::Min, builder_.load(activity(node), list), number(node.axes()[node.list_axis()].extent));
}

Value SparseBuilder::length(const Node& node, std::span<const Value> list) {
  require_kind(node.kind() == Kind::Dynamic, "length", "a dynamic");
  uses_.asks = true;
  return length_at(node, accept_list(node, list, "length"));
}

Value SparseBuilder::append(const Node& node, std::span<const Value> list, std::span<const Place> places,
                            std::span<const Value> values) {
  require_kind(node.kind() == Kind::Dynamic, "append", "a dynamic");
  const std::vector<Value> which = accept_list(node, list, "append");
  const Value position = builder_.atomic(Op::Add, activity(node), which, number(1));
  mark_last(kActivates);
  const std::vector<Value> cell = in_list(node, which, position);
  for (size_t i = 0; i < places.size(); ++i) store(places[i], cell, values[i], kAppends);
  return position;
}

// The parameter that says how many its pools have.
int SparseBuilder::slots(const Node& pager) {
  const int keys = directory_.declare(pager, Directory::Part::Keys);
  constexpr int kOnlyAxis[] = {0};
  if (builder_.signature().buffers[keys].is_fixed()) builder_.open_axes(keys, kOnlyAxis, kOnlyAxis);
  return builder_.signature().buffers[keys].extent(0).parameter;
}

SparseLoop SparseBuilder::open_pool(const Node& node, bool serial) {
  const int keys = directory_.declare(*node.pager(), Directory::Part::Keys);
  const auto capacity = static_cast<uint64_t>(slots(*node.pager()));
  std::vector<Builder::Range> ranges = {
      {number(kFirstSlot), builder_.emitter().emit(Type::I32, {.op = Op::Param, .immediate = capacity})}};
  if (node.page_cells() > 1) ranges.emplace_back(number(0), number(node.page_cells()));
  const std::vector<Value> indices = builder_.begin_for(ranges, serial);
  SparseLoop loop{.node = &node, .first_index = indices[0], .slot = indices[0]};
  loop.cell = node.page_cells() > 1 ? indices[1] : number(0);

  Emitter& e = builder_.emitter();
  const Value key = e.cast(builder_.load({.buffer = keys}, {&loop.slot, 1}), node.pager()->key_type());
  const auto digit = [&](Value whole, int64_t stride, int32_t count) {
    if (count == 1) return number(0);
    const Value shifted = e.apply(Op::FloorDiv, whole, e.constant(whole.type, Scalar::of_int(whole.type, stride)));
    return e.cast(e.apply(Op::Mod, shifted, e.number(whole.type, count)), Type::I32);
  };
  for (const Node::Axis& axis : node.axes()) {
    const Value corner = e.apply(Op::Mul, digit(key, axis.key_stride, axis.pages), number(axis.page));
    loop.coordinates.push_back(e.apply(Op::Add, corner, digit(loop.cell, axis.cell_stride, axis.page)));
  }
  return loop;
}

// Over the cells that have memory.
SparseLoop SparseBuilder::open_all(const Node& node, bool serial) {
  if (node.pager() != nullptr) return open_pool(node, serial);
  SparseLoop loop{.node = &node};
  if (node.rank() == 0) return loop;
  std::vector<Builder::Range> ranges;
  for (const Node::Axis& axis : node.axes()) ranges.emplace_back(number(0), number(axis.extent));
  loop.coordinates = builder_.begin_for(ranges, serial);
  loop.first_index = loop.coordinates.front();
  return loop;
}

void SparseBuilder::clear_inactive_gradients(int buffer) {
  const Node& node = *uses_.nodes.at(buffer);
  const std::vector<Value> cell = uses_.loops.emplace_back(open_all(node, /*serial=*/false)).coordinates;
  builder_.begin_if(is_active(node, cell));
  builder_.begin_else();
  for (int component = 0; component < builder_.signature().buffers[buffer].layout.components(); ++component)
    store({buffer, component, Plane::Gradient}, cell, number(0), kDeactivates);
  builder_.end_if();
  if (node.rank() != 0) builder_.end_loop();
}

// Leaves the new loop last among the uses.
void SparseBuilder::open_loop(const Node& node, bool serial) {
  SparseLoop loop{.node = &node};
  if (node.kind() == Kind::Dynamic) {
    open_loop(*node.parent(), serial);
    const std::vector<Value> list = uses_.loops.back().coordinates;
    const Builder::Range range{number(0), length_at(node, list)};
    loop.first_index = builder_.begin_for({&range, 1}, serial).front();
    loop.coordinates = in_list(node, list, loop.first_index);
    return uses_.loops.push_back(std::move(loop));
  }
  loop = open_all(node, serial);
  if (const Node* gate = node.gate()) {
    loop.flag = builder_.load(activity(*gate), coarsen(builder_.emitter(), node, loop.coordinates, *gate));
    builder_.begin_if(loop.flag);
  }
  uses_.loops.push_back(std::move(loop));
}

std::vector<Value> SparseBuilder::begin_for(const Node& node, bool serial) {
  const bool is_nested = builder_.parallel_loop() != nullptr;
  open_loop(node, serial);
  // Its iterations are not the user's, so they cannot be numbered as threads.
  if (!is_nested && builder_.parallel_loop() != nullptr) builder_.parallel_loop()->block_size = 0;
  open_.push_back(&node);
  return uses_.loops.back().coordinates;
}

void SparseBuilder::end_for() {
  const Node* node = open_.back();
  open_.pop_back();
  if (node->kind() == Kind::Dynamic) {
    builder_.end_loop();
    node = node->parent();
  }
  if (node->gate() != nullptr) builder_.end_if();
  if (node->pager() != nullptr || node->rank() != 0) builder_.end_loop();
}

Kernel SparseBuilder::finish(DemandMarks& marks) {
  if (uses_.nodes.empty()) return builder_.finish();
  // All that the accesses may need is declared while the builder is still open.
  for (const auto& [buffer, placed] : std::map(uses_.nodes)) {
    for (const Node* node = placed; node != nullptr; node = node->parent()) {
      if (node->kind() != Kind::Dense) uses_.activity[node] = activity(*node).buffer;
      if (node->pager() == node) uses_.pagers[node] = {directory_.declare(*node, Directory::Part::Table), slots(*node)};
    }
  }
  Kernel kernel = builder_.finish();
  marks = page(kernel, uses_, directory_);
  return kernel;
}

}  // namespace pullback::compiler
