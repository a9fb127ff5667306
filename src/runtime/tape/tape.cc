#include "runtime/tape/tape.h"

#include <algorithm>
#include <ranges>

#include "core/fail.h"
#include "core/scope_exit.h"
#include "runtime/tape/late_inputs.h"

namespace pullback::runtime {
namespace {

using compiler::Access;
using compiler::Op;

// Copying this many cells costs about as much as saving one as it is written.
constexpr double kCopiesPerWatchedWrite = 16;

bool is_tracked(const Footprint& footprint, std::span<Field* const> fields) {
  return fields[footprint.buffer] != nullptr && is_tracked(*fields[footprint.buffer], footprint.plane);
}

}  // namespace

Tape::Tape(Device& device, std::shared_ptr<Field> loss, TapeOptions options)
    : device_(device), loss_(std::move(loss)), options_(std::move(options)) {
  begin_trail(Trail::Mode::Keep, options_.memory_limit.has_value());
  if (options_.memory_limit) checkpoints_.emplace(device_, options_.outer, steps_, *own_limit());
}

void Tape::begin_trail(Trail::Mode mode, bool replayable) {
  trail_.emplace(device_, options_.outer, mode, replayable, [this](const Step& step, const Stray& stray) {
    note_stray(std::get<TaskStep>(step.action), step.number, stray);
  });
}

void Tape::release() {
  if (versions_.empty()) std::ranges::transform(fields_, std::back_inserter(versions_), &Field::version);
  trail_.reset();
  drop_checkpoints();
  refusals_.clear();
  pins_.clear();
  for (Step& step : steps_) {
    if (auto* call = std::get_if<PartnerStep>(&step.action)) call->partner = nullptr;
  }
}

void Tape::let_go_of_fields() {
  if (trail_) return;
  std::map<const Field*, std::shared_ptr<Field>> outlines;
  const auto outline_of = [&](const Field& field) {
    std::shared_ptr<Field>& outline = outlines[&field];
    if (!outline) outline = field.outline();
    return outline;
  };
  std::vector<Program> programs;
  programs.reserve(members_.size());
  std::unordered_map<Program*, Program*> twins;
  for (Step& step : steps_) {
    if (auto* task = std::get_if<TaskStep>(&step.action)) {
      Program*& twin = twins[task->program];
      if (twin == nullptr) twin = &programs.emplace_back(task->program->on_outlines(outline_of));
      task->program = twin;
    } else if (auto* host = std::get_if<HostStep>(&step.action)) {
      host->field = outline_of(*host->field).get();
      host->repeat = nullptr;
    } else if (auto* recorded = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
      Operation operation{.name = (*recorded)->name, .position = (*recorded)->position};
      for (const auto& input : (*recorded)->inputs) operation.inputs.push_back(outline_of(*input));
      for (const auto& output : (*recorded)->outputs) operation.outputs.push_back(outline_of(*output));
      *recorded = std::make_shared<const Operation>(std::move(operation));
    }
    step.overwrites = {};
  }
  for (NumberStep& step : number_steps_) {
    if (step.field != nullptr) step.field = outline_of(*step.field).get();
    step.program = nullptr;
  }
  if (loss_) loss_ = outline_of(*loss_);
  outlined_programs_ = std::move(programs);
  members_.clear();
  histories_.clear();
  fields_.clear();
  for (auto& [field, outline] : outlines) fields_.insert(std::move(outline));
}

void Tape::drop_checkpoints() {
  checkpoints_.reset();
  last_outside_.clear();
  for (Step& step : steps_) step.outside.clear();
}

bool Tape::touches(Field& field, const Box& box) {
  const auto known = histories_.find(&field);
  if (known == histories_.end() || known->second.touched.empty()) return false;
  // A stray that the device has yet to tell of may have.
  if (!known->second.touched.meets(box)) device_.catch_up();
  return known->second.touched.meets(box);
}

Tape::Member& Tape::enrol(const std::shared_ptr<Program>& program) {
  const auto [entry, is_new] = members_.try_emplace(program.get());
  Member& member = entry->second;
  if (is_new) {
    member.program = program;
    for (int buffer = 0; buffer < std::ssize(program->fields()); ++buffer)
      member.histories.push_back(program->field(buffer) ? &history_of(program->field(buffer)) : nullptr);
  }
  if (has_reverse() && !member.is_differentiable) {
    // What cannot be differentiated is refused before any of the kernel runs.
    for (size_t task = 0; task < program->code().task_count(); ++task) program->code().taped(task);
    member.is_differentiable = true;
  }
  return member;
}

History& Tape::history_of(const std::shared_ptr<Field>& field) {
  const bool is_new = fields_.insert(field).second;
  if (is_new && field->has_gradient()) field->require(Plane::Gradient);
  if (is_new && field->is_resizable()) pins_.push_back(field->pin());
  return histories_[field.get()];
}

// A replay can do without the old contents of cells that it only replaces and that nothing touched before.
Need Tape::need_for(History& history, const Box& box, bool replaces) const {
  if (in_partner()) {
    const bool guarded = history.guarded_since <= partner_->number;
    return guarded && (history.needed.meets(box) || history.seen_by_partners.meets(box)) ? kByReverse : kByNobody;
  }
  if (history.needed.meets(box)) return kByReverse;
  if (is_plain() && history.seen_by_partners.meets(box)) {
    history.guarded_since = std::min(history.guarded_since, steps_.size());
    return kByReverse;
  }
  return checkpoints_ && (!replaces || history.touched.meets(box)) ? kByReplay : kByNobody;
}

void Tape::note_touch(History& history, const Box& box) const {
  history.touched.add(box);
  if (shield_ == Shield::Replaced) history.seen_by_partners.add(box);
}

void Tape::note_need(History& history, const Box& box) const {
  history.needed.add(box);
  history.guarded_since = std::min(history.guarded_since, steps_.size());
}

// `record(started)` sets `started` when it begins to change the fields; until then `run` can do that in its place.
template <class Record, class Run>
void Tape::record_or_run(const Record& record, const Run& run) {
  bool started = false;
  overwrites_.clear();
  if (in_partner()) return record(started);
  if (!std::exchange(spoilt_, true)) {
    try {
      record(started);
      respect_limit();
      spoilt_ = false;
      return;
    } catch (const LaunchesLost&) {
      throw;
    } catch (const OutOfMemory&) {
      exhausted_ = std::current_exception();
    } catch (const std::bad_alloc&) {
      exhausted_ = std::make_exception_ptr(OutOfMemory("there is no memory left for the tape"));
    }
    release();
  }
  if (!started) run();
}

void Tape::throw_if_exhausted() {
  if (!exhausted_) return;
  try {
    std::rethrow_exception(std::exchange(exhausted_, nullptr));
  } catch (const OutOfMemory& error) {
    if (options_.memory_limit) throw;
    fail<OutOfMemory>("{}; give the tape a memory_limit, and it will recompute instead of saving", error.what());
  }
}

Step& Tape::record(Launcher& launcher, Step step, const Trail::FirstRun& first) {
  if (in_partner()) {
    step.overwrites = overwrites_;
    step.number = partner_->steps.size();
    partner_->trail.play(launcher, partner_->steps.emplace_back(std::move(step)), nullptr, &first);
    return partner_->steps.back();
  }
  step.overwrites = {arena_.copy<Overwrite>(overwrites_), overwrites_.size()};
  step.launch = launches_;
  step.number = steps_.size();
  Step& recorded = steps_.emplace_back(std::move(step));
  trail_->play(launcher, recorded, checkpoints_ ? &checkpoints_->open() : nullptr, &first);
  if (const auto* host = std::get_if<HostStep>(&recorded.action); host != nullptr && checkpoints_ && !host->repeat) {
    save_outside(recorded, *host->field, host->box, options_.outer);
  }
  if (checkpoints_) checkpoints_->close(recorded);
  return recorded;
}

void Tape::save_outside(Step& step, Field& field, const Box& box, Mover* mover) {
  auto snapshot = std::make_shared<Snapshot>(mover);
  snapshot->save(field, box);
  std::shared_ptr<const Snapshot>& last = last_outside_[{&field, box}];
  if (!last || *last != *snapshot) {
    step.outside_bytes += snapshot->bytes();
    last = std::move(snapshot);
  }
  step.outside.push_back(last);
}

// The rest is for the derivatives that outer modes have of what it saves.
std::optional<size_t> Tape::own_limit() const {
  return options_.memory_limit ? std::optional(*options_.memory_limit / copies_) : std::nullopt;
}

size_t Tape::held_bytes() const {
  return (trail_is_whole_ ? trail_->bytes() : 0) + (checkpoints_ ? checkpoints_->bytes() : 0);
}

void Tape::respect_limit() {
  const size_t trail = trail_is_whole_ ? trail_->bytes() : 0;
  const size_t checkpoints = checkpoints_ ? checkpoints_->bytes() : 0;
  peak_bytes_ = std::max(peak_bytes_, trail + checkpoints);
  if (!options_.memory_limit) return;
  const size_t limit = *own_limit();
  // Checked a step ahead, so that the limit holds at all times.
  const size_t last_step = steps_.empty() ? 0 : steps_.back().trail_bytes;
  if (trail_is_whole_ && checkpoints_ && trail + checkpoints + last_step > limit - limit / 8) {
    if (checkpoints_->least_needed() > trail) {
      drop_checkpoints();
    } else {
      begin_trail(Trail::Mode::Measure, /*replayable=*/true);
      trail_is_whole_ = false;
    }
  }
  if (!trail_is_whole_) checkpoints_->require_fit();
  if (trail_is_whole_ && trail > limit) {
    fail<OutOfMemory>(
        "the tape needs more than its memory_limit of {} bytes, and checkpoints cannot help, since a few copies of the "
        "state that the steps overwrite do not fit either; raise the limit",
        *options_.memory_limit);
  }
}

void Tape::launch(Launcher& launcher, const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
                  std::byte* locals, Manner manner) {
  Member& member = enrol(program);
  KernelCode& code = program->code();
  TaskStep shared{.shield = in_partner() ? Shield::NoGradient : shield_,
                  .strayed = manner.strays,
                  .deterministic = manner.deterministic};
  if (cuts_) shared.shield = Shield::None;
  for (size_t task = 0; task < code.task_count(); ++task) {
    if (manner.prepare != nullptr) {
      (*manner.prepare)(task, locals);
      if (!std::ranges::equal(shared.parameters, parameters)) shared.parameters = {};
    }
    const Range range = code.range_of(task, parameters, *device_.space(), locals);
    if (range.iterations() == 0) continue;
    const Launch plain{.fields = program->fields(),
                       .parameters = parameters,
                       .locals = locals,
                       .range = range,
                       .strays = manner.strays,
                       .muted = manner.muted};
    const bool races = code.needs_order(task, device_, plain, in_partner() ? Scrutiny::Rewound : Scrutiny::Data);
    Member& form = races ? enrol(program->in_order(task)) : member;
    const auto record = [&](bool& started) {
      if (shared.parameters.empty()) shared.parameters = {arena_.copy(parameters), parameters.size()};
      shared.program = form.program.get();
      shared.task = task;
      shared.range = range;
      shared.locals_before = std::exchange(shared.locals, locals_.allocate<std::byte>(code.local_bytes()));
      record_task(
          launcher, form, shared,
          {.started = started, .locals = locals, .muted = manner.muted, .keep_limit = own_limit().value_or(SIZE_MAX)});
    };
    record_or_run(record, [&] { launcher.run(form.program->code().plain(task), plain); });
  }
  if (is_plain()) ++launches_;
  throw_if_exhausted();
}

void Tape::launch_cuts(Launcher& launcher, const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
                       std::byte* locals, Manner manner) {
  const ScopeExit finish([&] { cuts_ = false; });
  cuts_ = true;
  launch(launcher, program, parameters, locals, manner);
}

void Tape::record_task(Launcher& launcher, Member& member, const TaskStep& task, const Trail::FirstRun& first) {
  const std::span<Field* const> fields = member.program->fields();
  Runnable& forward = task.forward();
  if (!is_plain()) {
    task.for_each_footprint([&](Field& field, const Footprint& footprint, const Box& box) {
      if (in_partner()) return check_partner(field, box, touch_of(footprint), task.program->signature().name);
      call_state_.note(field, box, touch_of(footprint), shield_);
    });
  }
  const std::span<const Box> boxes = forward.find_boxes(task.parameters, task.range);
  plan_saving(member, task, boxes);
  Step step{.action = task};
  for (size_t i = 0; checkpoints_ && !in_partner() && i < boxes.size(); ++i) {
    const Footprint& footprint = forward.footprints()[i];
    if (fields[footprint.buffer] == nullptr || is_tracked(footprint, fields)) continue;
    Field& field = *fields[footprint.buffer];
    if (options_.outer != nullptr && footprint.writes && field.has_gradient()) {
      fail<Unsupported>(
          "a tape inside another mode cannot recompute {}, which is borrowed; write to a field, or give "
          "the tape no memory_limit",
          field.name());
    }
    save_outside(step, *field.find(footprint.plane), boxes[i], nullptr);
  }
  const Step& recorded = record(launcher, std::move(step), first);
  if (std::get<TaskStep>(recorded.action).wrote_many) member.dense_tasks.insert(task.task);
  if (in_partner()) return;

  const auto for_tracked = [&](const Runnable& runnable, std::span<const Box> found, auto note) {
    for (size_t i = 0; i < found.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (is_tracked(footprint, fields)) (this->*note)(*member.histories[footprint.buffer], found[i]);
    }
  };
  // The news of an earlier launch's stray may have come meanwhile, and left other boxes.
  for_tracked(forward, std::exchange(heard_stray_, false) ? forward.find_boxes(task.parameters, task.range) : boxes,
              &Tape::note_touch);
  if (!has_reverse()) return;
  const TapedForm& form = member.program->code().taped(task.task);
  Runnable& reverse = *form.widest_reverse;
  const std::span<const Box> reversed = reverse.find_boxes(task.parameters, task.range);
  for_tracked(reverse, reversed, &Tape::note_need);
  for (size_t i = 0; form.has_grafts && i < reversed.size(); ++i) {
    if (History* history = member.histories[reverse.footprints()[i].buffer]) note_touch(*history, reversed[i]);
  }
}

// Notes which fields a task overwrites, and what must be saved first.
void Tape::plan_saving(const Member& member, const TaskStep& task, std::span<const Box> boxes) {
  const std::span<Field* const> fields = member.program->fields();
  const std::vector<Footprint>& footprints = task.forward().footprints();
  const double writes = task.range.iterations() * task.forward().analysed().cost.writes;
  for (int i = 0; i < std::ssize(boxes); ++i) {
    const Footprint& footprint = footprints[i];
    if (!footprint.writes || !is_tracked(footprint, fields)) continue;
    History& history = *member.histories[footprint.buffer];
    const Box& box = boxes[i];
    if (!loss_) history.written.add(box);
    if (!in_partner()) history.note_write(steps_.size(), /*is_constant=*/false);
    // To the tape, a store without a reverse is like an addition: it lets the gradient through.
    const bool stores = has_reverse() && footprint.example->op == Op::Store;
    const auto is_followed = [&](const std::pair<int, int>& pair) {
      return pair.second == i && boxes[pair.first].meets(box);
    };
    const bool follows =
        stores && std::ranges::any_of(member.program->code().taped(task.task).possible_overwrites, is_followed);
    if (follows || (stores && history.touched.meets(box))) history.overwritten = true;

    const Need need = need_for(history, box, is_plain() && stores && !follows);
    const auto has_it = [&](const Overwrite& other) {
      return other.field == fields[footprint.buffer] && other.need >= need && other.box.contains(box);
    };
    if (need == kByNobody || std::ranges::any_of(overwrites_, has_it)) continue;
    const bool sparse =
        static_cast<double>(box.cells()) > kCopiesPerWatchedWrite * writes && !member.dense_tasks.contains(task.task);
    overwrites_.push_back({fields[footprint.buffer], box, need, sparse});
  }
}

void Tape::note_stray(const TaskStep& task, size_t number, const Stray& stray) {
  const Access& access = *stray.access;
  Field& field = *task.program->fields()[access.place().buffer];
  const Box cell = Box::of_cell(field.layout(), stray.cell);
  heard_stray_ = true;
  const auto refuse = [&](std::string_view where) {
    const compiler::Signature& signature = task.program->signature();
    fail<GradientError>(
        "in kernel {}, an index of {} leaves its axis and lands on an element that {}, so the result has no gradient "
        "that could be trusted; debug=True shows the index.\n{}",
        signature.name, field.name(), where, signature.positions[access.instruction->position].to_string());
  };
  if (const Access* other = task.forward().find_stray_conflict(access, cell, task.parameters, task.range)) {
    refuse(other->writes() ? "the same loop writes elsewhere" : "the same loop reads elsewhere");
  }
  if (checkpoints_ && !is_tracked(field, access.place().plane)) refuse("no checkpoint has");
  History& history = histories_.at(&field);
  if (options_.outer != nullptr && access.writes() && (checkpoints_ || history.needed.meets(cell)))
    refuse("a nested tape has not saved");
  history.overwritten = true;
  history.touched.add(cell);
  if (task.shield == Shield::Replaced) history.seen_by_partners.add(cell);
  if (task.shield != Shield::None) return;
  history.needed.add(cell);
  history.guarded_since = std::min(history.guarded_since, number + 1);
}

void Tape::run(Operation operation) {
  if (!is_plain() && operation.has_derivative())
    fail<Unsupported>("{} cannot be part of a custom gradient", operation.name);
  if (options_.outer != nullptr && operation.backward)
    fail<Unsupported>("{} has no second derivative, so it cannot be on a tape inside another mode", operation.name);
  const auto record_operation = [&](bool& started) {
    for (const auto& [field, box] : operation.constants) {
      if (in_partner()) {
        check_partner(*field, box, Touch::Reads, operation.name);
        continue;
      }
      note_touch(history_of(field), box);
      if (operation.linear) note_need(history_of(field), box);
      if (!is_plain()) call_state_.note(*field, box, Touch::Reads, shield_);
    }
    for (const std::shared_ptr<Field>& output : operation.outputs) {
      History& history = history_of(output);
      const Box box = Box::whole(output->layout());
      overwrites_.push_back({output.get(), box, need_for(history, box, /*replaces=*/true)});
      if (in_partner()) {
        check_partner(*output, box, Touch::Stores, operation.name);
        continue;
      }
      if (!is_plain()) call_state_.note(*output, box, Touch::Stores, shield_);
      history.overwritten = history.overwritten || history.touched.meets(box);
      history.touched.add(box);
      history.note_write(steps_.size(), /*is_constant=*/false);
    }
    for (const std::shared_ptr<Field>& input : operation.inputs) {
      History& history = history_of(input);
      history.touched.add(Box::whole(input->layout()));
      if (operation.backward) note_need(history, Box::whole(input->layout()));
    }
    record(device_, {.action = std::make_shared<const Operation>(operation)}, {started});
  };
  record_or_run(record_operation,
                [&] { options_.outer != nullptr ? options_.outer->operate(operation) : operation.forward(); });
  if (is_plain()) ++launches_;
  throw_if_exhausted();
}

// A cell that no kernel has touched yet is an input, and keeps its gradient. Its write is recorded only for the sake of
// checkpoints, which may hold all of a field once any of it is touched, of partners, and of numbers read before.
void Tape::write_from_host(const std::shared_ptr<Field>& field, HostStep step, const std::function<void()>& write) {
  History& history = history_of(field);
  if (step.number) record_number(step.number);
  const bool has_partner = in_partner() || shield_ == Shield::Replaced;
  const bool is_first = !has_partner && options_.host_writes_inputs && !touches(*field, step.box);
  const bool is_input = is_first && !step.number;
  if (is_input && (!checkpoints_ || history.touched.empty()) && !has_partners_ && !history.is_read_by_host)
    return write();
  const bool is_update = std::exchange(step.passes_gradient, step.passes_gradient || is_input || has_partner);
  if (!checkpoints_) step.repeat = nullptr;
  const auto record_write = [&](bool& started) {
    const int64_t cell = step.box.cells() == 1 ? step.box.span_in(field->layout()).first : kAllCells;
    if (in_partner()) {
      check_partner(*field, step.box, Touch::Stores, {});
    } else {
      if (has_partners_ && cell != kAllCells) note_need(history, step.box);
      if (is_input && !is_update && history.is_read_by_host) history.input_writes.emplace(cell, steps_.size());
      if (!is_plain()) call_state_.note(*field, step.box, Touch::Stores, shield_);
      history.note_write(steps_.size(), /*is_constant=*/!step.number);
    }
    if (!loss_ && step.number) history.written.add(step.box);
    overwrites_.push_back({field.get(), step.box, need_for(history, step.box, /*replaces=*/false)});
    history.overwritten = history.overwritten || !(step.passes_gradient || is_first);
    if (!is_input && !in_partner()) note_touch(history, step.box);
    record(device_, {.action = step}, {started, &write});
  };
  record_or_run(record_write, write);
  throw_if_exhausted();
}

void Tape::note_host_read(const std::shared_ptr<Field>& field, const Box& box) {
  if (in_partner()) return check_partner(*field, box, Touch::Reads, "Python");
  if (shield_ != Shield::Replaced) return;
  note_touch(history_of(field), box);
  call_state_.note(*field, box, Touch::Reads, shield_);
}

void Tape::check_partner(Field& field, const Box& box, Touch touch, const std::string& reader) {
  if (in_partner()) partner_->lost.check(field, box, touch, partner_->call, reader);
}

void Tape::end_shield(std::function<void()> partner, const std::string& name) {
  shield_ = Shield::None;
  const auto record_end = [&](bool& started) {
    has_partners_ = true;
    call_state_.end_call([&](Field& field, const Box& box) { note_need(histories_.at(&field), box); });
    record(device_, {.action = PartnerStep{std::move(partner), name}}, {started});
  };
  if (partner) record_or_run(record_end, [] {});
  ++launches_;
  throw_if_exhausted();
}

// What a partner writes stays, unless the tape has a use for the old contents.
void Tape::call_partner(const PartnerStep& step, size_t number, LostCells& lost) {
  Partner partner{number, step.name, lost, Trail(device_, options_.outer, Trail::Mode::Keep, /*replayable=*/false)};
  partner_ = &partner;
  const ScopeExit finish([&] {
    partner.trail.rewind_to_start();
    partner_ = nullptr;
  });
  lost.begin_partner();
  step.partner();
  device_.catch_up();
}

void Tape::throw_if_refused() const {
  for (const auto& [field, box, component, cut] : refusals_) {
    if (field == loss_ || field->space().differs(field->gradient().region(box, component), {}))
      fail<GradientError>("{}", *cut);
  }
}

std::vector<Field*> Tape::fields_with_late_inputs(const Sweep& sweep) const {
  std::vector<Field*> found;
  for (const auto& [field, history] : histories_) {
    if (options_.host_writes_inputs && history.overwritten && !history.is_computed && !history.is_read_by_host &&
        !field->is_internal() && sweep.rule_for(*field) == compiler::StoreRule::Zero)
      found.push_back(field);
  }
  return found;
}

void Tape::finish_recording() {
  const ScopeExit judge([&] { spoilt_ = spoilt_ || device_.failures() != failures_; });
  device_.catch_up();
  if (!spoilt_ && trail_is_whole_) peak_bytes_ = std::max(peak_bytes_, trail_->bytes());
}

void Tape::backward(Launcher& launcher, NumberAdjoints* numbers) {
  if (spoilt_) fail<GradientError>("something failed part of the way through on this tape, so it has no gradient");
  if (loss_) history_of(loss_).touched.add(Box::whole(loss_->layout()));
  throw_if_refused();
  NumberAdjoints own_numbers;
  StackAccount stacks(device_, own_limit(), [&] { return held_bytes(); }, peak_bytes_);
  Sweep sweep(device_, launcher, options_.outer, histories_, options_.retain_grad,
              numbers != nullptr ? *numbers : own_numbers, stacks);
  LateInputs late_inputs(steps_, fields_with_late_inputs(sweep), options_.outer);
  LostCells lost;
  if (loss_) apply(options_.outer, BulkOp::Fill, loss_->gradient(), Box::whole(loss_->layout()), nullptr, -1, 1);

  // The host's writes come before the launch that they are numbered with.
  int64_t unreported = launches_;
  const auto report_down_to = [&](int64_t launch) {
    for (; unreported >= launch; --unreported) options_.after_reversing(unreported);
  };
  std::span<const NumberStep> pending = number_steps();
  const auto reverse_numbers = [&](size_t position) {
    for (; !pending.empty() && pending.back().position >= position; pending = pending.first(pending.size() - 1))
      sweep.reverse(pending.back());
  };
  const auto reverse = [&](const Step& step) {
    reverse_numbers(step.number + 1);
    if (options_.after_reversing) report_down_to(step.launch + (std::holds_alternative<HostStep>(step.action) ? 0 : 1));
    if (const auto* host = std::get_if<HostStep>(&step.action); host != nullptr && !host->passes_gradient)
      late_inputs.note(*host, step.number);
    sweep.reverse(step);
    if (const auto* call = std::get_if<PartnerStep>(&step.action)) call_partner(*call, step.number, lost);
    if (has_partners_) lost.pass(step);
  };
  if (trail_is_whole_) {
    const ScopeExit put_back([&] { trail_->return_to_end(); });
    for (const Step& step : std::views::reverse(steps_)) {
      trail_->rewind_to(step);
      reverse(step);
    }
  } else {
    checkpoints_->sweep(launcher, reverse, /*may_recur=*/!loss_);
    peak_bytes_ = std::max(peak_bytes_, checkpoints_->peak_bytes());
  }
  reverse_numbers(0);
  if (options_.after_reversing) report_down_to(0);
  sweep.finish();
  late_inputs.finish();
  if (options_.outer != nullptr) options_.outer->check();
  device_.catch_up();
  has_gradients_ = true;
}

}  // namespace pullback::runtime
