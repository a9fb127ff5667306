#pragma once

#include "compiler/ir/builder.h"
#include "compiler/sparse/demands.h"
#include "compiler/sparse/tree.h"

namespace pullback::compiler {

/// Adds sparse nodes to the language of a `Builder`. Their fields are read and written through that, like any other.
/// Coordinates are those of the node that is named.
class SparseBuilder {
 public:
  SparseBuilder(Builder& builder, Directory& directory) : builder_(builder), directory_(directory) {}

  /// `buffer` has been declared with a layout from `Node::layout`.
  void note(int buffer, const Node& node) { uses_.nodes[buffer] = &node; }

  Value is_active(const Node& node, std::span<const Value> coordinates);
  void activate(const Node& node, std::span<const Value> coordinates);
  /// Zeroes all that is below the cell. For a dynamic node it takes the coordinates of a list, and empties that.
  void deactivate(const Node& node, std::span<const Value> coordinates);
  /// Anywhere in the kernel, writes to inactive cells at or below the node are dropped.
  void never_activate(const Node& node) { uses_.never_activated.insert(&node); }

  Value length(const Node& node, std::span<const Value> list);
  /// Stores each value at the end of a list, and gives the list's old length.
  Value append(const Node& node, std::span<const Value> list, std::span<const Place> places,
               std::span<const Value> values);

  /// As `Builder::begin_for`, over the cells that are active as the loop begins.
  std::vector<Value> begin_for(const Node& node, bool serial);
  void end_for();

  /// A loop that zeroes the gradient of that buffer in the inactive cells that have memory.
  void clear_inactive_gradients(int buffer);

  /// As `Builder::finish`, with all sparse fields turned into dense ones.
  Kernel finish(DemandMarks& marks);

 private:
  std::vector<Value> accept(const Node& node, std::span<const Value> coordinates, std::string_view operation);
  std::vector<Value> accept_list(const Node& node, std::span<const Value> coordinates, std::string_view operation);
  Place activity(const Node& node) { return {.buffer = directory_.declare(node, Directory::Part::Activity)}; }
  Value number(int64_t value) { return builder_.emitter().constant(Type::I32, Scalar::of_int(Type::I32, value)); }
  void mark_last(SparseWrite kind) { builder_.emitter().block().instructions.back().immediate = kind; }
  void store(Place place, std::span<const Value> cell, Value value, SparseWrite kind);
  Value length_at(const Node& node, std::span<const Value> list);
  void clear_fields(const Node& node, std::span<const Value> cell);
  void clear_cell(const Node& node, std::span<const Value> cell);
  void clear_list(const Node& node, std::span<const Value> list);
  void clear_cells_in(const Node& node, std::span<const Value> parent_cell);
  void open_loop(const Node& node, bool serial);
  int slots(const Node& pager);
  SparseLoop open_all(const Node& node, bool serial);
  SparseLoop open_pool(const Node& node, bool serial);

  Builder& builder_;
  Directory& directory_;
  SparseUses uses_;
  std::vector<const Node*> open_;  ///< Of the loops.
};

}  // namespace pullback::compiler
