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

// What earlier tapes left in the gradients, kept out of a backward pass so that it is not carried back a second time,
// and added to the new gradients afterwards. What the user has written since stays, as a seed.
class EarlierGradients {
 public:
  EarlierGradients(const std::vector<std::shared_ptr<Field>>& fields, const Field& loss) {
    for (const std::shared_ptr<Field>& field : fields) {
      if (field.get() != &loss && field->gradient_state.computed)
        planes_.emplace_back(field, Memory(field->plane_bytes()));
    }
    for (auto& entry : planes_) {
      Field& field = *entry.first;
      std::swap(field.memory(Plane::Gradient), entry.second);
      for (const Box& box : field.gradient_state.seeds) {
        for_each_stretch(field, Plane::Gradient, box, -1, [&](std::byte* address, int64_t bytes) {
          drain_into(field.type(), entry.second.data() + (address - field.data(Plane::Gradient)), address,
                     bytes / size_of(field.type()));
        });
      }
    }
  }
  EarlierGradients(const EarlierGradients&) = delete;
  EarlierGradients& operator=(const EarlierGradients&) = delete;
  ~EarlierGradients() {
    for (const auto& [field, plane] : planes_) {
      drain_into(field->type(), plane.data(), field->data(Plane::Gradient), field->layout().elements());
    }
  }

 private:
  std::vector<std::pair<std::shared_ptr<Field>, Memory>> planes_;
};

bool has_seed(const std::shared_ptr<Field>& field) {
  bool found = false;
  for (const Box& box : field->gradient_state.seeds) {
    for_each_stretch(*field, Plane::Gradient, box, -1, [&](const std::byte* address, int64_t bytes) {
      found = found || std::count(address, address + bytes, std::byte{}) != bytes;
    });
  }
  return found;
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

// After a launch, since its ranges may depend on its locals.
void Runtime::note_seeds(const Program& program) {
  for (const size_t task : program.code().seeding_tasks()) {
    Runnable& runnable = program.code().plain(task);
    const Range range = program.code().range_of(task, parameters_, locals_.data());
    if (range.iterations() == 0) continue;
    const std::span<const Box> boxes = runnable.find_boxes(parameters_, range);
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (!footprint.writes || footprint.plane != Plane::Gradient) continue;
      Field& field = *program.fields()[footprint.buffer];
      // A task that is known to stray may have written anywhere.
      field.gradient_state.add_seed(runnable.has_strayed ? Box::whole(field.layout()) : boxes[i]);
    }
  }
}

void Runtime::run(Operation operation) {
  if (forward_mode_) fail<Unsupported>("{} has no forward mode; use a tape", operation.name);
  if (repetition_.before_launch) repetition_.before_launch(operation.name, operation.position, nullptr);
  if (chains_) chains_->note_operation(operation);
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
  if (repetition_.before_launch) {
    repetition_.before_launch("kernel " + signature.name,
                              signature.positions[std::min<size_t>(1, signature.positions.size() - 1)], program.get());
  }
  if (chains_) chains_->note_launch(*program);
  const ScopeExit even_if_it_fails([&] { note_seeds(*program); });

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
  if (chains_ && plane == Plane::Primal) chains_->note_host_read(field, cell, component);
  return Scalar::read(field.type(), field.address(plane, cell, component));
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, HostStep step,
                    const std::function<void()>& action) {
  field->require_plane(plane);
  if (plane == Plane::Primal && tape_) return tape_->write_from_host(field, std::move(step), action);
  action();
  if (plane == Plane::Gradient) field->gradient_state.add_seed(step.box);
  const bool sets_parameter = forward_mode_ && field.get() == forward_mode_seed_ && !chains_->any_launch();
  if (plane == Plane::Primal && forward_mode_ && !sets_parameter && !step.passes_gradient &&
      field->data(Plane::Dual) != nullptr) {
    for_each_stretch(*field, Plane::Dual, step.box, step.component,
                     [](std::byte* address, int64_t bytes) { std::fill_n(address, bytes, std::byte{}); });
  }
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value) {
  const Box box = Box::of_cell(field->layout(), cell);
  const bool in_use =
      plane == Plane::Primal && (tape_ ? tape_->touches(*field, box) : forward_mode_ && chains_->any_launch());
  const auto action = [target = field.get(), plane, cell, component, value] {
    value.write(target->type(), target->address(plane, cell, component));
  };
  write(field, plane, {field.get(), box, component, in_use && chains_->is_host_update(*field, cell, component), action},
        std::cref(action));
}

void Runtime::fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element) {
  if (std::cmp_not_equal(element.size(), field->layout().components())) {
    fail("an element of {} has {} components but the value has {}", field->name(), field->layout().components(),
         element.size());
  }
  const auto action = [target = field.get(), plane, values = std::vector(element.begin(), element.end())] {
    with_element_type(target->type(), [&]<class T>(T value) {
      for (int component = 0; component < target->layout().components(); ++component) {
        std::memcpy(&value, &values[component].bits, sizeof(T));
        std::fill_n(reinterpret_cast<T*>(target->address(plane, 0, component)), target->layout().cells(), value);
      }
    });
  };
  write(field, plane, {field.get(), Box::whole(field->layout()), -1, false, action}, std::cref(action));
}

void Runtime::copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source) {
  write(field, plane, {field.get(), Box::whole(field->layout()), -1, false}, [&] { field->copy_in(plane, source); });
}

void Runtime::clear_gradients() {
  if (const std::shared_ptr<Tape> last = last_tape_.lock()) last->forget_gradients();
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
  chains_.emplace(warnings_);
}

void Runtime::end_forward_mode() {
  if (std::exchange(forward_mode_, false)) chains_.reset();
}

std::shared_ptr<const Tape> Runtime::begin_tape(const std::shared_ptr<Field>& loss, const TapeOptions& options) {
  require_idle();
  if (const int64_t count = loss->layout().cells() * loss->layout().components(); count != 1) {
    fail("the loss, {}, has {} numbers but must be one, such as a field of shape ()", loss->name(), count);
  }
  loss->require_plane(Plane::Gradient);
  if (options.clear_gradients) clear_gradients();
  if (const std::shared_ptr<Tape> last = last_tape_.lock()) last->forget_gradients();
  last_tape_ = tape_ = std::make_shared<Tape>(launcher_, loss, options);
  chains_.emplace(warnings_);
  Scalar{}.write(loss->type(), loss->address(Plane::Primal, 0, 0));
  return tape_;
}

void Runtime::warn_if_nothing_to_carry(const std::shared_ptr<Field>& loss) {
  if (chains_->received_varied(loss) || std::ranges::any_of(live_fields(), has_seed)) return;
  warnings_.add(fmt::format(
      "nothing on the tape computed {} from a field with a gradient, so the backward pass has no gradient to carry "
      "and all are zero. Compute the loss in a kernel inside the tape, and create its inputs with needs_grad=True.",
      loss->name()));
}

void Runtime::end_tape(bool differentiate) {
  const std::shared_ptr<Tape> tape = std::move(tape_);
  if (!tape) fail("no tape is recording");
  const ScopeExit finish([&] {
    tape->release();
    chains_.reset();
  });
  if (!differentiate) return;
  const EarlierGradients earlier(live_fields(), *tape->loss());
  warn_if_nothing_to_carry(tape->loss());
  tape->backward();
}

}  // namespace pullback::tape
