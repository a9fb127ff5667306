#include "compiler/sparse/paging.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "compiler/ir/faults.h"
#include "compiler/ir/parameters.h"
#include "compiler/sparse/lookup.h"
#include "compiler/sparse/offsets.h"

namespace pullback::compiler {
namespace {

using Kind = Node::Kind;

// How far apart the points of a stencil are looked for.
constexpr int64_t kMaxReach = 4;

class Paging {
 public:
  Paging(Kernel& kernel, const SparseUses& uses, Directory& directory)
      : signature_(kernel.signature), task_(kernel.tasks.front()), uses_(uses), directory_(directory), offsets_(task_) {
    for (const SparseLoop& loop : uses.loops) {
      if (loop.flag) by_flag_[loop.flag] = by_index_[loop.first_index] = &loop;
      visits_.emplace(offsets_.of(loop.coordinates), &loop);
    }
  }

  DemandMarks run() {
    constexpr int kOutermost[] = {0};
    constexpr int kTableNesting[] = {0, 1};
    for (const auto& [buffer, node] : uses_.nodes) {
      if (node->pager() == nullptr) continue;
      const int table = uses_.pagers.at(node->pager()).table;
      if (signature_.buffers[table].is_fixed()) open_axes(signature_, table, kOutermost, kTableNesting);
      const auto [entry, is_new] = pager_numbers_.try_emplace(node->pager(), marks_.pools.size());
      if (is_new) marks_.pools.push_back(buffer);
      marks_.pagers[buffer] = entry->second;
      if (node->kind() == Kind::Dynamic) marks_.lists.insert(entry->second);
    }
    rewrite(task_.body);
    for (const auto& [buffer, node] : uses_.nodes) make_pool(buffer, *node);
    return std::move(marks_);
  }

 private:
  struct Point {
    const Node* node;
    std::vector<Offset> offsets;

    auto operator<=>(const Point&) const = default;
  };
  struct Cell {
    Point point;
    std::vector<Value> coordinates;
  };
  // Two points on a line through a third, so close that its page is one of theirs.
  struct Ends {
    int axis;
    int64_t below;
    int64_t above;
  };
  enum Use : uint8_t { kAnyUse = 1, kWritten = 2, kDifferentiated = 4 };
  // What is known in one block.
  struct Scope {
    std::map<Point, int> uses;
    std::map<Point, Page> pages;
    std::map<std::tuple<const Node*, int, Offset>, Value> places;
    std::set<std::pair<Point, Demand>> demanded;
    std::set<Point> activated;
  };

  void make_pool(int number, const Node& node) {
    if (node.pager() == nullptr) return;
    constexpr int kOutermost[] = {0};
    constexpr int kNesting[] = {0, 1, 2};
    Buffer& buffer = signature_.buffers[number];
    buffer.layout = node.pool_layout(kFirstSlot, buffer.layout.components());
    open_axes(signature_, number, kOutermost, kNesting);
    buffer.varying.extents[0] = uses_.pagers.at(node.pager()).slots;
  }

  const Node* node_of(const Instruction& instruction) const {
    const auto found = is_access(instruction.op) ? uses_.nodes.find(instruction.place.buffer) : uses_.nodes.end();
    return found != uses_.nodes.end() ? found->second : nullptr;
  }

  Cell cell_at(const Node& node, std::span<const Value> coordinates) const {
    return {{&node, offsets_.of(coordinates)}, {coordinates.begin(), coordinates.end()}};
  }

  bool is_never_activated(const Node* node) const {
    while (node != nullptr && !uses_.never_activated.contains(node)) node = node->parent();
    return node != nullptr;
  }

  // The loop that is visiting this very cell, or the same cell of a sibling.
  const SparseLoop* visitor_of(const Point& point) const {
    const auto [first, end] = visits_.equal_range(point.offsets);
    for (const auto& [offsets, loop] : std::ranges::subrange(first, end)) {
      if (loop->node->pager() == point.node->pager() && loop->node->axes() == point.node->axes()) return loop;
    }
    return nullptr;
  }

  bool is_known_active(const Point& point) const {
    const SparseLoop* loop = visitor_of(point);
    return point.node->gate() == nullptr ||
           (loop != nullptr && loop->node->gate() == point.node->gate() && !uses_.deactivates);
  }

