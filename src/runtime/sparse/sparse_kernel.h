#pragma once

#include <functional>
#include <map>
#include <memory>

#include "compiler/sparse/sparse_builder.h"
#include "runtime/sparse/sparse_node.h"

namespace pullback::runtime {

/// The sparse side of a kernel that is being built. It declares the fields of trees as they come to be needed.
class SparseKernel final : compiler::Directory {
 public:
  /// Is told of each field in the order of the buffers, with that number while the builder is open.
  using OnField = std::function<void(const std::shared_ptr<Field>&, int buffer)>;

  SparseKernel(compiler::Builder& builder, OnField on_field) : builder_(builder), on_field_(std::move(on_field)) {}

  compiler::SparseBuilder& builder() { return sparse_; }
  /// Gives its buffer.
  int declare(const SparseField& field);
  /// The node as the builder takes it.
  const compiler::Node& use(SparseNode& node);

 private:
  int declare(const compiler::Node& node, Part part) override;
  std::vector<int> declare_placed(const compiler::Node& node) override;
  void add_copy(const compiler::Node& node) override { on_field_(nodes_.at(&node)->make_copy_of_flags(), -1); }
  std::vector<const compiler::Node*> children(const compiler::Node& node) override;
  int declare(const std::shared_ptr<Field>& field, const compiler::Buffer& buffer);

  compiler::Builder& builder_;
  OnField on_field_;
  compiler::SparseBuilder sparse_{builder_, *this};
  std::map<const compiler::Node*, std::shared_ptr<SparseNode>> nodes_;
  std::map<std::shared_ptr<Field>, int> buffers_;
};

/// Gives the field's memory its `clear_inactive_gradients`.
void prepare_clearing(Session& session, const std::shared_ptr<SparseField>& field);

}  // namespace pullback::runtime
