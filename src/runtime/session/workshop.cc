#include "runtime/session/workshop.h"

#include <algorithm>

#include "core/fail.h"

namespace pullback::runtime {
namespace {

// Each keeps its fields alive, and a long run may bring new arrays all the time.
constexpr size_t kMaxPrograms = 1 << 14;

}  // namespace

void Workshop::clear() {
  programs_.clear();
  locals_.clear();
  pools_.clear();
}

FieldPool& Workshop::pool(int depth) {
  while (std::ssize(pools_) <= depth + 1) pools_.emplace_back(device_.space());
  return pools_[depth + 1];
}

std::shared_ptr<Field> Workshop::borrow(int depth, Type type, const compiler::Layout& layout, bool has_gradient) {
  if (pool(depth).trim()) programs_.clear();
  return pool(depth).borrow(type, layout, has_gradient);
}

const Workshop::LocalFields& Workshop::locals_of(KernelCode& code) {
  if (const auto known = locals_.find(&code); known != locals_.end()) return known->second;
  LocalFields locals{.code = code.shared_from_this()};
  if (code.local_bytes() != 0)
    locals.memory = device_.space()->allocate(code.local_bytes(), MemorySpace::Contents::Zeros);
  for (const compiler::Buffer& buffer : code.signature().buffers) {
    std::byte* const address =
        buffer.is_local ? locals.memory.data() + locals.by_buffer.size() * sizeof(Scalar) : nullptr;
    std::shared_ptr<Field>& field = locals.by_buffer.emplace_back();
    if (!buffer.is_local) continue;
    field = std::make_shared<Field>("a local of " + code.signature().name, buffer.type, buffer.layout, device_.space());
    field->memory() = {{locals.memory.memory, address}, field->bytes()};
    field->make_internal(buffer.has_gradient);
  }
  return locals_[&code] = std::move(locals);
}

Field& Workshop::make_state(Field& derivative) {
  if (derivative.is_internal()) return derivative;
  derivative.make_internal(/*has_gradient=*/true);
  if (state_.size() == state_.capacity()) {
    std::erase_if(state_, [](const std::weak_ptr<Field>& field) { return field.expired(); });
    state_.reserve(2 * state_.size());
  }
  state_.push_back(derivative.weak_from_this());
  return derivative;
}

std::vector<std::shared_ptr<Field>> Workshop::fields() {
  std::vector<std::shared_ptr<Field>> found;
  const auto add = [&](const auto& fields) {
    for (const auto& field : fields) {
      if (std::shared_ptr<Field> alive = std::weak_ptr<Field>(field).lock()) found.push_back(std::move(alive));
    }
  };
  add(state_);
  for (const FieldPool& each : pools_) add(each.fields());
  for (const auto& [code, locals] : locals_) add(locals.by_buffer);
  return found;
}

std::shared_ptr<Program> Workshop::bind(const std::shared_ptr<KernelCode>& code, std::span<Field* const> fields) {
  key_.assign(fields.begin(), fields.end());
  key_.push_back(code.get());
  if (const auto known = programs_.find(key_); known != programs_.end()) return known->second;
  std::vector<std::shared_ptr<Field>> shares;
  for (Field* field : fields) {
    if (field != nullptr && std::ranges::count(fields, field) > 1) {
      fail<Unsupported>(
          "kernel {} uses {} while a nested mode is working it out; read it after that mode's end, or in a kernel that "
          "does not also use its field",
          code->signature().name, field->name());
    }
    shares.push_back(field != nullptr ? field->shared_from_this() : nullptr);
  }
  if (programs_.size() == kMaxPrograms) programs_.clear();
  return programs_[key_] = Program::of_buffers(code, std::move(shares));
}

template <class Description>
const std::shared_ptr<KernelCode>& Workshop::compile(std::map<Description, std::shared_ptr<KernelCode>>& known,
                                                     const Description& kernel) {
  std::shared_ptr<KernelCode>& code = known[kernel];
  if (!code) code = std::make_shared<KernelCode>(device_.backend(), kernel.build());
  return code;
}

const std::shared_ptr<KernelCode>& Workshop::compile(const compiler::BulkKernel& kernel) {
  return compile(bulk_kernels_, kernel);
}

const std::shared_ptr<KernelCode>& Workshop::compile(const compiler::NumberKernel& kernel) {
  return compile(number_kernels_, kernel);
}

compiler::Part part_of(const Field& field, int component) {
  return {field.type(), field.layout(), field.has_gradient(), component};
}

std::vector<Scalar> parameters_for(double value, const Box& box) {
  std::vector<Scalar> parameters = {Scalar::of_float(Type::F64, value)};
  for (const auto [begin, end] : std::span(box.sides).first(box.rank)) {
    parameters.push_back(Scalar::of_int(Type::I32, begin));
    parameters.push_back(Scalar::of_int(Type::I32, end));
  }
  return parameters;
}

}  // namespace pullback::runtime
