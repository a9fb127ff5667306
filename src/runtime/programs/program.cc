#include "runtime/programs/program.h"

#include <algorithm>

#include "core/fail.h"

namespace pullback::runtime {

Program::Program(std::shared_ptr<KernelCode> code, std::vector<std::shared_ptr<Field>> fields)
    : code_(std::move(code)) {
  const std::vector<compiler::Buffer>& buffers = signature().buffers;
  const auto wanted = std::ranges::count(buffers, false, &compiler::Buffer::is_local);
  if (wanted != std::ssize(fields)) {
    fail("kernel {} uses {} fields but got {}", signature().name, wanted, fields.size());
  }
  auto next = fields.begin();
  for (const compiler::Buffer& buffer : buffers) {
    Field* field = owned_fields_.emplace_back(buffer.is_local ? nullptr : std::move(*next++)).get();
    if (field != nullptr &&
        (field->type() != buffer.type || field->layout() != buffer.layout ||
         field->has_gradient() != buffer.has_gradient || field->buffer().is_borrowed != buffer.is_borrowed ||
         std::ranges::count(fields_, field) != 0)) {
      fail("kernel {} was compiled for {}, and {} differs in type, shape or gradient, or is given twice",
           signature().name, buffer.name, field->name());
    }
    fields_.push_back(field);
  }
}

void Program::bind(std::span<const Scalar> arguments, uint64_t random_key, std::vector<Scalar>& parameters) const {
  const int seed = signature().seed_parameter;
  if (const size_t wanted = signature().parameters.size() - (seed >= 0 ? 1 : 0); arguments.size() != wanted) {
    fail("kernel {} takes {} arguments but got {}", signature().name, wanted, arguments.size());
  }
  parameters.assign(arguments.begin(), arguments.end());
  if (seed >= 0) parameters.insert(parameters.begin() + seed, {random_key});
}

void Program::require(Plane plane) const {
  for (Field* field : fields_) {
    if (field != nullptr && field->has_gradient()) field->require(plane);
  }
}

const std::shared_ptr<Program>& Program::derive(std::shared_ptr<Program>& place,
                                                const std::shared_ptr<KernelCode>& code) {
  if (!place) {
    place = std::make_shared<Program>(*this);
    place->code_ = code;
  }
  return place;
}

}  // namespace pullback::runtime
