#include "runtime/session/session.h"

#include <algorithm>

#include "compiler/lower.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/scope_exit.h"
#include "pullback/threads.h"
#include "runtime/launch/cpu/cpu_device.h"
#include "runtime/launch/debug_device.h"
#include "runtime/launch/gpu/gpu_device.h"
#include "runtime/session/custom_call_mode.h"
#include "runtime/session/direct_mode.h"
#include "runtime/session/forward_mode.h"
#include "runtime/session/tape_mode.h"
#include "runtime/tape/seeds.h"

namespace pullback::runtime {
namespace {

// The multiplier spreads consecutive seeds apart, so that their launches share no key. Kernels hash it further.
uint64_t random_key(uint64_t seed, uint64_t launch) { return seed * 0x9E3779B97F4A7C15 + launch; }

std::unique_ptr<Device> make_device(const Options& options, Warnings& warnings) {
  auto device = (options.device == DeviceKind::Cuda ? make_gpu_device : make_cpu_device)(options, warnings);
  return options.debug ? make_debug_device(std::move(device)) : std::move(device);
}

}  // namespace

Session::Session(const Options& options)
    : options_(options),
      device_(make_device(options_, warnings_)),
      modes_(std::make_unique<DirectMode>(*device_)),
      repetition_{.deterministic = options.deterministic} {
  // A bad PULLBACK_THREADS should show now, not part of the way through a launch.
  thread_count();
}

std::shared_ptr<Field> Session::make_field(std::string name, Type type, compiler::Layout layout) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.axes()[axis].extent == 0) fail("axis {} of {} has length 0; each must be at least 1", axis, name);
  }
  auto field = std::make_shared<Field>(std::move(name), type, std::move(layout), device_->space());
  if (fields_.size() == fields_.capacity()) fields_.reserve(2 * live_fields().size());
  fields_.push_back(field);
  return field;
}

std::vector<std::shared_ptr<Field>> Session::live_fields() {
  std::erase_if(fields_, [](const std::weak_ptr<Field>& field) { return field.expired(); });
  return {fields_.begin(), fields_.end()};
}

std::shared_ptr<KernelCode> Session::compile(compiler::Kernel kernel) {
  kernel.signature.index_checks = options_.index_checks();
  lower(kernel, options_.max_branch_depth.value_or(compiler::kMaxBranchDepth));
  return std::make_shared<KernelCode>(device_->backend(), std::move(kernel),
                                      options_.debug ? OnRace::Raise : OnRace::RunInOrder);
}

std::shared_ptr<Program> Session::make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields) {
  return std::make_shared<Program>(compile(std::move(kernel)), std::move(fields));
}

void Session::set_repetition(Repetition repetition) {
  repetition_ = repetition;
  options_.deterministic = repetition.deterministic;
}

// Gives the form of the program that takes the numbers' derivatives.
const std::shared_ptr<Program>& Session::prepare_numbers(const std::shared_ptr<Program>& program,
                                                         CallNumbers& numbers) {
  std::erase_if(numbers.arguments, [&](const NumberArgument& each) { return each.number->region != region_; });
  if (!tracks()) return program;
  std::vector<int> carrying;
  for (NumberArgument& argument : numbers.arguments) {
    if (!argument.number->carries) continue;
    argument.buffer = static_cast<int>(program->fields().size() + carrying.size());
    carrying.push_back(argument.parameter);
  }
  const std::shared_ptr<Program>& form = carrying.empty() ? program : program->tracking(carrying);
  for (const int buffer : form->signature().results) {
    Number& result = *numbers.results.emplace_back(std::make_shared<Number>());
    result.region = region_;
    result.carries = form->signature().buffers[buffer].has_gradient;
  }
  return form;
}

