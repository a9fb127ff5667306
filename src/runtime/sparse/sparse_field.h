#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "compiler/sparse/node.h"
#include "runtime/session/session.h"

namespace pullback::runtime {

/// A field on a node of a sparse tree, as the host sees it. Coordinates count from zero.
///
/// `Field::copy_out` gives its memory as *rows*, each with the components of one cell.
struct SparseField {
  using Cell = std::span<const int32_t>;

  const compiler::Node& node;
  /// A pool, or without a pager an ordinary array.
  std::shared_ptr<Field> memory;
  compiler::Layout layout;  ///< As users index it.
  /// Of the node's gate. Null in the activity of a node.
  const SparseField* activity = nullptr;
  /// Keeps the node alive, unless that owns the field.
  std::shared_ptr<class SparseNode> keeper;

  /// As `Field::clear_inactive_gradients`, once that has been needed.
  std::shared_ptr<Program> clearing;

  /// How a kernel declares it to a `SparseBuilder`.
  compiler::Buffer declaration() const;
  /// Throws `OutOfRange`.
  std::vector<int32_t> coordinates(std::span<const int64_t> indices) const;
  /// The cell of `memory` with its first component, which in a pool the others follow. If its page has no slot, it gets
  /// one if that is `wanted`, and otherwise this is a cell that holds zero.
  int64_t locate(Session& session, Cell cell, bool wanted) const;

  int64_t rows() const { return memory->layout().cells() / (memory->pages ? layout.components() : 1); }
  int64_t row_of(Cell cell) const;
  /// Gives memory to `count` cells, whose coordinates follow one another.
  void reserve(Session& session, Cell cells, size_t count) const;
  /// Visits those that have memory.
  void for_each_cell(bool only_active, const std::function<void(int64_t row, Cell)>& visit) const;
  /// As `Field::copy_out`, from `memory` or one of its derivatives, into zeros.
  void copy_out(const Field& plane, std::byte* target, int component) const;
};

/// The coordinates in `ancestor` of a cell of `node`.
std::vector<int32_t> coarsen(const compiler::Node& node, SparseField::Cell cell, const compiler::Node& ancestor);

}  // namespace pullback::runtime
