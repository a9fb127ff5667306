#include "runtime/session/runtime.h"

#include <algorithm>
#include <cstring>

#include "compiler/lower.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/scope_exit.h"
#include "pullback/threads.h"
#include "runtime/diagnostics/journal.h"
#include "runtime/tape/seeds.h"

namespace pullback::runtime {
namespace {

// The multiplier spreads consecutive seeds apart, so that their launches share no key. Kernels hash it further.
uint64_t random_key(uint64_t seed, uint64_t launch) { return seed * 0x9E3779B97F4A7C15 + launch; }

}  // namespace

struct Runtime::Check {
  Check(Runtime& runtime, GradcheckOptions chosen) : journal(runtime), options(std::move(chosen)) {}

  Journal journal;
  GradcheckOptions options;
};

Runtime::~Runtime() = default;

Runtime::Runtime(const Options& options)
    : options_(options),
      backend_(options.interpret || options.debug
                   ? compiler::make_interpreter(options.debug)
                   : compiler::make_llvm_backend(options.lanes, options.piece_size, options.cache)),
      repetition_{.deterministic = options.deterministic} {
  // A bad PULLBACK_THREADS should show now, not part of the way through a launch.
  thread_count();
}

std::shared_ptr<Field> Runtime::make_field(std::string name, Type type, compiler::Layout layout) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.axes()[axis].extent == 0) fail("axis {} of {} has length 0; each must be at least 1", axis, name);
  }
  auto field = std::make_shared<Field>(std::move(name), type, std::move(layout));
  if (fields_.size() == fields_.capacity()) fields_.reserve(2 * live_fields().size());
  fields_.push_back(field);
  return field;
}

std::vector<std::shared_ptr<Field>> Runtime::live_fields() {
  std::erase_if(fields_, [](const std::weak_ptr<Field>& field) { return field.expired(); });
  return {fields_.begin(), fields_.end()};
}

std::shared_ptr<Program> Runtime::make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields) {
  lower(kernel, options_.max_branch_depth.value_or(compiler::kMaxBranchDepth));
  return std::make_shared<Program>(std::make_shared<KernelCode>(backend_, std::move(kernel), !options_.debug),
                                   std::move(fields));
}

void Runtime::set_repetition(Repetition repetition) {
  repetition_ = std::move(repetition);
  options_.deterministic = repetition_.deterministic;
}

bool Runtime::carries_duals() const { return forward_mode_ && std::ranges::count(shields_, Shield::NoGradient) == 0; }

void Runtime::run_untaped(const Program& program) {
  KernelCode& code = program.code();
  const bool with_duals = carries_duals();
  std::vector<Scalar> local_duals(with_duals ? locals_.size() : 0);
  if (with_duals) {
    // What cannot be differentiated is refused before any of the kernel runs.
    for (size_t task = 0; task < code.task_count(); ++task) code.tangent(task);
    for (Field* field : program.fields()) {
      if (field != nullptr && field->has_gradient()) field->require_plane(Plane::Dual);
    }
  }
  Launch launch{.fields = program.fields(),
                .parameters = parameters_,
                .locals = locals_.data(),
                .local_gradients = local_duals.data(),
                .muted = repetition_.muted};
  for (size_t task = 0; task < code.task_count(); ++task) {
    launch.range = code.range_of(task, parameters_, locals_.data());
    launcher_.run(with_duals ? code.tangent(task) : code.plain(task), launch);
  }
}

// What is written during a backward pass is part of its result.
void Runtime::note_gradient_write(Field& field, const Box& box, bool is_seed) const {
  if (is_seed && reversing_ == nullptr) return field.gradient_state.add_seed(box);
  field.gradient_state.computed.add(box);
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
      note_gradient_write(field, runnable.has_strayed ? Box::whole(field.layout()) : boxes[i], /*is_seed=*/true);
    }
    if (reversing_ == nullptr) note_doubtful_seeds(program, runnable, boxes);
  }
}

