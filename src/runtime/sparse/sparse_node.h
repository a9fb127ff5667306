#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/sparse/node.h"
#include "runtime/session/session.h"
#include "runtime/sparse/sparse_field.h"
#include "runtime/storage/page_table.h"

namespace pullback::runtime {

/// A node with its memory. It keeps its parent alive, but not its children or the user's fields.
class SparseNode : public std::enable_shared_from_this<SparseNode> {
 public:
  /// The root of a new tree.
  SparseNode() = default;
  /// As the constructor of `compiler::Node`.
  std::shared_ptr<SparseNode> add_child(Session& session, compiler::Node::Kind kind, std::span<const int> letters,
                                        std::span<const int64_t> lengths, int64_t chunk);
  std::shared_ptr<SparseField> place(Session& session, std::string name, Type type, std::span<const int64_t> first,
                                     int components);

  const compiler::Node& geometry() const { return *geometry_; }
  SparseNode* parent() const { return parent_.get(); }
  std::vector<std::shared_ptr<SparseNode>> children() const;
  std::vector<std::shared_ptr<SparseField>> placed() const;
  /// As `Directory::Part::Activity`. Null for a dense node.
  const SparseField* activity() const { return activity_.get(); }
  /// Null without a pager.
  const PageTable* pages() const { return pages_.get(); }
  /// A field like the flags, which only a kernel's own loop needs.
  std::shared_ptr<Field> make_copy_of_flags() const;

  /// Of the cell and all above it.
  void activate(Session& session, std::span<const int32_t> cell) const;
  /// Empties the sparse nodes at and below this one.
  void deactivate_all(Session& session) const;

 private:
  std::unique_ptr<SparseField> make_field(Session& session, std::string name, Type type, std::span<const int64_t> first,
                                          int components);
  void clear(Session& session) const;

  std::shared_ptr<SparseNode> parent_;
  std::unique_ptr<const compiler::Node> geometry_ = std::make_unique<compiler::Node>();
  std::shared_ptr<PageTable> pages_;
  std::unique_ptr<SparseField> activity_;
  std::vector<std::weak_ptr<SparseNode>> children_;
  std::vector<std::weak_ptr<SparseField>> placed_;
};

}  // namespace pullback::runtime