  void rewrite(Block& block) {
    Scope scope;
    for (const Instruction& access : block.instructions) {
      const Node* node = node_of(access);
      if (node == nullptr) continue;
      const bool is_written = is_write(access.op) && access.immediate == 0 && !is_never_activated(node);
      const bool is_differentiated = access.op == Op::Load && signature_.buffers[access.place.buffer].has_gradient;
      scope.uses[{node, offsets_.of(access.indices())}] |=
          kAnyUse | (is_written ? kWritten : 0) | (is_differentiated ? kDifferentiated : 0);
    }
    rewrite_block(task_, block, [&](Emitter& e, Instruction& instruction) {
      if (const Node* node = node_of(instruction)) {
        const Cell cell = cell_at(*node, instruction.indices());
        return is_write(instruction.op) ? rewrite_write(e, scope, cell, std::move(instruction))
                                        : rewrite_load(e, scope, cell, std::move(instruction));
      }
      if (instruction.op == Op::Cast && by_flag_.at(instruction.operands[0]) != nullptr)
        by_flag_[instruction.result()] = by_flag_.at(instruction.operands[0]);
      if (instruction.op == Op::If && by_flag_.at(instruction.operands[0]) != nullptr)
        clear_inactive_too(instruction, *by_flag_.at(instruction.operands[0]));
      for (Block& region : instruction.regions) rewrite(region);
      if (!instruction.regions.empty() && uses_.deactivates) scope.activated.clear();
      if (&block == &task_.body && instruction.regions.size() == 1) freeze_flags(e, instruction.regions[0]);
      e.append(std::move(instruction));
    });
  }

  void rewrite_load(Emitter& e, Scope& scope, const Cell& cell, Instruction load) {
    const Node& node = *cell.point.node;
    if (const SparseLoop* loop = by_flag_.at(load.result()); loop != nullptr && loop->slot) {
      const Value place = node.axes() == loop->node->axes() ? loop->cell : place_in_page(e, node, cell.coordinates);
      return e.append(in_pool(e, std::move(load), loop->slot, place));
    }
    const bool has_gradient = signature_.buffers[load.place.buffer].has_gradient;
    if (has_gradient && load.place.plane == Plane::Primal) demand(e, scope, cell, Demand::Gradient);
    emit_access(e, scope, cell, std::move(load));
  }

  void rewrite_write(Emitter& e, Scope& scope, const Cell& cell, Instruction write) {
    const Node& node = *cell.point.node;
    const uint64_t kind = std::exchange(write.immediate, 0);
    if (kind == kDeactivates) {
      if (write.place.plane == Plane::Primal && signature_.buffers[write.place.buffer].has_gradient)
        write.immediate = kDeactivates;
      scope.activated.clear();
      return emit_access(e, scope, cell, std::move(write));
    }
    const bool activates = kind != kAppends && !is_known_active(cell.point);
    if (activates && kind == 0 && is_never_activated(&node)) return write_if_active(e, scope, cell, std::move(write));
    demand(e, scope, cell, kind == kAppends ? Demand::Append : Demand::Write);
    if (activates && scope.activated.insert(cell.point).second) activate(e, scope, cell);
    emit_access(e, scope, cell, std::move(write));
  }

  void write_if_active(Emitter& e, Scope& scope, const Cell& cell, Instruction write) {
    const Node& node = *cell.point.node;
    const Node& gate = *node.gate();
    const bool is_list = gate.kind() == Kind::Dynamic;
    const Node& home = is_list ? *gate.parent() : gate;
    const Cell coarse = cell_at(home, coarsen(e, node, cell.coordinates, home));
    const Value state = task_.new_value(is_list ? Type::I32 : Type::U8);
    emit_access(e, scope, coarse,
                {.op = Op::Load,
                 .results = {state},
                 .operands = coarse.coordinates,
                 .place = {.buffer = uses_.activity.at(&gate)},
                 .position = e.position()});
    Instruction branch{.op = Op::If, .results = write.results};
    branch.operands = {is_list ? e.apply(Op::Lt, cell.coordinates[gate.list_axis()], state)
                               : e.cast(state, Type::Bool)};
    for (Value& result : write.results) result = task_.new_value(result.type);
    branch.regions.push_back(e.region([&] {
      Scope inner;
      e.block().yields = write.results;
      if (is_list) demand(e, inner, cell, Demand::Write);
      emit_access(e, inner, cell, std::move(write));
    }));
    branch.regions.push_back(e.region([&] {
      for (const Value result : branch.results) e.block().yields.push_back(e.number(result.type, 0));
    }));
    e.emit(std::move(branch));
  }

