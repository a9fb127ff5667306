#include "tape/runtime.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "core/scope_exit.h"
#include "pullback/threads.h"

namespace pullback::tape {
namespace {

// The multiplier spreads consecutive seeds apart, so that their launches share no key. Kernels hash it further.
uint64_t random_key(uint64_t seed, uint64_t launch) { return seed * 0x9E3779B97F4A7C15 + launch; }

// What the host stores is a constant.
void zero_dual(const Field& field, const Box& box, int only_component) {
  if (field.data(Plane::Dual) == nullptr) return;
  box.for_each_run(field.layout(), [&](int64_t cell, int64_t count) {
    for (int component = 0; component < field.layout().components(); ++component) {
      if (only_component >= 0 && component != only_component) continue;
      std::fill_n(field.address(Plane::Dual, cell, component), count * size_of(field.type()), std::byte{});
    }
  });
}

void note_seed(Field& field) {
  if (field.gradient_state == Field::Gradient::Zero) field.gradient_state = Field::Gradient::Seeded;
}

}  // namespace

Runtime::Runtime(const Options& options)
    : options_(options),
      backend_(options.interpret || options.debug ? compiler::make_interpreter(options.debug)
                                                  : compiler::make_llvm_backend(options.lanes)),
      repetition_{.deterministic = options.deterministic} {
  // A bad PULLBACK_THREADS should show now, not part of the way through a launch.
  thread_count();
}

std::shared_ptr<Field> Runtime::make_field(std::string name, Type type, compiler::Layout layout) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.axes()[axis].extent == 0) fail("axis {} of {} has length 0; each must be at least 1", axis, name);
  }
  auto field = std::make_shared<Field>(std::move(name), type, std::move(layout));
  fields_.push_back(field);
  return field;
}

std::vector<std::shared_ptr<Field>> Runtime::live_fields() {
  std::erase_if(fields_, [](const std::weak_ptr<Field>& field) { return field.expired(); });
  return {fields_.begin(), fields_.end()};
}

std::shared_ptr<Program> Runtime::make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields) {
  return std::make_shared<Program>(std::make_shared<KernelCode>(backend_, std::move(kernel), !options_.debug),
                                   std::move(fields));
}

void Runtime::set_repetition(Repetition repetition) {
  repetition_ = std::move(repetition);
  options_.deterministic = repetition_.deterministic;
}

void Runtime::run_untaped(const Program& program) {
  KernelCode& code = program.code();
  std::vector<Scalar> local_duals(forward_mode_ ? locals_.size() : 0);
  if (forward_mode_) {
    // What cannot be differentiated is refused before any of the kernel runs.
    for (size_t task = 0; task < code.task_count(); ++task) code.tangent(task);
    for (Field* field : program.fields()) {
      if (field != nullptr && field->has_gradient()) field->require_plane(Plane::Dual);
    }
  }
  Launch launch{.fields = program.fields(),
                .parameters = parameters_,
                .locals = locals_.data(),
                .local_gradients = local_duals.data()};
  for (size_t task = 0; task < code.task_count(); ++task) {
    launch.range = code.range_of(task, parameters_, locals_.data());
    launcher_.run(forward_mode_ ? code.tangent(task) : code.plain(task), launch);
  }
}

void Runtime::run(Operation operation) {
  if (forward_mode_) fail<Unsupported>("{} has no forward mode; use a tape", operation.name);
  if (repetition_.before_launch) repetition_.before_launch(operation.name, operation.position);
  if (tape_) return tape_->run(std::move(operation));
  operation.forward();
}

