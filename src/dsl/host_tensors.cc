#include "dsl/host_tensors.h"

namespace pullback::kernels::detail {
namespace {

void add_to(runtime::Field& field, std::byte* addend) {
  runtime::MemorySpace& space = field.space();
  runtime::Block uploaded;
  if (!space.is_host) {
    uploaded = field.allocate_alike(runtime::MemorySpace::Contents::Unset);
    space.upload({uploaded.data(), field.type(), field.layout().elements()}, addend);
    addend = uploaded.data();
  }
  space.apply(runtime::BulkOp::Drain, field.whole(), runtime::Counterpart::packed(addend));
}

}  // namespace

View::View(const AnyField& field)
    : field_(Access::state(field).field), dtype_(Access::state(field).dtype), shape_(field.shape()) {
  for (const compiler::Layout::Axis& axis : field_->layout().axes()) strides_.push_back(axis.stride);
  int64_t stride = field_->layout().elements();
  for (const int64_t length : Access::state(field).element) {
    shape_.push_back(length);
    strides_.push_back(stride /= length);
  }
}

std::byte* HostTensors::add_copy(runtime::Field& field, Role role) {
  const Memory::Use use = purpose_ == Purpose::Check ? Memory::Use::Sparse : Memory::Use::Dense;
  copies_.push_back({&field, role, Memory(field.bytes(), use)});
  return copies_.back().memory.data();
}

Tensor HostTensors::input(const View& view, Plane plane) {
  runtime::Field& field = *view.field().find(plane);
  if (field.space().is_host) return view.over(field.data());
  std::byte* copy = add_copy(field, Role::Input);
  if (purpose_ == Purpose::Run) field.space().download(field.whole(), copy);
  return view.over(copy);
}

std::optional<Tensor> HostTensors::optional_input(const OptionalView& view) {
  return view ? std::optional(input(*view)) : std::nullopt;
}

Tensor HostTensors::output(const View& view) {
  runtime::Field& field = view.field();
  return view.over(field.space().is_host ? field.data() : add_copy(field, Role::Output));
}

std::optional<Tensor> HostTensors::gradient_for(const OptionalView& input) {
  if (!input || !input->field().has_gradient()) return std::nullopt;
  return input->over(add_copy(input->field().gradient(), Role::Addend));
}

void HostTensors::deliver() {
  for (const auto& [field, role, memory] : copies_) {
    if (role == Role::Output) field->space().upload(field->whole(), memory.data());
    if (role == Role::Addend) add_to(*field, memory.data());
  }
}

}  // namespace pullback::kernels::detail
