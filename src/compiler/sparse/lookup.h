// Code that finds a cell of a node with a pager.
#pragma once

#include "compiler/sparse/tree.h"

namespace pullback::compiler {

struct Page {
  Value is_inside;  ///< Whether the coordinates are in range.
  Value key;
  Value slot;  ///< `kZeroSlot` if they are not, or if the page has none.
};

Value emit_is_inside(Emitter& emitter, const Node& node, std::span<const Value> cell);

/// A slot or a row that was added after the launch's parameters were set counts as missing, so a task that is run again
/// or reversed finds what it found at first.
Page emit_lookup(Emitter& emitter, const Signature& signature, SparseUses::Pager pager, const Node& node,
                 std::span<const Value> cell);

/// A coordinate's share in the number of a cell within its page.
Value emit_place_in_page(Emitter& emitter, const Node::Axis& axis, Value coordinate);

}  // namespace pullback::compiler
