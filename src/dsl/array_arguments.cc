#include "dsl/array_arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "core/fail.h"

namespace pullback::kernels::detail {
namespace {

bool is_dense(const Tensor& tensor) {
  if (tensor.strides.empty()) return true;
  if (tensor.strides.size() != tensor.shape.size()) return false;
  int64_t stride = 1;
  for (size_t axis = tensor.shape.size(); axis-- > 0; stride *= tensor.shape[axis]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
  }
  return true;
}

bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); };
  const auto end = [&](const Tensor& tensor) {
    const int64_t count = std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
    return begin(tensor) + static_cast<size_t>(count) * size_of(tensor.dtype);
  };
  return std::max(begin(a), begin(b)) < std::min(end(a), end(b));
}

bool writes(const runtime::Program& program, const AnyField& field) {
  return std::ranges::any_of(program.code().written_buffers(),
                             [&](int buffer) { return program.field(buffer) == Access::state(field).field; });
}

}  // namespace

ArrayArguments::ArrayArguments(const std::shared_ptr<RuntimeState>& owner, const ArrayKernel& kernel,
                               std::span<const Argument> arguments)
    : kernel_(kernel) {
  for (const Argument& argument : arguments) {
    if (argument.array == nullptr) continue;
    const ArrayParameter& array = kernel.arrays()[fields_.size()];
    const auto* field = std::get_if<AnyField>(argument.array);
    if (field != nullptr && Access::state(*field).owner != owner) {
      fail("kernel {}: {} is {}, a field of another runtime; make them both with one", kernel.name(), array.name,
           field->name());
    }
    fields_.push_back(field != nullptr ? *field : copy_of(owner, array, std::get<Tensor>(*argument.array)));
  }
}

void ArrayArguments::check(const ArrayParameter& array, const Tensor& memory) const {
  const auto& [kind, rank, element] = array.declared;
  const std::string label = fmt::format("kernel {}: {}", kernel_.name(), array.name);
  if (memory.dtype != kind.dtype)
    fail("{} holds {} but must hold {}", label, name_of(memory.dtype), name_of(kind.dtype));
  if (std::ssize(memory.shape) - std::ssize(element) != rank ||
      !std::equal(element.rbegin(), element.rend(), memory.shape.rbegin())) {
    fail("{} has shape {} but must have {} axes{}", label, memory.shape, rank.value_or(0),
         element.empty() ? "" : fmt::format(" and then those of an element, {}", element));
  }
  if (!is_dense(memory)) fail("{} has strides {} but must be dense, in row-major order", label, memory.strides);
  if (memory.data == nullptr && std::ranges::count(memory.shape, 0) == 0) fail("{} has elements but no address", label);
}

AnyField ArrayArguments::copy_of(const std::shared_ptr<RuntimeState>& owner, const ArrayParameter& array,
                                 const Tensor& memory) {
  check(array, memory);
  const auto& [kind, rank, element] = array.declared;
  const auto same = std::ranges::find_if(copies_, [&](const Copy& other) {
    return other.memory->data == memory.data && other.memory->dtype == memory.dtype &&
           other.memory->shape == memory.shape && other.array->declared.rank == rank;
  });
  if (same != copies_.end()) return copies_.emplace_back(Copy{&array, &memory, same->field}).field;

  const Shape shape(memory.shape.begin(), memory.shape.end() - std::ssize(element));
  const compiler::Layout layout = row_major(shape, kind.count);
  const std::string name = fmt::format("{} of kernel {}", array.name, kernel_.name());
  runtime::Session& session = owner->runtime;
  // The session makes no empty fields.
  auto storage = layout.cells() == 0
                     ? std::make_shared<runtime::Field>(name, type_of(kind.dtype), layout, session.device().space())
                     : session.make_field(name, type_of(kind.dtype), layout);
  const AnyField field = Access::make({owner, std::move(storage), Plane::Primal, kind.dtype, shape, element});
  if (field.size() != 0) Access::copy_in(field, memory.data);
  return copies_.emplace_back(Copy{&array, &memory, field}).field;
}

void ArrayArguments::check_writes(const runtime::Program& program) const {
  for (const auto& [array, memory, field] : copies_) {
    if (!writes(program, field)) continue;
    bool is_writable = false;
    for (const Copy& other : copies_) {
      if (&Access::state(other.field) == &Access::state(field)) {
        is_writable |= !other.memory->read_only;
      } else if (overlap(*other.memory, *memory)) {
        fail("kernel {} writes {}, which partly overlaps {}; pass the same array or separate ones", kernel_.name(),
             array->name, other.array->name);
      }
    }
    if (!is_writable) fail("kernel {} writes {}, which is const", kernel_.name(), array->name);
  }
}

void ArrayArguments::copy_back(const runtime::Program& program) const {
  for (const auto& [array, memory, field] : copies_) {
    if (!memory->read_only && field.size() != 0 && writes(program, field)) Access::copy_out(field, memory->data);
  }
}

}  // namespace pullback::kernels::detail
