#include "runtime/programs/program.h"

#include <algorithm>

#include "compiler/ir/parameters.h"
#include "core/fail.h"

namespace pullback::runtime {

Program::Program(std::shared_ptr<KernelCode> code, std::vector<std::shared_ptr<Field>> fields,
                 std::span<const Scalar> settings)
    : code_(std::move(code)), parameters_(signature().parameters.size()) {
  if (settings.size() != signature().settings.size()) {
    fail("kernel {} has {} settings but got {}", signature().name, signature().settings.size(), settings.size());
  }
  for (size_t i = 0; i < settings.size(); ++i) parameters_[signature().settings[i]] = settings[i];
  const std::vector<compiler::Buffer>& buffers = signature().buffers;
  const auto wanted = std::ranges::count(buffers, false, &compiler::Buffer::is_local);
  if (wanted != std::ssize(fields)) {
    fail("kernel {} uses {} fields but got {}", signature().name, wanted, fields.size());
  }
  auto next = fields.begin();
  for (const compiler::Buffer& buffer : buffers) {
    Field* field = owned_fields_.emplace_back(buffer.is_local ? nullptr : std::move(*next++)).get();
    if (field != nullptr &&
        (field->type() != buffer.type || !accepts(buffer, field->layout()) ||
         field->has_gradient() != buffer.has_gradient || field->buffer().is_borrowed != buffer.is_borrowed ||
         std::ranges::count(fields_, field) != 0)) {
      fail("kernel {} was compiled for {}, and {} differs in type, shape or gradient, or is given twice",
           signature().name, buffer.name, field->name());
    }
    fields_.push_back(field);
    if (field != nullptr) set_lengths(buffer, field->layout(), parameters_);
    has_resizable_fields_ = has_resizable_fields_ || (field != nullptr && field->is_resizable());
  }
}

std::shared_ptr<Program> Program::of_buffers(std::shared_ptr<KernelCode> code,
                                             std::vector<std::shared_ptr<Field>> fields) {
  Program program;
  program.code_ = std::move(code);
  program.owned_fields_ = std::move(fields);
  for (const std::shared_ptr<Field>& field : program.owned_fields_) program.fields_.push_back(field.get());
  return std::make_shared<Program>(std::move(program));
}

void Program::bind(std::span<const Scalar> arguments, uint64_t random_key, std::vector<Scalar>& parameters) const {
  const compiler::Signature& kernel = signature();
  if (std::ssize(arguments) != kernel.argument_count) {
    fail("kernel {} takes {} arguments but got {}", kernel.name, kernel.argument_count, arguments.size());
  }
  parameters.assign(arguments.begin(), arguments.end());
  if (parameters.size() == parameters_.size()) return;
  parameters.insert(parameters.end(), parameters_.begin() + kernel.argument_count, parameters_.end());
  if (kernel.seed_parameter >= 0) parameters[kernel.seed_parameter] = {random_key};
  has_resizable_fields_ ? update_lengths(parameters) : derive_parameters(kernel, parameters);
}

void Program::update_lengths(std::span<Scalar> parameters) const {
  for (size_t buffer = 0; buffer < fields_.size(); ++buffer) {
    if (fields_[buffer] != nullptr) set_lengths(signature().buffers[buffer], fields_[buffer]->layout(), parameters);
  }
  derive_parameters(signature(), parameters);
}

Program Program::on_outlines(const std::function<std::shared_ptr<Field>(const Field&)>& outline_of) const {
  Program twin = *this;
  twin.derived_.clear();
  for (size_t buffer = 0; buffer < fields_.size(); ++buffer) {
    if (fields_[buffer] == nullptr) continue;
    twin.owned_fields_[buffer] = outline_of(*fields_[buffer]);
    twin.fields_[buffer] = twin.owned_fields_[buffer].get();
  }
  return twin;
}

void Program::require(Plane plane) const {
  for (Field* field : fields_) {
    if (field != nullptr && field->has_gradient()) field->require(plane);
  }
}

const std::shared_ptr<Program>& Program::derive(const std::shared_ptr<KernelCode>& code) {
  std::shared_ptr<Program>& place = derived_[code.get()];
  if (!place) {
    place = std::make_shared<Program>(*this);
    place->derived_.clear();
    place->code_ = code;
    // It may have more locals.
    place->owned_fields_.resize(code->signature().buffers.size());
    place->fields_.resize(code->signature().buffers.size());
  }
  return place;
}

}  // namespace pullback::runtime