std::vector<Scalar> Runtime::launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments) {
  const compiler::Signature& signature = program->signature();
  const bool draws = signature.seed_parameter >= 0;
  if (const size_t wanted = signature.parameters.size() - (draws ? 1 : 0); arguments.size() != wanted) {
    fail("kernel {} takes {} arguments but got {}", signature.name, wanted, arguments.size());
  }
  parameters_.assign(arguments.begin(), arguments.end());
  if (draws)
    parameters_.insert(parameters_.begin() + signature.seed_parameter,
                       {random_key(options_.random_seed, repetition_.draws++)});
  locals_.assign(signature.buffers.size(), {});
  for (const int buffer : program->code().seeded_buffers()) note_seed(*program->fields()[buffer]);
  if (repetition_.before_launch) {
    repetition_.before_launch("kernel " + signature.name,
                              signature.positions[std::min<size_t>(1, signature.positions.size() - 1)]);
  }

  if (tape_) {
    tape_->launch(program, parameters_, locals_);
  } else {
    run_untaped(*program);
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

Scalar Runtime::read(Field& field, Plane plane, int64_t cell, int component) {
  field.require_plane(plane);
  if (tape_ && plane == Plane::Primal) tape_->note_host_read(field, cell);
  return Scalar::read(field.type(), field.address(plane, cell, component));
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, const Box& box, int component,
                    const std::function<void()>& action) {
  field->require_plane(plane);
  if (plane == Plane::Primal && tape_) return tape_->write_from_host(field, box, component, action);
  action();
  if (plane == Plane::Primal && forward_mode_ && field.get() != forward_mode_seed_) zero_dual(*field, box, component);
  if (plane == Plane::Gradient && component < 0) field->gradient_state = Field::Gradient::Seeded;
  if (plane == Plane::Gradient) note_seed(*field);
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value) {
  const auto action = [&] { value.write(field->type(), field->address(plane, cell, component)); };
  write(field, plane, Box::of_cell(field->layout(), cell), component, std::cref(action));
}

void Runtime::fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element) {
  if (std::cmp_not_equal(element.size(), field->layout().components())) {
    fail("an element of {} has {} components but the value has {}", field->name(), field->layout().components(),
         element.size());
  }
  const auto fill_with = [&]<class T>(T value) {
    for (int component = 0; component < field->layout().components(); ++component) {
      std::memcpy(&value, &element[component].bits, sizeof(T));
      std::fill_n(reinterpret_cast<T*>(field->address(plane, 0, component)), field->layout().cells(), value);
    }
  };
  write(field, plane, Box::whole(field->layout()), -1, [&] { with_element_type(field->type(), fill_with); });
}

void Runtime::copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source) {
  write(field, plane, Box::whole(field->layout()), -1, [&] { field->copy_in(plane, source); });
}

void Runtime::clear_gradients() {
  earlier_gradients_.clear();
  for (const std::shared_ptr<Field>& field : live_fields()) field->clear_gradient();
}

void Runtime::require_idle() const {
  if (tape_ || forward_mode_)
    fail<Unsupported>("{} is already open, and they cannot be nested", tape_ ? "a tape" : "forward mode");
}

void Runtime::begin_forward_mode(const Field* parameter, bool clear_duals) {
  require_idle();
  for (const std::shared_ptr<Field>& field : live_fields()) {
    const Memory& dual = field->memory(Plane::Dual);
    if (clear_duals) std::fill_n(dual.data(), dual.size(), std::byte{});
  }
  forward_mode_ = true;
  forward_mode_seed_ = parameter;
}

std::shared_ptr<const Tape> Runtime::begin_tape(const std::shared_ptr<Field>& loss, const TapeOptions& options) {
  require_idle();
  if (const int64_t count = loss->layout().cells() * loss->layout().components(); count != 1) {
    fail("the loss, {}, has {} numbers but must be one, such as a field of shape ()", loss->name(), count);
  }
  loss->require_plane(Plane::Gradient);
  if (options.clear_gradients) clear_gradients();
  std::vector<EarlierGradient> earlier;
  for (std::shared_ptr<Field>& field : live_fields()) {
    if (field == loss || field->gradient_state != Field::Gradient::Computed) continue;
    Memory zeros(field->plane_bytes());
    earlier.push_back({std::move(field), std::move(zeros)});
  }
  tape_ = std::make_shared<Tape>(launcher_, warnings_, loss, options);
  earlier_gradients_ = std::move(earlier);
  for (auto& [field, contents] : earlier_gradients_) {
    std::swap(field->memory(Plane::Gradient), contents);
    field->gradient_state = Field::Gradient::Zero;
  }
  Scalar{}.write(loss->type(), loss->address(Plane::Primal, 0, 0));
  return tape_;
}

void Runtime::return_earlier_gradients() {
  for (auto& [field, contents] : std::exchange(earlier_gradients_, {})) {
    drain_into(field->type(), contents.data(), field->memory(Plane::Gradient).data(), field->layout().elements());
    field->gradient_state = Field::Gradient::Computed;
  }
}

void Runtime::end_tape(bool differentiate) {
  const std::shared_ptr<Tape> tape = std::move(tape_);
  if (!tape) fail("no tape is recording");
  const ScopeExit finish([&] {
    tape->release();
    return_earlier_gradients();
  });
  if (differentiate) tape->backward();
}

}  // namespace pullback::tape
