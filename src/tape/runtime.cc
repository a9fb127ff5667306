#include "tape/runtime.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "pullback/threads.h"

namespace pullback::tape {
namespace {

// The multiplier spreads consecutive seeds apart, so that their launches share no key. Kernels hash it further.
uint64_t random_key(uint64_t seed, uint64_t launch) { return seed * 0x9E3779B97F4A7C15 + launch; }

void note_seed(Field& field) {
  if (field.gradient_state == Field::Gradient::Zero) field.gradient_state = Field::Gradient::Seeded;
}

}  // namespace

Runtime::Runtime(const Options& options)
    : options_(options),
      backend_(options.interpret ? compiler::make_interpreter() : compiler::make_llvm_backend(options.lanes)) {
  // A bad PULLBACK_THREADS should show now, not part of the way through a launch.
  thread_count();
}

std::shared_ptr<Field> Runtime::make_field(std::string name, Type type, compiler::Layout layout) {
  auto field = std::make_shared<Field>(std::move(name), type, std::move(layout));
  fields_.push_back(field);
  return field;
}

std::vector<std::shared_ptr<Field>> Runtime::live_fields() {
  std::erase_if(fields_, [](const std::weak_ptr<Field>& field) { return field.expired(); });
  return {fields_.begin(), fields_.end()};
}

std::shared_ptr<Program> Runtime::make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields) {
  return std::make_shared<Program>(backend_, std::move(kernel), std::move(fields));
}

std::vector<Scalar> Runtime::launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments) {
  const compiler::Signature& signature = program->signature();
  const bool draws = signature.seed_parameter >= 0;
  if (const size_t wanted = signature.parameters.size() - (draws ? 1 : 0); arguments.size() != wanted) {
    fail("kernel {} takes {} arguments but got {}", signature.name, wanted, arguments.size());
  }
  parameters_.assign(arguments.begin(), arguments.end());
  if (draws)
    parameters_.insert(parameters_.begin() + signature.seed_parameter, {random_key(options_.random_seed, draws_++)});
  locals_.assign(signature.buffers.size(), {});
  for (Field* field : program->seeded_fields()) note_seed(*field);

  if (tape_) {
    tape_->launch(program, parameters_, locals_);
  } else {
    Launch launch{.fields = program->fields(), .parameters = parameters_, .locals = locals_.data()};
    for (size_t task = 0; task < program->task_count(); ++task) {
      launch.range = program->range_of(task, parameters_, locals_.data());
      launcher_.run(program->plain(task), launch);
    }
  }
  std::vector<Scalar> results;
  results.reserve(signature.results.size());
  for (const int buffer : signature.results) {
    results.push_back(
        Scalar::read(signature.buffers[buffer].type, reinterpret_cast<const std::byte*>(&locals_[buffer])));
  }
  return results;
}

int64_t Runtime::locate(const Field& field, std::span<const int64_t> indices) const {
  return field.locate(indices, options_.debug);
}

Scalar Runtime::read(const Field& field, Plane plane, int64_t cell, int component) {
  field.require_plane(plane);
  if (tape_ && plane == Plane::Primal) tape_->note_host_read(field, cell);
  return Scalar::read(field.type(), field.address(plane, cell, component));
}

void Runtime::before_write(const std::shared_ptr<Field>& field, Plane plane, const Box& box, int component) {
  field->require_plane(plane);
  if (plane == Plane::Primal) {
    if (tape_) tape_->before_host_write(field, box, component);
  } else if (component < 0) {
    field->gradient_state = Field::Gradient::Seeded;
  } else {
    note_seed(*field);
  }
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value) {
  before_write(field, plane, Box::of_cell(field->layout(), cell), component);
  value.write(field->type(), field->address(plane, cell, component));
}

void Runtime::fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element) {
  if (std::cmp_not_equal(element.size(), field->layout().components())) {
    fail("an element of {} has {} components but the value has {}", field->name(), field->layout().components(),
         element.size());
  }
  before_write(field, plane, Box::whole(field->layout()), -1);
  with_element_type(field->type(), [&]<class T>(T value) {
    for (int component = 0; component < field->layout().components(); ++component) {
      std::memcpy(&value, &element[component].bits, sizeof(T));
      std::fill_n(reinterpret_cast<T*>(field->address(plane, 0, component)), field->layout().cells(), value);
    }
  });
}

void Runtime::copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source) {
  before_write(field, plane, Box::whole(field->layout()), -1);
  field->copy_in(plane, source);
}

void Runtime::clear_gradients() {
  earlier_gradients_.clear();
  for (const std::shared_ptr<Field>& field : live_fields()) field->clear_gradient();
}

void Runtime::begin_tape(const std::shared_ptr<Field>& loss, const TapeOptions& options) {
  if (tape_) fail<Unsupported>("a tape is already recording, and tapes cannot be nested");
  if (loss->layout().rank() != 0 || loss->layout().components() != 1) {
    fail("the loss {} has {} axes and {} components but must be one scalar, a field of shape ()", loss->name(),
         loss->layout().rank(), loss->layout().components());
  }
  loss->require_plane(Plane::Gradient);
  if (options.clear_gradients) clear_gradients();
  std::vector<EarlierGradient> earlier;
  for (std::shared_ptr<Field>& field : live_fields()) {
    if (field == loss || field->gradient_state != Field::Gradient::Computed) continue;
    Memory zeros(field->plane_bytes());
    earlier.push_back({std::move(field), std::move(zeros)});
  }
  tape_ = std::make_unique<Tape>(launcher_, warnings_, loss, options.retain_grad);
  earlier_gradients_ = std::move(earlier);
  for (auto& [field, contents] : earlier_gradients_) {
    std::swap(field->memory(Plane::Gradient), contents);
    field->gradient_state = Field::Gradient::Zero;
  }
  Scalar{}.write(loss->type(), loss->address(Plane::Primal, 0, 0));
}

void Runtime::return_earlier_gradients() {
  for (auto& [field, contents] : std::exchange(earlier_gradients_, {})) {
    drain_into(field->type(), contents.data(), field->memory(Plane::Gradient).data(), field->layout().elements());
    field->gradient_state = Field::Gradient::Computed;
  }
}

void Runtime::end_tape(bool differentiate) {
  const std::unique_ptr<Tape> tape = std::move(tape_);
  if (!tape) fail("no tape is recording");
  try {
    if (differentiate) tape->backward();
  } catch (...) {
    return_earlier_gradients();
    throw;
  }
  return_earlier_gradients();
}

}  // namespace pullback::tape