  void activate(Emitter& e, Scope& scope, const Cell& cell) {
    const Node& own = *cell.point.node;
    // Its page is activated for another point, though maybe later.
    const bool is_between = !uses_.asks && !uses_.deactivates && find_ends(scope, cell.point, kWritten);
    for (const Node* node = own.gate(); node != nullptr; node = node->parent()->gate()) {
      if (is_between && node->kind() == Kind::Pointer) return;
      const bool is_list = node->kind() == Kind::Dynamic;
      const Node& home = is_list ? *node->parent() : *node;
      const Cell coarse = cell_at(home, coarsen(e, own, cell.coordinates, home));
      Instruction write{.op = is_list ? Op::Atomic : Op::Store,
                        .operands = coarse.coordinates,
                        .place = {.buffer = uses_.activity.at(node)},
                        .combine = is_list ? Op::Max : Op::Add,
                        .position = e.position()};
      const Value is_inside = emit_is_inside(e, own, cell.coordinates);
      if (is_list) {
        const Value end = e.apply(Op::Add, cell.coordinates[own.list_axis()], e.number(Type::I32, 1));
        write.operands.push_back(e.select(is_inside, end, e.number(Type::I32, 0)));
      } else {
        write.operands.push_back(e.number(Type::U8, 1));
        write.immediate = Instruction::kSeldomChanges;
      }
      if (home.pager() == nullptr) {
        e.when(is_inside, [&] { e.append(std::move(write)); });
        continue;
      }
      const Cell& paged = home.pager() == own.pager() ? cell : coarse;
      demand(e, scope, paged, Demand::Write);
      const Value slot = slot_for_write(e, slot_of(e, scope, paged));
      e.append(in_pool(e, std::move(write), slot, place_in_page(e, home, coarse.coordinates)));
    }
  }

  static Point moved(Point point, int axis, int64_t distance) {
    point.offsets[axis].constant += distance;
    return point;
  }

  static std::optional<Ends> ends_along(const Scope& scope, const Point& point, int axis, Use use) {
    const auto farthest = [&](int64_t reach, int direction) {
      for (; reach > 0; --reach) {
        const auto found = scope.uses.find(moved(point, axis, direction * reach));
        if (found != scope.uses.end() && (found->second & use) != 0) break;
      }
      return reach;
    };
    const int64_t span = std::min<int64_t>(point.node->axes()[axis].page, kMaxReach);
    const int64_t below = farthest(span - 1, -1);
    const int64_t above = below > 0 ? farthest(span - below, 1) : 0;
    return above > 0 ? std::optional(Ends{axis, below, above}) : std::nullopt;
  }

  // The ends may have ends in turn, but only along later axes, so there is no circle.
  static std::optional<Ends> find_ends(const Scope& scope, const Point& point, Use use) {
    if (point.node->pager() == nullptr || point.node->kind() == Kind::Dynamic) return std::nullopt;
    for (int axis = 0; axis < point.node->rank(); ++axis) {
      const std::optional<Ends> ends = ends_along(scope, point, axis, use);
      const auto leans = [&](int earlier) {
        return ends_along(scope, moved(point, axis, -ends->below), earlier, use) ||
               ends_along(scope, moved(point, axis, ends->above), earlier, use);
      };
      if (ends && std::ranges::none_of(std::views::iota(0, axis + 1), leans)) return ends;
    }
    return std::nullopt;
  }

  static Cell moved(Emitter& e, Cell cell, int axis, int64_t distance) {
    cell.point = moved(std::move(cell.point), axis, distance);
    cell.coordinates[axis] =
        e.apply(Op::Add, cell.coordinates[axis], e.number(Type::I32, static_cast<double>(distance)));
    return cell;
  }

  const Page& look_up(Emitter& e, Scope& scope, const Cell& cell) const {
    Page& page = scope.pages[cell.point];
    const Node& node = *cell.point.node;
    if (!page.key) page = emit_lookup(e, signature_, uses_.pagers.at(node.pager()), node, cell.coordinates);
    return page;
  }