std::vector<Scalar> Session::launch(const std::shared_ptr<Program>& given, std::span<const Scalar> arguments,
                                    CallNumbers* numbers) {
  const std::shared_ptr<Program>& program = numbers != nullptr ? prepare_numbers(given, *numbers) : given;
  const compiler::Signature& signature = program->signature();
  program->bind(arguments, random_key(options_.random_seed, repetition_.draws), parameters_);
  if (signature.seed_parameter >= 0) ++repetition_.draws;
  observers_.tell(&Observer::on_launch, given, arguments, modes_.top().takes_steps());
  for (const int buffer : program->code().written_buffers()) program->fields()[buffer]->prepare_to_change();

  for (const size_t task : program->code().seeding_tasks()) {
    if (modes_.find<BackwardMode>() == nullptr) note_mixed_seeds(*program, task, parameters_);
  }

  // The locals, and then their derivatives.
  MemorySpace& space = *device_->space();
  const size_t bytes = program->code().local_bytes();
  if (locals_.size < 2 * bytes) locals_ = space.allocate(2 * bytes, MemorySpace::Contents::Unset);
  space.clear(locals_.data(), 2 * bytes);
  try {
    modes_.top().launch({program, parameters_, locals_.data(), locals_.data() + bytes, repetition_.muted, numbers});
  } catch (...) {
    note_seeds(*program);
    throw;
  }
  note_seeds(*program);
  if (numbers != nullptr) {
    for (NumberPointer& result : numbers->results) {
      // After those of the arguments.
      result->serial = Number::next_serial();
      if (!result->carries && !result->cut) result = nullptr;
    }
    observers_.tell(&Observer::on_numbers, *numbers);
  }

  std::vector<Scalar> results;
  if (signature.results.empty()) return results;
  std::vector<std::byte> copy(space.is_host ? 0 : bytes);
  if (!space.is_host) space.download({locals_.data(), Type::U8, static_cast<int64_t>(bytes)}, copy.data());
  const std::byte* image = space.is_host ? locals_.data() : copy.data();
  results.reserve(signature.results.size());
  for (const int buffer : signature.results)
    results.push_back(Scalar::read(signature.buffers[buffer].type, &image[buffer * sizeof(Scalar)]));
  return results;
}

// After a launch, since its ranges may depend on its locals.
void Session::note_seeds(const Program& program) {
  for (const size_t task : program.code().seeding_tasks()) {
    Runnable& runnable = program.code().plain(task);
    const Range range = program.code().range_of(task, parameters_, *device_->space(), locals_.data());
    if (range.iterations() == 0) continue;
    if (modes_.find<BackwardMode>() == nullptr) device_->catch_up();
    const std::span<const Box> boxes = runnable.find_boxes(parameters_, range);
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (!footprint.writes || footprint.plane != Plane::Gradient) continue;
      Field& field = *program.fields()[footprint.buffer];
      // A task that is known to stray may have written anywhere.
      modes_.top().note_gradient(field, runnable.has_strayed ? Box::whole(field.layout()) : boxes[i],
                                 GradientOrigin::Seed);
    }
  }
}

void Session::launch_reverse(const Program& program, std::span<const Scalar> arguments) {
  program.bind(arguments, random_key(options_.random_seed, 0), parameters_);
  HandReverse& reverse = program.code().hand_reverse();
  observers_.tell(&Observer::on_hand_reverse, program);
  for (Field* field : program.fields()) {
    if (field != nullptr && field->has_gradient())
      modes_.top().note_gradient(*field, Box::whole(field->layout()), GradientOrigin::ByHand);
  }
  reverse.run(*device_, modes_.top(), program.fields(), parameters_);
  if (!tracks()) return;
  const Cut cut = std::make_shared<const std::string>(fmt::format(
      "the loss depends on a gradient that {0}.grad() worked out inside the tape or forward mode. That needs "
      "second derivatives, which are not supported; to use it as a constant, call {0}.grad() in a function "
      "that is marked ti.ad.no_grad.",
      program.signature().name));
  for (int buffer = 0; buffer < std::ssize(program.fields()); ++buffer) {
    const std::shared_ptr<Field>& field = program.field(buffer);
    if (field && field->has_gradient()) cuts_.set(field, Plane::Gradient, Box::whole(field->layout()), -1, cut);
  }
}

void Session::run(Operation operation) {
  observers_.tell(&Observer::on_operation, operation);
  for (const std::shared_ptr<Field>& output : operation.outputs) output->prepare_to_change();
  modes_.top().operate(std::move(operation));
}

int64_t Session::locate(const Field& field, std::span<const int64_t> indices) const {
  return field.locate(indices, options_.checks_indices());
}

