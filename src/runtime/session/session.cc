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
#include "runtime/launch/timed_device.h"
#include "runtime/programs/hand_reverse.h"
#include "runtime/programs/reserver.h"
#include "runtime/session/direct_mode.h"
#include "runtime/session/tape_mode.h"
#include "runtime/tape/seeds.h"

namespace pullback::runtime {
namespace {

// The multiplier spreads consecutive seeds apart, so that their launches share no key. Kernels hash it further.
uint64_t random_key(uint64_t seed, uint64_t launch) { return seed * 0x9E3779B97F4A7C15 + launch; }

std::unique_ptr<Device> make_device(const Options& options, Warnings& warnings) {
  auto device = (options.device == DeviceKind::Cuda ? make_gpu_device : make_cpu_device)(options, warnings);
  if (options.debug) device = make_debug_device(std::move(device));
  return options.profile ? make_timed_device(std::move(device), options) : std::move(device);
}

// Whether it has a reverse that could do anything.
bool has_gradients(const KernelCode& code) {
  return std::ranges::any_of(code.written_buffers(),
                             [&](int buffer) { return code.signature().buffers[buffer].has_gradient; });
}

// The seeds that a kernel's reverse meets belong to it, and not to the open tape.
class SeedUser final : public Launcher {
 public:
  explicit SeedUser(Launcher& below) : below_(below) {}

  void run(Runnable& runnable, const Launch& launch) override {
    if (launch.range.iterations() == 0) return;
    const std::span<const Box> boxes = runnable.find_boxes(launch.parameters, launch.range);
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (footprint.plane != Plane::Gradient) continue;
      launch.fields[footprint.buffer]->gradient_state.use_seeds(boxes[i]);
      launch.fields[footprint.buffer]->gradient_state.computed.add(boxes[i]);
    }
    below_.run(runnable, launch);
  }

