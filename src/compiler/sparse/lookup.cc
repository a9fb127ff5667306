#include "compiler/sparse/lookup.h"

namespace pullback::compiler {
namespace {

Value whole(Emitter& e, Type type, int64_t number) { return e.constant(type, Scalar::of_int(type, number)); }

Value parameter(Emitter& e, int number) {
  return e.emit(Type::I32, {.op = Op::Param, .immediate = static_cast<uint64_t>(number)});
}

// It changes nothing, but lets the launch prove that the index needs no check.
Value clamped(Emitter& e, Value index, Value extent) {
  const Value last = e.apply(Op::Sub, extent, whole(e, Type::I32, 1));
  return e.apply(Op::Max, e.apply(Op::Min, index, last), whole(e, Type::I32, 0));
}

Value or_zero(Emitter& e, Value condition, Value value) { return e.select(condition, value, whole(e, value.type, 0)); }

}  // namespace

Value emit_is_inside(Emitter& e, const Node& node, std::span<const Value> cell) {
  Value inside = e.number(Type::Bool, 1);
  for (int axis = 0; axis < node.rank(); ++axis) {
    const Value extent = whole(e, Type::U32, node.axes()[axis].extent);
    inside = e.apply(Op::And, inside, e.apply(Op::Lt, e.cast(cell[axis], Type::U32), extent));
  }
  return inside;
}

Page emit_lookup(Emitter& e, const Signature& signature, SparseUses::Pager pager, const Node& node,
                 std::span<const Value> cell) {
  const Type type = node.pager()->key_type();
  Page page{.is_inside = emit_is_inside(e, node, cell), .key = whole(e, type, 0)};
  for (int number = 0; number < node.rank(); ++number) {
    const Node::Axis& axis = node.axes()[number];
    if (axis.pages == 1) continue;
    const Value block = e.cast(e.apply(Op::FloorDiv, cell[number], whole(e, Type::I32, axis.page)), type);
    page.key = e.apply(Op::Add, page.key, e.apply(Op::Mul, block, whole(e, type, axis.key_stride)));
  }

  const Radix radix(node.pager()->keys());
  const auto digits = [&](int shift) { return e.cast(e.apply(Op::Shr, page.key, whole(e, type, shift)), Type::I32); };
  const Value rows = parameter(e, signature.buffers[pager.table].extent(0).parameter);
  const Value slots = parameter(e, pager.slots);
  const Value in_root = e.apply(Op::Add, digits(radix.shift(0) + Radix::kRowBits), whole(e, Type::I32, 1));
  Value entry = or_zero(e, page.is_inside, in_root);
  for (int level = 0; level < radix.levels; ++level) {
    const Value column = e.apply(Op::And, digits(radix.shift(level)), whole(e, Type::I32, Radix::kRowLength - 1));
    const Value indices[] = {clamped(e, entry, rows), column};
    entry = e.load(Type::I32, {.buffer = pager.table}, indices);
    entry = or_zero(e, e.apply(Op::Lt, entry, level + 1 < radix.levels ? rows : slots), entry);
  }
  page.slot = clamped(e, entry, slots);
  return page;
}

Value emit_place_in_page(Emitter& e, const Node::Axis& axis, Value coordinate) {
  if (axis.page == 1) return whole(e, Type::I32, 0);
  return e.apply(Op::Mul, e.apply(Op::Mod, coordinate, whole(e, Type::I32, axis.page)),
                 whole(e, Type::I32, axis.cell_stride));
}

}  // namespace pullback::compiler