Scalar Session::read(const std::shared_ptr<Field>& field, Plane plane, int64_t cell, int component,
                     NumberPointer* number) {
  if (plane != Plane::Primal) field->require(plane);
  const HostRead read{field, plane, cell, component};
  if (plane == Plane::Gradient) field->gradient_state.read.add(read.box());
  const Scalar value = modes_.top().read(read);
  if (modes_.is_bare()) return value;
  if (!spare_) spare_ = std::make_shared<Number>();
  modes_.top().track(read, *spare_);
  if (!spare_->carries && !spare_->cut) return value;
  NumberPointer tracked = std::move(spare_);
  tracked->region = region_;
  tracked->serial = Number::next_serial();
  observers_.tell(&Observer::on_track, read, tracked);
  if (number != nullptr) *number = std::move(tracked);
  return value;
}

bool Session::note_copy(const std::shared_ptr<Field>& field, Plane plane, int component) {
  if (plane == Plane::Gradient) field->gradient_state.read.add(Box::whole(field->layout()));
  Number all;
  modes_.top().track({field, plane, kAllCells, component}, all);
  return all.carries || all.cut;
}

NumberPointer Session::cut_number(std::string reason) const {
  auto number = std::make_shared<Number>();
  number->region = region_;
  number->cut = std::make_shared<const std::string>(std::move(reason));
  return number;
}

int Session::thread_limit() const { return options_.threads != 0 ? options_.threads : threads_here(); }

void Session::write(const HostWrite& write) {
  if (write.plane != Plane::Primal) write.field->require(write.plane);
  observers_.tell(&Observer::on_write, write);
  if (write.plane == Plane::Primal) write.field->prepare_to_change();
  if (write.plane == Plane::Gradient && modes_.find<BackwardMode>() == nullptr) {
    const bool replaces = write.is_literal || !write.field->gradient_state.read.meets(write.box());
    note_mixed_seeds(*write.field, write.box(), replaces, [&] {
      return "the host, which had read it" + (write.position != nullptr ? ":\n" + write.position->to_string() : ".");
    });
  }
  modes_.top().write(write);
  if (write.plane == Plane::Gradient) modes_.top().note_gradient(*write.field, write.box(), GradientOrigin::Seed);
}

void Session::fill(const HostWrite& write) {
  const int wanted = write.component < 0 ? write.field->layout().components() : 1;
  if (std::cmp_not_equal(write.values.size(), wanted))
    fail("an element of {} has {} components but the value has {}", write.field->name(), wanted, write.values.size());
  const ThreadCountScope threads(thread_limit());
  this->write(write);
}

void Session::forget_last_tape() {
  if (const std::shared_ptr<Tape> last = last_tape_.lock()) last->forget_gradients();
}

void Session::clear_gradients() {
  forget_last_tape();
  const ThreadCountScope threads(thread_limit());
  const bool is_reversing = modes_.find<BackwardMode>() != nullptr;
  for (const std::shared_ptr<Field>& field : live_fields()) {
    Field::GradientState before = field->gradient_state;
    field->clear_gradient();
    // A backward pass has noted in advance all that it will write.
    if (is_reversing) field->gradient_state = std::move(before);
  }
}

void Session::begin_custom_call(CustomCall call) {
  if (modes_.top().takes_steps()) observers_.tell(&Observer::on_call, call);
  modes_.top().begin_call(call);
  modes_.push<CustomCallMode>(std::move(call));
}

void Session::end_custom_call(bool succeeded) {
  const auto* running = modes_.find<CustomCallMode>();
  if (running == nullptr) fail<InternalError>("no custom call is running");
  const std::unique_ptr<Mode> ended = modes_.remove(*running);
  if (running->below().takes_steps()) observers_.tell(&Observer::on_return);
  running->below().end_call(running->call(), succeeded);
}

bool Session::in_custom_call() const { return modes_.find<CustomCallMode>() != nullptr; }

void Session::require_idle() const {
  const bool in_forward_mode = modes_.find<ForwardMode>() != nullptr;
  if (in_forward_mode || modes_.find<TapeMode>() != nullptr || modes_.find<BackwardMode>() != nullptr) {
    fail<Unsupported>("{} is already open, and they cannot be nested, even in different threads",
                      in_forward_mode ? "forward mode" : "a tape");
  }
  if (in_custom_call()) fail<Unsupported>("a tape or forward mode cannot begin under grad_replaced or no_grad");
}

void Session::open_region() {
  modes_.push<CutMode>(cuts_, *device_->space());
  if (region_ != 0) return;
  region_ = Number::next_serial();
  observers_.tell(&Observer::on_open);
}