void Runtime::run(Operation operation) {
  if (forward_mode_) fail<Unsupported>("{} has no forward mode; use a tape", operation.name);
  if (repetition_.before_launch) repetition_.before_launch(operation.name, operation.position);
  for (const std::shared_ptr<Field>& output : operation.outputs) output->prepare_to_change();
  if (chains_) chains_->note_operation(operation);
  if (tape_) return tape_->run(std::move(operation));
  operation.forward();
}

void Runtime::bind_parameters(const compiler::Signature& signature, std::span<const Scalar> arguments, uint64_t draw) {
  const bool draws = signature.seed_parameter >= 0;
  if (const size_t wanted = signature.parameters.size() - (draws ? 1 : 0); arguments.size() != wanted) {
    fail("kernel {} takes {} arguments but got {}", signature.name, wanted, arguments.size());
  }
  parameters_.assign(arguments.begin(), arguments.end());
  if (draws)
    parameters_.insert(parameters_.begin() + signature.seed_parameter, {random_key(options_.random_seed, draw)});
}

void Runtime::launch_reverse(const Program& program, std::span<const Scalar> arguments) {
  bind_parameters(program.signature(), arguments, 0);
  HandReverse& reverse = program.code().hand_reverse();
  if (repetition_.before_program) repetition_.before_program(program);
  for (Field* field : program.fields()) {
    if (field != nullptr && field->has_gradient())
      note_gradient_write(*field, Box::whole(field->layout()), /*is_seed=*/tape_ != nullptr);
  }
  reverse.run(launcher_, program.fields(), parameters_);
}

void Runtime::begin_custom_call(const std::string& name, const compiler::SourcePosition& position,
                                std::function<void()> partner) {
  const Shield shield = partner ? Shield::Replaced : Shield::NoGradient;
  if (shields_.empty() && reversing_ == nullptr) {
    if (check_) check_->journal.add([=, this] { begin_custom_call(name, position, partner); });
    if (repetition_.before_launch) repetition_.before_launch(name, position);
    if (tape_) {
      chains_->note_custom_call(partner != nullptr);
      tape_->begin_shield(shield);
      partner_ = std::move(partner);
    }
  }
  shields_.push_back(shield);
}

void Runtime::end_custom_call(bool succeeded) {
  if (shields_.empty()) fail<InternalError>("no custom call is running");
  shields_.pop_back();
  if (!shields_.empty() || reversing_ != nullptr || !tape_) return;
  if (check_) check_->journal.add([this] { end_custom_call(); });
  if (!succeeded && partner_) tape_->spoil();
  tape_->end_shield(std::exchange(partner_, nullptr));
}

