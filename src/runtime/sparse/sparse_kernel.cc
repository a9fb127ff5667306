#include "runtime/sparse/sparse_kernel.h"

namespace pullback::runtime {

const compiler::Node& SparseKernel::use(SparseNode& node) {
  for (SparseNode* each = &node; each != nullptr; each = each->parent())
    nodes_.try_emplace(&each->geometry(), each->shared_from_this());
  return node.geometry();
}

int SparseKernel::declare(const std::shared_ptr<Field>& field, const compiler::Buffer& buffer) {
  if (const auto known = buffers_.find(field); known != buffers_.end()) return known->second;
  const int number = buffers_[field] = builder_.add_buffer(buffer);
  on_field_(field, number);
  return number;
}

int SparseKernel::declare(const SparseField& field) {
  const int buffer = declare(field.memory, field.declaration());
  sparse_.note(buffer, field.keeper ? use(*field.keeper) : field.node);
  return buffer;
}

int SparseKernel::declare(const compiler::Node& node, Part part) {
  const SparseNode& own = *nodes_.at(&node);
  if (part == Part::Activity) return declare(*own.activity());
  const std::shared_ptr<Field>& field = part == Part::Table ? own.pages()->table() : own.pages()->keys();
  return declare(field, field->buffer());
}

std::vector<int> SparseKernel::declare_placed(const compiler::Node& node) {
  std::vector<int> buffers;
  for (const std::shared_ptr<SparseField>& field : nodes_.at(&node)->placed()) buffers.push_back(declare(*field));
  return buffers;
}

std::vector<const compiler::Node*> SparseKernel::children(const compiler::Node& node) {
  std::vector<const compiler::Node*> found;
  for (const std::shared_ptr<SparseNode>& child : nodes_.at(&node)->children()) found.push_back(&use(*child));
  return found;
}

void prepare_clearing(Session& session, const std::shared_ptr<SparseField>& field) {
  field->memory->clear_inactive_gradients = [&session, weak = std::weak_ptr(field)] {
    const std::shared_ptr<SparseField> alive = weak.lock();
    if (!alive) return;
    if (!alive->clearing) {
      compiler::Builder builder("deactivate");
      std::vector<std::shared_ptr<Field>> fields;
      SparseKernel kernel(builder, [&](const std::shared_ptr<Field>& each, int /*buffer*/) { fields.push_back(each); });
      kernel.builder().clear_inactive_gradients(kernel.declare(*alive));
      compiler::DemandMarks none;
      compiler::Kernel whole = kernel.builder().finish(none);
      alive->clearing = session.make_program(std::move(whole), std::move(fields));
    }
    session.launch(alive->clearing, {});
  };
}

}  // namespace pullback::runtime