void Session::close_region() {
  if (std::exchange(region_, 0) == 0) return;
  cuts_.clear();
  observers_.tell(&Observer::on_close);
}

void Session::begin_forward_mode(const Field* parameter, bool clear_duals) {
  require_idle();
  const ThreadCountScope threads(thread_limit());
  for (const std::shared_ptr<Field>& field : live_fields()) {
    if (const Field* dual = field->find(Plane::Dual); dual != nullptr && clear_duals) dual->space().fill(dual->whole());
  }
  modes_.push<ForwardMode>(parameter, observers_, *device_->space());
  open_region();
}

void Session::end_forward_mode(std::span<const std::shared_ptr<Field>> results) {
  const auto* mode = modes_.find<ForwardMode>();
  if (mode == nullptr) return;
  modes_.remove(*modes_.find<CutMode>());
  modes_.remove(*mode);
  const ScopeExit finish([&] { close_region(); });
  for (const std::shared_ptr<Field>& result : results) {
    if (const Cut cut = cuts_.find(*result, Plane::Primal, Box::whole(result->layout())))
      fail<GradientError>("{}", *cut);
  }
}

std::shared_ptr<const Tape> Session::begin_tape(const std::shared_ptr<Field>& loss, TapeOptions options) {
  require_idle();
  if (loss) {
    close_region();
    if (const int64_t count = loss->layout().cells() * loss->layout().components(); count != 1) {
      fail("the loss, {}, has {} numbers but must be one, such as a field of shape ()", loss->name(), count);
    }
    loss->require(Plane::Gradient);
    loss->prepare_to_change();
    if (options.clear_gradients) clear_gradients();
    forget_last_tape();
    loss->write(0, 0, {});
  }
  options.muted = repetition_.muted;
  auto tape = std::make_shared<Tape>(*device_, loss, std::move(options));
  if (loss) last_tape_ = tape;
  modes_.push<TapeMode>(tape, observers_);
  open_region();
  return tape;
}

std::shared_ptr<Tape> Session::close_tape() {
  const auto* mode = modes_.find<TapeMode>();
  if (mode == nullptr) fail("no tape is recording");
  std::shared_ptr<Tape> tape = mode->tape();
  modes_.remove(*modes_.find<CutMode>());
  modes_.remove(*mode);
  cuts_.for_each([&](const std::shared_ptr<Field>& field, const Box& box, int component, const Cut& cut) {
    if (field->has_gradient() && tape->fields().contains(field)) tape->refuse_gradient(field, box, component, cut);
  });
  return tape;
}

template <class Pass>
void Session::run_backward(Tape& tape, const Pass& pass) {
  const ThreadCountScope threads(thread_limit());
  const Mode& mode = modes_.push<BackwardMode>(tape);
  const ScopeExit finish([&] { modes_.remove(mode); });
  try {
    pass(mode.below());
  } catch (...) {
    // An error of a launch that is still under way came first, and must not be left for the next call.
    device_->catch_up();
    throw;
  }
}

void Session::end_tape(bool differentiate) {
  const std::shared_ptr<Tape> tape = close_tape();
  const ScopeExit finish([&] {
    tape->release();
    close_region();
  });
  for (const std::shared_ptr<Field>& field : tape->fields()) field->drop_shadow();
  if (!differentiate) return device_->catch_up();
  tape->finish_recording();
  std::set<std::shared_ptr<Field>> fields = tape->fields();
  std::ranges::copy(live_fields(), std::inserter(fields, fields.end()));
  refuse_mixed_seeds(*tape);
  {
    const EarlierGradients earlier(fields, *tape->loss());
    observers_.tell(&Observer::on_backward, *tape);
    run_backward(*tape, [&](Launcher& below) { tape->backward(below); });
  }
  device_->wait();
}

std::shared_ptr<DeferredTape> Session::defer_tape() {
  std::shared_ptr<Tape> tape = close_tape();
  tape->finish_recording();
  return DeferredTape::make(std::move(tape));
}

void Session::reverse(DeferredTape& deferred, Adjoints& adjoints, NumberAdjoints* numbers) {
  run_backward(*deferred.tape(), [&](Launcher& below) { deferred.reverse(below, adjoints, numbers); });
}

}  // namespace pullback::runtime