 private:
  Launcher& below_;
};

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

std::shared_ptr<KernelCode> Session::compile(compiler::Kernel kernel, compiler::DemandMarks marks) {
  kernel.signature.index_checks = options_.index_checks();
  // Only the portable form of a block-level loop is surveyed for the pages that it needs.
  const bool has_native_blocks = options_.device == DeviceKind::Cuda && marks.by_message.empty();
  lower(kernel, options_.max_branch_depth.value_or(compiler::kMaxBranchDepth), has_native_blocks);
  std::shared_ptr<Reserver> reserver;
  if (!marks.by_message.empty())
    reserver = std::make_shared<Reserver>(device_->backend(), compiler::Demands(kernel, std::move(marks)));
  auto code = std::make_shared<KernelCode>(device_->backend(), std::move(kernel),
                                           options_.debug ? OnRace::Raise : OnRace::RunInOrder);
  code->reserver = std::move(reserver);
  return code;
}

std::shared_ptr<Program> Session::make_program(compiler::Kernel kernel, std::vector<std::shared_ptr<Field>> fields) {
  return std::make_shared<Program>(compile(std::move(kernel)), std::move(fields));
}

void Session::set_repetition(Repetition repetition) {
  repetition_ = repetition;
  options_.deterministic = repetition.deterministic;
}

// Null if no mode could tell the difference, as for a kernel that seeds a tape with constants.
std::shared_ptr<Program> Session::with_derivatives_as_state(const Program& program) {
  KernelCode& code = program.code();
  Derivatives& derivatives = nesting_.derivatives;
  const auto matters = [&](compiler::FlatPlane used) {
    Field& field = *program.fields()[used.buffer];
    if (is_nested()) return true;
    if (used.plane == Plane::Dual && derivatives.forward_modes() != 0 && derivatives.shown_duals() == 0) return false;
    return find_state(field, used.plane) != nullptr || (code.varies_planes() && !field.is_external());
  };
  if (levels_.empty() || std::ranges::none_of(code.used_planes(), matters)) return nullptr;
  return nesting_.bind(code.flat(/*exposes_locals=*/false), program.fields(), derivatives.shown_duals());
}

// Gives the form of the program that takes the numbers' derivatives.
const std::shared_ptr<Program>& Session::prepare_numbers(const std::shared_ptr<Program>& program,
                                                         CallNumbers& numbers) {
  for (NumberArgument& argument : numbers.arguments) argument.number = unhold(argument.number);
  if (!tracks()) return program;  // NOLINT(bugprone-return-const-ref-from-parameter): it outlives the launch.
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

void Session::pass_down(const KernelCall& call, const Program& given) {
  for (const int buffer : call.program->code().written_buffers()) call.program->fields()[buffer]->prepare_to_change();
  KernelCall told = call;
  told.manner.deterministic = options_.deterministic;
  try {
    modes_.top().launch(told);
  } catch (...) {
    note_seeds(given, call.locals);
    throw;
  }
  note_seeds(given, call.locals);
}

// These two give the launch's locals.
std::byte* Session::launch_alone(const std::shared_ptr<Program>& program, const Program& given, CallNumbers* numbers) {
  const std::shared_ptr<Program>& form = numbers != nullptr ? prepare_numbers(program, *numbers) : program;
  // The locals, and then their derivatives.
  MemorySpace& space = *device_->space();
  const size_t bytes = form->code().local_bytes();
  if (locals_.size < 2 * bytes) locals_ = space.allocate(2 * bytes, MemorySpace::Contents::Unset);
  space.clear(locals_.data(), 2 * bytes);
  pass_down({form, parameters_, locals_.data(), locals_.data() + bytes, manner(), numbers}, given);
  if (numbers == nullptr) return locals_.data();
  for (NumberPointer& result : numbers->results) {
    // After those of the arguments.
    result->serial = Number::next_serial();
    if (!result->carries && !result->cut) result = nullptr;
  }
  observers_.tell(&Observer::on_numbers, *numbers);
  return locals_.data();
}

std::byte* Session::launch_nested(const Program& program, const Program& given, CallNumbers* numbers) {
  const Exposed exposed = expose(program, numbers);
  begin_locals(exposed);
  const std::shared_ptr<Program> form = nesting_.workshop.bind(exposed.code, exposed.fields);
  std::byte* const locals = exposed.locals->memory.data();
  pass_down({.program = form, .parameters = parameters_, .locals = locals, .manner = manner()}, given);
  for (const int buffer : numbers != nullptr ? form->signature().results : std::vector<int>()) {
    const std::shared_ptr<Field>& local = form->field(buffer);
    numbers->results.push_back(hold(local, 0, 0, local->read(0, 0).as_double(local->type())));
  }
  return locals;
}

Session::Exposed Session::expose(const Program& program, const CallNumbers* numbers) {
  Exposed launch{.fields = {program.fields().begin(), program.fields().end()}};
  std::vector<int> parameters;
  if (numbers != nullptr) launch.arguments = numbers->arguments;
  for (NumberArgument& argument : launch.arguments) {
    argument.buffer = static_cast<int>(launch.fields.size());
    launch.fields.emplace_back();
    parameters.push_back(argument.parameter);
  }
  launch.code = parameters.empty() ? program.code().shared_from_this() : program.code().tracking(parameters);
  launch.locals = &nesting_.workshop.locals_of(*launch.code);
  for (size_t buffer = 0; buffer < launch.fields.size(); ++buffer) {
    if (launch.fields[buffer] == nullptr) launch.fields[buffer] = launch.locals->by_buffer[buffer].get();
  }
  return launch;
}

void Session::begin_locals(const Exposed& launch) {
  for (int buffer = 0; buffer < std::ssize(launch.fields); ++buffer) {
    const std::shared_ptr<Field>& local = launch.locals->by_buffer[buffer];
    if (!local) continue;
    const auto argument = std::ranges::find(launch.arguments, buffer, &NumberArgument::buffer);
    const bool is_argument = argument != launch.arguments.end();
    const Scalar value = is_argument ? parameters_[argument->parameter] : Scalar{};
    store_nested({.field = local,
                  .plane = Plane::Primal,
                  .cell = 0,
                  .component = 0,
                  .values = {&value, 1},
                  .number = is_argument ? argument->number : nullptr,
                  .is_literal = true});
  }
}

bool Session::deactivation_clears(const Field& field) const {
  const Field::GradientState& state = field.gradient_state;
  if (!field.has_gradient() || (state.computed.empty() && state.seeds.empty())) return false;
  return levels_.empty() || state.is_inner || modes_.find<BackwardMode>() != nullptr;
}

Preparation Session::preparation_for(const Program& program, compiler::Demands::Purpose purpose) {
  if (!program.code().reserver) return nullptr;
  // A reverse by hand reserves for all its tasks before any of them writes.
  const bool may_collect = may_free_pages() && purpose != compiler::Demands::Purpose::Reverse;
  return [this, &program, purpose, may_collect](size_t task, std::byte* locals) {
    program.code().reserver->reserve({*device_, program, parameters_, purpose, may_collect}, task, locals);
  };
}

std::vector<Scalar> Session::launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments,
                                    CallNumbers* numbers) {
  const KernelCode& code = program->code();
  if (!code.reserver && code.deactivated_buffers().empty()) return launch_form(program, arguments, numbers);
  if (interceptor_ != nullptr && code.reserver)
    interceptor_->refuse("may activate or differentiate a sparse field in kernel " + code.signature().name);
  bool clears = false;
  for (const int buffer : code.deactivated_buffers()) {
    if (!deactivation_clears(*program->field(buffer))) continue;
    program->field(buffer)->clear_inactive_gradients();
    clears = true;
  }
  using enum compiler::Demands::Purpose;
  const Preparation preparation = preparation_for(*program, tracks() ? Record : Run);
  preparation_ = preparation ? &preparation : nullptr;
  const ScopeExit finish([&] { preparation_ = nullptr; });
  return launch_form(clears ? program->clearing() : program, arguments, numbers);
}

std::vector<Scalar> Session::launch_form(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments,
                                         CallNumbers* numbers) {
  // For the copies that a mode makes.
  std::optional<ThreadCountScope> threads;
  if (options_.threads != 0) threads.emplace(options_.threads);
  const compiler::Signature& signature = program->signature();
  program->bind(arguments, random_key(options_.random_seed, repetition_.draws), parameters_);
  if (signature.seed_parameter >= 0) {
    ++repetition_.draws;
    if (KernelCode& code = program->code(); has_gradients(code))
      code.hand_reverse().draws.note(program->fields(), arguments, parameters_[signature.seed_parameter].bits);
  }
  if (interceptor_ != nullptr && interceptor_->launch(program, parameters_, numbers != nullptr)) return {};
  observers_.tell(&Observer::on_launch, program, arguments, modes_.top().takes_steps());
  settle();
  if (numbers != nullptr)
    std::erase_if(numbers->arguments, [&](const NumberArgument& each) { return each.number->region != region_; });
  const std::shared_ptr<Program> flat =
      program->code().used_planes().empty() ? nullptr : with_derivatives_as_state(*program);
  for (const size_t task : program->code().seeding_tasks()) {
    if (modes_.find<BackwardMode>() == nullptr) note_mixed_seeds(*program, task, parameters_);
  }
  const std::shared_ptr<Program>& form = flat ? flat : program;
  std::byte* const locals =
      is_nested() ? launch_nested(*form, *program, numbers) : launch_alone(form, *program, numbers);
  if (flat && nesting_.derivatives.hides_any()) note_gradient_reads(*program, locals);

  std::vector<Scalar> results;
  if (signature.results.empty()) return results;
  MemorySpace& space = *device_->space();
  std::vector<std::byte> copy(space.is_host ? 0 : program->code().local_bytes());
  if (!space.is_host) space.download({locals, Type::U8, std::ssize(copy)}, copy.data());
  const std::byte* image = space.is_host ? locals : copy.data();
  results.reserve(signature.results.size());
  for (const int buffer : signature.results)
    results.push_back(Scalar::read(signature.buffers[buffer].type, &image[buffer * sizeof(Scalar)]));
  observers_.tell(&Observer::on_results, results);
  return results;
}

void Session::note_gradient_reads(const Program& program, std::byte* locals) {
  const auto reads_gradient = [](const Footprint& footprint) {
    return footprint.plane == Plane::Gradient && footprint.example->op == compiler::Op::Load;
  };
  for (size_t task = 0; task < program.code().task_count(); ++task) {
    Runnable& runnable = program.code().plain(task);
    if (std::ranges::none_of(runnable.footprints(), reads_gradient)) continue;
    const Range range = program.code().range_of(task, parameters_, *device_->space(), locals);
    if (range.iterations() == 0) continue;
    const std::span<const Box> boxes = runnable.find_boxes(parameters_, range);
    for (size_t i = 0; i < boxes.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (reads_gradient(footprint)) nesting_.derivatives.note_read(*program.fields()[footprint.buffer], boxes[i]);
    }
  }
}

// After a launch, since its ranges may depend on its locals.
void Session::note_seeds(const Program& program, std::byte* locals) {
  for (const size_t task : program.code().seeding_tasks()) {
    Runnable& runnable = program.code().plain(task);
    const Range range = program.code().range_of(task, parameters_, *device_->space(), locals);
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

void Session::launch_reverse(const Program& program, std::span<const Scalar> arguments, CallNumbers* numbers) {
  if (interceptor_ != nullptr) interceptor_->refuse("calls " + program.signature().name + ".grad()");
  const bool draws = program.signature().seed_parameter >= 0 && has_gradients(program.code());
  const std::optional<uint64_t> key =
      draws ? program.code().hand_reverse().draws.take(program.fields(), arguments) : uint64_t{0};
  program.bind(arguments, key.value_or(0), parameters_);
  // Scratch has no gradient until one is needed.
  program.require(Plane::Gradient);
  observers_.tell(&Observer::on_hand_reverse, program);
  const Preparation preparation = preparation_for(program, compiler::Demands::Purpose::Reverse);
  const auto note_all = [&] {
    for (Field* field : program.fields()) {
      if (field != nullptr && field->has_gradient())
        modes_.top().note_gradient(*field, Box::whole(field->layout()), GradientOrigin::Computed);
    }
  };
  if (levels_.empty()) {
    // The pools of sparse fields may grow.
    const ScopeExit finish(note_all);
    return program.code().hand_reverse().run(
        {*device_, modes_.top(), program.fields(), parameters_, preparation, !key});
  }

  for (const Field* field : program.fields()) {
    if (field == nullptr || !field->is_external() || !field->has_gradient() || !tracks()) continue;
    fail<Unsupported>(
        "{0}.grad() would leave a gradient in {1}.grad, where the open tape or forward mode could not follow it. Copy "
        "{1} into a field first, or make the call a constant with no_grad",
        program.signature().name, field->name());
  }
  observers_.tell(&Observer::on_nest);
  settle();
  if (numbers != nullptr)
    std::erase_if(numbers->arguments, [&](const NumberArgument& each) { return each.number->region != region_; });
  const Exposed exposed = expose(program, numbers);
  for (Field* field : exposed.fields) {
    if (field->has_gradient()) nesting_.derivatives.inner_gradient(*field, /*by_hand=*/true);
  }
  if (!nesting_.derivatives.has_tape()) note_all();
  Lifter lifter(nesting_, modes_.top(), -1);
  const auto reset = [&] {
    begin_locals(exposed);
    for (const std::shared_ptr<Field>& local : exposed.locals->by_buffer) {
      if (local && local->has_gradient()) apply(&lifter, BulkOp::Fill, local->gradient(), {}, nullptr);
    }
  };
  SeedUser launcher(lifter);
  const HandReverse::InModes in_modes{lifter, exposed.locals->memory.data(), reset};
  exposed.code->hand_reverse().run({*device_, launcher, exposed.fields, parameters_, preparation, !key, &in_modes});
  lifter.check();
}

void Session::run(Operation operation) {
  if (interceptor_ != nullptr) interceptor_->refuse("calls " + operation.name);
  observers_.tell(&Observer::on_operation, operation);
  settle();
  for (const std::shared_ptr<Field>& output : operation.outputs) output->prepare_to_change();
  modes_.top().operate(std::move(operation));
}

int Session::thread_limit() const { return options_.threads != 0 ? options_.threads : threads_here(); }

}  // namespace pullback::runtime