  // A stencil of 27 points needs only its 8 corners looked up.
  Value slot_of(Emitter& e, Scope& scope, const Cell& cell) const {
    if (const SparseLoop* loop = visitor_of(cell.point); loop != nullptr && loop->slot) return loop->slot;
    if (const auto known = scope.pages.find(cell.point); known != scope.pages.end()) return known->second.slot;
    const std::optional<Ends> ends = find_ends(scope, cell.point, kAnyUse);
    if (!ends) return look_up(e, scope, cell).slot;
    const auto [axis, below, above] = *ends;
    const Cell low = moved(e, cell, axis, -below);
    const Value page = e.number(Type::I32, cell.point.node->axes()[axis].page);
    const Value is_with_low = e.apply(Op::Eq, e.apply(Op::FloorDiv, cell.coordinates[axis], page),
                                      e.apply(Op::FloorDiv, low.coordinates[axis], page));
    const Value low_slot = slot_of(e, scope, low);
    const Value high_slot = slot_of(e, scope, moved(e, cell, axis, above));
    return scope.pages[cell.point].slot = e.select(is_with_low, low_slot, high_slot);
  }

  void demand(Emitter& e, Scope& scope, const Cell& cell, Demand kind) {
    const Node* pager = cell.point.node->pager();
    const SparseLoop* loop = visitor_of(cell.point);
    if (pager == nullptr || (loop != nullptr && loop->slot) || !scope.demanded.emplace(cell.point, kind).second) return;
    if (find_ends(scope, cell.point, kind == Demand::Gradient ? kDifferentiated : kWritten)) return;
    const Page& page = look_up(e, scope, cell);
    const Value is_missing =
        e.apply(Op::And, page.is_inside, e.apply(Op::Eq, page.slot, e.number(Type::I32, kZeroSlot)));
    const DemandMarks::Mark mark{pager_numbers_.at(pager), kind};
    const auto [entry, is_new] = messages_.try_emplace(mark, signature_.messages.size());
    if (is_new) {
      signature_.messages.push_back({.format = "{} {}", .types = {page.key.type, Type::Bool}});
      marks_.by_message[entry->second] = mark;
    }
    e.emit({.op = Op::Report, .operands = {page.key, is_missing}, .immediate = entry->second});
  }

  static Value place_in_page(Emitter& e, const Node& node, std::span<const Value> coordinates) {
    Value place = e.number(Type::I32, 0);
    for (int axis = 0; axis < node.rank(); ++axis)
      place = e.apply(Op::Add, place, emit_place_in_page(e, node.axes()[axis], coordinates[axis]));
    return place;
  }

  // The same, but a coordinate that is out of range is a fault where the result is used.
  Value checked_place(Emitter& e, Scope& scope, const Cell& cell, const Buffer& buffer) {
    const Node& node = *cell.point.node;
    Value place = e.number(Type::I32, 0);
    for (int axis = 0; axis < node.rank(); ++axis) {
      Value& share = scope.places[{&node, axis, cell.point.offsets[axis]}];
      if (!share) {
        const auto [first, extent, stride] = buffer.layout.axes()[axis];
        const FaultSite site{.kind = FaultSite::Kind::Entry,
                             .position = e.position(),
                             .extent = extent,
                             .shape = fmt::format("axis {} of {}, which runs from {} to {}", axis, buffer.name, first,
                                                  first + extent - 1),
                             .first = first};
        const Value coordinate = cell.coordinates[axis];
        share = e.emit(Type::I32, {.op = Op::Doubt,
                                   .operands = {emit_place_in_page(e, node.axes()[axis], coordinate), coordinate},
                                   .immediate = static_cast<uint64_t>(add_fault_site(signature_, site))});
      }
      place = e.apply(Op::Add, place, share);
    }
    return place;
  }

  static Instruction in_pool(Emitter& e, Instruction access, Value slot, Value place) {
    const Value component = e.number(Type::I32, std::exchange(access.place.component, 0));
    if (access.op == Op::Load) {
      access.operands = {slot, place, component};
    } else {
      access.operands = {slot, place, component, access.operands.back()};
    }
    return access;
  }

  void emit_access(Emitter& e, Scope& scope, const Cell& cell, Instruction access) {
    if (cell.point.node->pager() == nullptr) return e.append(std::move(access));
    if (const SparseLoop* loop = visitor_of(cell.point); loop != nullptr && loop->slot)
      return e.append(in_pool(e, std::move(access), loop->slot, loop->cell));
    const Value place = checked_place(e, scope, cell, signature_.buffers[access.place.buffer]);
    const Value slot = slot_of(e, scope, cell);
    if (access.op == Op::Load) return e.append(in_pool(e, std::move(access), slot, place));
    const std::vector<Value> results = access.results;
    for (Value& result : access.results) result = task_.new_value(result.type);
    const std::vector<Value> old = access.results;
    e.append(in_pool(e, std::move(access), slot_for_write(e, slot), place));
    if (results.empty()) return;
    const Value has_slot = e.apply(Op::Ne, slot, e.number(Type::I32, kZeroSlot));
    e.emit({.op = Op::Select, .results = results, .operands = {has_slot, old[0], e.number(old[0].type, 0)}});
  }