std::vector<Scalar> Runtime::launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments) {
  const compiler::Signature& signature = program->signature();
  bind_parameters(signature, arguments, repetition_.draws);
  if (signature.seed_parameter >= 0) ++repetition_.draws;
  locals_.assign(signature.buffers.size(), {});
  const bool is_plain = shields_.empty() && reversing_ == nullptr;
  if (repetition_.before_program) repetition_.before_program(*program);
  if (repetition_.before_launch && is_plain) {
    repetition_.before_launch("kernel " + signature.name,
                              signature.positions[std::min<size_t>(1, signature.positions.size() - 1)]);
  }
  if (check_) check_->journal.add_launch(program, arguments);
  if (chains_ && (is_plain || carries_duals())) chains_->note_launch(program);
  for (const int buffer : program->code().written_buffers()) program->fields()[buffer]->prepare_to_change();
  const ScopeExit even_if_it_fails([&] { note_seeds(*program); });

  if (Tape* tape = listener(); tape == nullptr) {
    run_untaped(*program);
  } else if (tape->validates() && is_plain) {
    for (Field* field : program->fields()) {
      if (field != nullptr && field->has_gradient()) field->require_plane(Plane::Shadow);
    }
    tape->launch(program->validating(), parameters_, locals_);
  } else {
    tape->launch(program, parameters_, locals_);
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
  return field.locate(indices, options_.checks_indices());
}

Scalar Runtime::read(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component) {
  field->require_plane(plane);
  if (is_recording() && plane == Plane::Primal) {
    if (shields_.empty() || carries_duals()) chains_->note_host_read(*field, cell, component);
    if (tape_) tape_->note_host_read(field, cell);
  }
  return Scalar::read(field->type(), field->address(plane, cell, component));
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, HostStep step,
                    const std::function<void()>& action) {
  field->require_plane(plane);
  if (plane == Plane::Primal) field->prepare_to_change();
  if (plane == Plane::Primal && listener() != nullptr)
    return listener()->write_from_host(field, std::move(step), action);
  action();
  if (plane == Plane::Gradient) note_gradient_write(*field, step.box, /*is_seed=*/true);
  const bool sets_parameter = forward_mode_ && field.get() == forward_mode_seed_ && !chains_->any_launch();
  if (plane == Plane::Primal && carries_duals() && !sets_parameter && !step.passes_gradient &&
      field->data(Plane::Dual) != nullptr) {
    fill_with_zeros(*field, Plane::Dual, step.box, step.component);
  }
}

void Runtime::write(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component, Scalar value) {
  if (check_) {
    // What the host adds to an element is a constant, but the element is not.
    const Type type = field->type();
    const double added =
        value.as_double(type) - Scalar::read(type, field->address(Plane::Primal, cell, component)).as_double(type);
    const bool adds =
        plane == Plane::Primal && field->has_gradient() && chains_->has_host_read(*field, cell, component);
    check_->journal.add([=, this] {
      const Scalar sum =
          adds ? Scalar::of_float(type, read(field, plane, cell, component).as_double(type) + added) : value;
      write(field, plane, cell, component, sum);
    });
  }
  const Box box = Box::of_cell(field->layout(), cell);
  const bool in_use =
      plane == Plane::Primal && is_recording() && (tape_ ? tape_->touches(*field, box) : chains_->any_launch());
  const auto action = [target = field.get(), plane, cell, component, value] {
    value.write(target->type(), target->address(plane, cell, component));
  };
  HostStep step{field.get(), box, component, in_use && chains_->is_host_update(*field, cell, component)};
  if (tape_) step.repeat = action;
  write(field, plane, std::move(step), std::cref(action));
}

void Runtime::fill(const std::shared_ptr<Field>& field, Plane plane, std::span<const Scalar> element, int component) {
  if (const int wanted = component < 0 ? field->layout().components() : 1; std::cmp_not_equal(element.size(), wanted)) {
    fail("an element of {} has {} components but the value has {}", field->name(), wanted, element.size());
  }
  const std::vector values(element.begin(), element.end());
  if (check_) check_->journal.add([=, this] { fill(field, plane, values, component); });
  const auto action = [target = field.get(), plane, values, first = std::max(component, 0)] {
    with_element_type(target->type(), [&]<class T>(T value) {
      for (int i = 0; i < std::ssize(values); ++i) {
        std::memcpy(&value, &values[i].bits, sizeof(T));
        std::fill_n(reinterpret_cast<T*>(target->address(plane, 0, first + i)), target->layout().cells(), value);
      }
    });
  };
  write(field, plane, {field.get(), Box::whole(field->layout()), component, false, action}, std::cref(action));
}

void Runtime::copy_in(const std::shared_ptr<Field>& field, Plane plane, const std::byte* source, int component) {
  if (check_) {
    const int64_t count = field->layout().cells() * (component < 0 ? field->layout().components() : 1);
    check_->journal.add([=, this, copy = std::vector(source, source + count * size_of(field->type()))] {
      copy_in(field, plane, copy.data(), component);
    });
  }
  write(field, plane, {field.get(), Box::whole(field->layout()), component, false},
        [&] { field->copy_in(plane, source, component); });
}

void Runtime::clear_gradients() {
  if (const std::shared_ptr<Tape> last = last_tape_.lock()) last->forget_gradients();
  const ThreadCountScope threads(options_.threads != 0 ? options_.threads : threads_here());
  for (const std::shared_ptr<Field>& field : live_fields()) {
    if (field->is_array) continue;
    Field::GradientState before = field->gradient_state;
    field->clear_gradient();
    // A backward pass has noted in advance all that it will write.
    if (reversing_ != nullptr) field->gradient_state = std::move(before);
  }
}

void Runtime::require_idle() const {
  if (listener() != nullptr || forward_mode_) {
    fail<Unsupported>("{} is already open, and they cannot be nested, even in different threads",
                      forward_mode_ ? "forward mode" : "a tape");
  }
  if (!shields_.empty()) fail<Unsupported>("a tape or forward mode cannot begin under grad_replaced or no_grad");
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

std::shared_ptr<const Tape> Runtime::begin_tape(const std::shared_ptr<Field>& loss, TapeOptions options) {
  require_idle();
  if (loss) {
    if (const int64_t count = loss->layout().cells() * loss->layout().components(); count != 1) {
      fail("the loss, {}, has {} numbers but must be one, such as a field of shape ()", loss->name(), count);
    }
    loss->require_plane(Plane::Gradient);
    loss->prepare_to_change();
    if (options.clear_gradients) clear_gradients();
    if (const std::shared_ptr<Tape> last = last_tape_.lock()) last->forget_gradients();
    Scalar{}.write(loss->type(), loss->address(Plane::Primal, 0, 0));
  }
  options.muted = repetition_.muted;
  tape_ = std::make_shared<Tape>(launcher_, loss, std::move(options));
  if (loss) last_tape_ = tape_;
  chains_.emplace(warnings_);
  return tape_;
}

void Runtime::check_at_end(const GradcheckOptions& options) { check_ = std::make_unique<Check>(*this, options); }

void Runtime::warn_if_nothing_to_carry(const Tape& tape) {
  if (chains_->received_varied(tape.loss()) || std::ranges::any_of(live_fields(), has_seed) ||
      std::ranges::any_of(tape.fields(), has_seed))
    return;
  warnings_.add(fmt::format(
      "nothing on the tape computed {} from a field with a gradient, so the backward pass has no gradient to carry "
      "and all are zero. Compute the loss in a kernel inside the tape, and create its inputs with needs_grad=True.",
      tape.loss()->name()));
}

void Runtime::run_backward(Tape& tape) {
  std::set<std::shared_ptr<Field>> fields = tape.fields();
  std::ranges::copy(live_fields(), std::inserter(fields, fields.end()));
  for (const std::shared_ptr<Field>& field : tape.fields()) {
    if (!field->gradient_state.doubt.empty()) warnings_.add(std::exchange(field->gradient_state.doubt, {}));
  }
  const EarlierGradients earlier(fields, *tape.loss());
  warn_if_nothing_to_carry(tape);
  reversing_ = &tape;
  const ScopeExit finish([&] { reversing_ = nullptr; });
  tape.backward();
}

void Runtime::end_tape(bool differentiate) {
  const std::shared_ptr<Tape> tape = std::move(tape_);
  const std::unique_ptr<Check> check = std::move(check_);
  if (!tape) fail("no tape is recording");
  {
    const ScopeExit finish([&] {
      tape->release();
      chains_.reset();
    });
    for (const std::shared_ptr<Field>& field : tape->fields()) field->memory(Plane::Shadow) = {};
    if (!differentiate) return;
    run_backward(*tape);
  }
  if (check) check->journal.check(tape->loss(), check->options);
}

std::shared_ptr<DeferredTape> Runtime::defer_tape() {
  if (!tape_) fail("no tape is recording");
  chains_.reset();
  return DeferredTape::make(std::move(tape_));
}

void Runtime::reverse(DeferredTape& deferred, Adjoints& adjoints) {
  const ScopeExit finish([&, outer = std::exchange(reversing_, deferred.tape().get())] { reversing_ = outer; });
  deferred.reverse(adjoints);
}

}  // namespace pullback::runtime