  static Value slot_for_write(Emitter& e, Value slot) {
    return e.apply(Op::Max, slot, e.number(Type::I32, kWasteSlot));
  }

  // An inactive cell that was read has a gradient. A loop that clears gradients is meant to clear that too.
  void clear_inactive_too(Instruction& guard, const SparseLoop& loop) {
    Emitter e(task_, guard.regions[1]);
    for (const Instruction& store : guard.regions[0].instructions) {
      const Node* node = node_of(store);
      if (node == nullptr || store.op != Op::Store || store.place.plane == Plane::Primal ||
          !offsets_.is_zero(store.operands.back()) || visitor_of({node, offsets_.of(store.indices())}) != &loop) {
        continue;
      }
      e.set_position(store.position);
      e.store(store.place, loop.coordinates, e.number(store.operands.back().type, 0));
      e.block().instructions.back().immediate = kDeactivates;
    }
  }

  // A loop that activates cells of its own node goes by a copy of the flags.
  void freeze_flags(Emitter& e, Block& body) {
    const SparseLoop* loop = by_index_.at(body.arguments.front());
    if (loop == nullptr) return;
    const Node& gate = *loop->node->gate();
    const Place flags{.buffer = uses_.activity.at(&gate)};
    bool changes = false;
    walk(body, [&](const Instruction& each) { changes = changes || (is_write(each.op) && each.place == flags); });
    if (!changes) return;

    directory_.add_copy(gate);
    const Place copy{.buffer = static_cast<int>(signature_.buffers.size())};
    signature_.buffers.push_back(signature_.buffers[flags.buffer]);
    make_pool(copy.buffer, gate);
    walk(body, [&](Instruction& each) {
      if (each.op == Op::Load && each.result() == loop->flag) each.place = copy;
    });

    Instruction copying{.op = Op::Parallel};
    const auto add_axis = [&](int32_t begin, Value end) {
      copying.operands.insert(copying.operands.end(), {e.number(Type::I32, begin), end});
    };
    if (gate.pager() != nullptr) {
      const auto slots = static_cast<uint64_t>(uses_.pagers.at(gate.pager()).slots);
      add_axis(kFirstSlot, e.emit(Type::I32, {.op = Op::Param, .immediate = slots}));
      add_axis(0, e.number(Type::I32, gate.page_cells()));
      add_axis(0, e.number(Type::I32, 1));
    } else {
      for (const Node::Axis& axis : gate.axes()) add_axis(0, e.number(Type::I32, axis.extent));
    }
    copying.regions.push_back(e.region([&] {
      std::vector<Value>& indices = e.block().arguments;
      while (2 * indices.size() < copying.operands.size()) indices.push_back(task_.new_value(Type::I32));
      e.store(copy, indices, e.load(Type::U8, flags, indices));
    }));
    e.emit(std::move(copying));
  }

  Signature& signature_;
  Task& task_;
  const SparseUses& uses_;
  Directory& directory_;
  const Offsets offsets_;
  ValueMap<const SparseLoop*> by_flag_;
  ValueMap<const SparseLoop*> by_index_;
  std::multimap<std::vector<Offset>, const SparseLoop*> visits_;
  std::map<const Node*, int> pager_numbers_;
  std::map<DemandMarks::Mark, uint64_t> messages_;
  DemandMarks marks_;
};

}  // namespace

DemandMarks page(Kernel& kernel, const SparseUses& uses, Directory& directory) {
  return Paging(kernel, uses, directory).run();
}

void clear_gradients_on_deactivation(Kernel& kernel) {
  for (Task& task : kernel.tasks) {
    rewrite_nested(task, task.body, [](Emitter& e, Instruction& instruction) {
      if (instruction.op == Op::Store && instruction.immediate == kDeactivates)
        e.store(instruction.place.on(Plane::Gradient), instruction.indices(), instruction.operands.back());
      e.append(std::move(instruction));
    });
  }
}

}  // namespace pullback::compiler
