#include "tape/tape.h"

#include <algorithm>
#include <ranges>

#include "core/fail.h"
#include "core/scope_exit.h"

namespace pullback::tape {
namespace {

using compiler::Access;
using compiler::Op;

// Copying this many cells costs about as much as saving one as it is written.
constexpr double kCopiesPerWatchedWrite = 16;

// Whether the tape answers for a footprint's contents. It never undoes gradients or borrowed memory.
bool is_tracked(const Footprint& footprint, std::span<Field* const> fields) {
  const Field* field = fields[footprint.buffer];
  return field != nullptr && footprint.plane == Plane::Primal && !field->buffer().is_borrowed;
}

}  // namespace

Tape::Tape(Launcher& launcher, Warnings& warnings, std::shared_ptr<Field> loss, TapeOptions options)
    : launcher_(launcher), warnings_(warnings), loss_(std::move(loss)), options_(std::move(options)) {
  trail_.emplace(launcher_, Trail::Mode::Keep, options_.memory_limit.has_value());
  if (options_.memory_limit) checkpoints_.emplace(launcher_, steps_, *options_.memory_limit);
}

void Tape::release() {
  trail_.reset();
  checkpoints_.reset();
  for (Step& step : steps_) step.outside.reset();
}

Tape::Member& Tape::enrol(const std::shared_ptr<Program>& program) {
  if (const auto known = members_.find(program.get()); known != members_.end()) return known->second;
  // What cannot be differentiated is refused before any of the kernel runs.
  KernelCode& code = program->code();
  for (size_t task = 0; task < code.task_count(); ++task) code.taped(task);
  Member member{.program = program};
  for (Field* field : program->fields()) member.histories.push_back(field != nullptr ? &histories_[field] : nullptr);
  if (const std::optional<int32_t> position = code.varied_result_position()) {
    warnings_.add(fmt::format(
        "kernel {} returns a value that depends on fields with gradients. To its caller that is a plain number, so no "
        "gradient flows back through it; write it to a field if the loss depends on it.\n{}",
        code.signature().name, code.signature().positions[*position].to_string()));
  }
  return members_.emplace(program.get(), std::move(member)).first->second;
}

History& Tape::history_of(const std::shared_ptr<Field>& field) {
  other_fields_.insert(field);
  return histories_[field.get()];
}

// A replay can do without the old contents of cells that it only replaces and that nothing touched before.
Need Tape::need_for(const History& history, const Box& box, bool replaces) const {
  if (history.needed.meets(box)) return kByReverse;
  return checkpoints_ && (!replaces || history.touched.meets(box)) ? kByReplay : kByNobody;
}

// `record(started)` sets `started` when it begins to change the fields; until then `run` can do that in its place.
template <class Record, class Run>
void Tape::record_or_run(const Record& record, const Run& run) {
  bool started = false;
  if (!std::exchange(spoilt_, true)) {
    try {
      overwrites_.clear();
      record(started);
      respect_limit();
      spoilt_ = false;
      return;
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

void Tape::record(Step step, const Trail::FirstRun& first) {
  step.overwrites = {arena_.copy<Overwrite>(overwrites_), overwrites_.size()};
  step.launch = launches_;
  Step& recorded = steps_.emplace_back(std::move(step));
  trail_->play(recorded, checkpoints_ ? &checkpoints_->open() : nullptr, &first);
  if (const auto* host = std::get_if<HostStep>(&recorded.action); host != nullptr && checkpoints_) {
    recorded.outside = std::make_unique<Snapshot>();
    recorded.outside->save(*host->field, Plane::Primal, host->box);
  }
  if (checkpoints_) checkpoints_->close(recorded);
}

void Tape::respect_limit() {
  const size_t trail = trail_is_whole_ ? trail_->bytes() : 0;
  const size_t checkpoints = checkpoints_ ? checkpoints_->bytes() : 0;
  peak_bytes_ = std::max(peak_bytes_, trail + checkpoints);
  if (!options_.memory_limit) return;
  const size_t limit = *options_.memory_limit;
  // Checked a step ahead, so that the limit holds at all times.
  const size_t last_step = steps_.empty() ? 0 : steps_.back().trail_bytes;
  if (trail_is_whole_ && checkpoints_ && trail + checkpoints + last_step > limit - limit / 8) {
    if (checkpoints > trail) {
      checkpoints_.reset();
      for (Step& step : steps_) step.outside.reset();
    } else {
      trail_.emplace(launcher_, Trail::Mode::Measure, /*replayable=*/true);
      trail_is_whole_ = false;
    }
  }
  if (!trail_is_whole_) checkpoints_->require_fit();
  if (trail_is_whole_ && trail > limit) {
    fail<OutOfMemory>(
        "the tape needs more than its memory_limit of {} bytes, and checkpoints cannot help, since a few copies of the "
        "state that the steps overwrite do not fit either; raise the limit",
        limit);
  }
}

void Tape::launch(const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
                  std::span<Scalar> locals) {
  const Member& member = enrol(program);
  KernelCode& code = program->code();
  host_reads_.clear();
  TaskStep shared{.program = program.get()};
  for (size_t task = 0; task < code.task_count(); ++task) {
    const Range range = code.range_of(task, parameters, locals.data());
    if (range.iterations() == 0) continue;
    const auto record = [&](bool& started) {
      if (shared.local_gradients == nullptr) {
        shared.parameters = {arena_.copy(parameters), parameters.size()};
        shared.local_gradients = arena_.allocate<Scalar>(locals.size());
        shared.locals = arena_.allocate<Scalar>(locals.size());
      }
      shared.task = task;
      shared.range = range;
      shared.locals_before = std::exchange(shared.locals, arena_.allocate<Scalar>(locals.size()));
      const ScopeExit hand_on([&] {
        if (started) std::copy_n(shared.locals, locals.size(), locals.begin());
      });
      record_task(member, shared, started);
    };
    record_or_run(record, [&] {
      launcher_.run(code.plain(task),
                    {.fields = program->fields(), .parameters = parameters, .locals = locals.data(), .range = range});
    });
  }
  ++launches_;
  throw_if_exhausted();
}

void Tape::record_task(const Member& member, TaskStep task, bool& started) {
  const std::span<Field* const> fields = member.program->fields();
  const TapedForm& form = member.program->code().taped(task.task);
  Runnable& forward = *form.forward;
  const std::span<const Box> boxes = forward.find_boxes(task.parameters, task.range);
  task.watched = plan_saving(member, form, boxes, task.range);
  Step step{.action = task};
  for (size_t i = 0; checkpoints_ && i < boxes.size(); ++i) {
    const Footprint& footprint = forward.footprints()[i];
    if (fields[footprint.buffer] == nullptr || is_tracked(footprint, fields)) continue;
    if (!step.outside) step.outside = std::make_unique<Snapshot>();
    step.outside->save(*fields[footprint.buffer], footprint.plane, boxes[i]);
  }
  const auto stray = [&](const Access& access, int64_t cell) { note_stray(member, forward, boxes, access, cell); };
  record(std::move(step), {.begin = [&] { started = true; }, .stray = std::cref(stray)});

  const auto add_boxes = [&](const Runnable& runnable, std::span<const Box> found, BoxSet History::* summary) {
    for (size_t i = 0; i < found.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (is_tracked(footprint, fields)) (member.histories[footprint.buffer]->*summary).add(found[i]);
    }
  };
  add_boxes(forward, boxes, &History::touched);
  add_boxes(*form.widest_reverse, form.widest_reverse->find_boxes(task.parameters, task.range), &History::needed);
  follow_varied_values(member, form);
}

// Notes which fields a task overwrites, and what must be saved first: a whole box if the task may well write most of
// it, and otherwise each cell as it is written. Gives the buffers for which it is the latter.
std::span<const uint8_t> Tape::plan_saving(const Member& member, const TapedForm& form, std::span<const Box> boxes,
                                           const Range& range) {
  const std::span<Field* const> fields = member.program->fields();
  const std::vector<Footprint>& footprints = form.forward->footprints();
  const double writes = range.iterations() * form.forward->analysed().cost.writes;
  std::span<uint8_t> watched;
  for (int i = 0; i < std::ssize(boxes); ++i) {
    const Footprint& footprint = footprints[i];
    if (!footprint.writes || !is_tracked(footprint, fields)) continue;
    History& history = *member.histories[footprint.buffer];
    const Box& box = boxes[i];
    const bool stores = footprint.example->op == Op::Store;
    const bool follows = std::ranges::any_of(form.possible_overwrites, [&](const std::pair<int, int>& pair) {
      return pair.second == i && boxes[pair.first].meets(box);
    });
    if (follows || (stores && history.touched.meets(box))) history.overwritten = true;

    const Need need = need_for(history, box, stores && !follows);
    const auto has_it = [&](const Overwrite& other) {
      return other.field == fields[footprint.buffer] && other.need >= need && other.box.contains(box);
    };
    if (need == kByNobody || std::ranges::any_of(overwrites_, has_it)) continue;
    if (static_cast<double>(box.cells()) <= kCopiesPerWatchedWrite * writes) {
      overwrites_.push_back({fields[footprint.buffer], box, need});
      continue;
    }
    if (watched.empty()) watched = {arena_.allocate<uint8_t>(fields.size()), fields.size()};
    watched[footprint.buffer] = std::max<uint8_t>(watched[footprint.buffer], need);
  }
  return watched;
}

void Tape::note_stray(const Member& member, const Runnable& forward, std::span<const Box> boxes, const Access& access,
                      int64_t cell) {
  const Field& field = *member.program->fields()[access.place().buffer];
  History& history = *member.histories[access.place().buffer];
  const Box box = Box::of_cell(field.layout(), cell);
  history.overwritten = true;
  history.touched.add(box);
  history.needed.add(box);
  // The reverse was built on accesses that differ along some axis never meeting.
  const compiler::AnalysedTask& task = forward.analysed();
  for (const int number : task.accesses.to(access.place())) {
    const Access& other = task.accesses.all()[number];
    const bool commute = (!access.writes() && !other.writes()) || (access.only_adds() && other.only_adds());
    if (commute || task.accesses.may_alias(access, other) || !boxes[forward.footprint_of(number)].meets(box)) continue;
    fail<GradientError>(
        "in kernel {}, an index of {} leaves its axis and lands on an element that the same loop {} elsewhere, so the "
        "result has no gradient that could be trusted; debug=True shows the index.\n{}",
        task.signature.name, field.name(), other.writes() ? "writes" : "reads",
        task.signature.positions[access.instruction->position].to_string());
  }
}

void Tape::follow_varied_values(const Member& member, const TapedForm& form) {
  const compiler::Signature& signature = member.program->signature();
  for (const int buffer : form.varied_writes) {
    if (History* history = member.histories[buffer]) history->receives_varied = true;
  }
  for (const TapedForm::Cut& cut : form.cuts) {
    std::string& cut_at = member.histories[cut.buffer]->cut_at;
    if (cut_at.empty()) cut_at = signature.positions[cut.position].to_string();
  }
  for (const Footprint& footprint : form.forward->footprints()) {
    const History* history = member.histories[footprint.buffer];
    if (history != nullptr && !footprint.writes)
      warn_if_cut(*history, signature.buffers[footprint.buffer].name, signature.name);
  }
}

void Tape::warn_if_cut(const History& history, const std::string& field, const std::string& reader) {
  if (history.cut_at.empty()) return;
  warnings_.add(history.cut_at,
                fmt::format("{0} is computed from fields with gradients and then read by {1}, but has no gradient "
                            "itself, so none flows through it. Create {0} with needs_grad=True if it should.\n{2}",
                            field, reader, history.cut_at));
}

void Tape::run(Operation operation) {
  host_reads_.clear();
  const auto record_operation = [&](bool& started) {
    const bool varied = std::ranges::any_of(operation.inputs, &Field::has_gradient);
    for (const std::shared_ptr<Field>& output : operation.outputs) {
      History& history = history_of(output);
      const Box box = Box::whole(output->layout());
      overwrites_.push_back({output.get(), box, need_for(history, box, /*replaces=*/true)});
      history.overwritten = history.overwritten || history.touched.meets(box);
      history.touched.add(box);
      if (varied && output->has_gradient()) history.receives_varied = true;
      if (varied && !output->has_gradient() && is_float(output->type()))
        history.cut_at = operation.position.to_string();
    }
    for (const std::shared_ptr<Field>& input : operation.inputs) {
      History& history = history_of(input);
      history.touched.add(Box::whole(input->layout()));
      history.needed.add(Box::whole(input->layout()));
      warn_if_cut(history, input->name(), operation.name);
    }
    record({.action = operation}, {.begin = [&] { started = true; }});
  };
  record_or_run(record_operation, operation.forward);
  ++launches_;
  throw_if_exhausted();
}

void Tape::note_host_read(const Field& field, int64_t cell) { host_reads_.emplace(&field, cell); }

// A cell that no kernel has touched yet is an input. Any other gets a constant, unless the host has just read it, as
// in `loss[None] += c`: then the gradient passes through, as it does in Taichi.
void Tape::write_from_host(const std::shared_ptr<Field>& field, const Box& box, int component,
                           const std::function<void()>& write) {
  History& history = history_of(field);
  if (options_.host_writes_inputs && !history.touched.meets(box)) return write();
  bool updates = false;
  if (component >= 0 && field->has_gradient()) {
    box.for_each_run(field->layout(),
                     [&](int64_t cell, int64_t) { updates = host_reads_.contains({field.get(), cell}); });
  }
  if (updates) {
    warnings_.add(fmt::format(
        "the host read an element of {} and then wrote it, inside a tape. Arithmetic outside kernels has no gradient, "
        "so this is taken as adding a constant; anything else must be done in a kernel.",
        field->name()));
  }
  const auto record_write = [&](bool& started) {
    overwrites_.push_back({field.get(), box, need_for(history, box, /*replaces=*/false)});
    history.overwritten = history.overwritten || !updates;
    history.touched.add(box);
    const auto begin = [&] {
      started = true;
      write();
    };
    record({.action = HostStep{field.get(), box, component, updates}}, {.begin = begin});
  };
  record_or_run(record_write, write);
  throw_if_exhausted();
}

void Tape::backward() {
  if (spoilt_) fail<GradientError>("something failed part of the way through on this tape, so it has no gradient");
  const bool seeded = std::ranges::any_of(
      histories_, [](const auto& entry) { return entry.first->gradient_state == Field::Gradient::Seeded; });
  if (!histories_[loss_.get()].receives_varied && !seeded) {
    warnings_.add(fmt::format(
        "nothing on the tape computed {} from a field with a gradient, so the backward pass has no gradient to carry "
        "and all are zero. Compute the loss in a kernel inside the tape, and create its inputs with needs_grad=True.",
        loss_->name()));
  }
  Sweep sweep(launcher_, histories_, options_.retain_grad);
  Scalar::of_float(loss_->type(), 1).write(loss_->type(), loss_->address(Plane::Gradient, 0, 0));

  // The host's writes come before the launch that they are numbered with.
  int64_t unreported = launches_;
  const auto report_down_to = [&](int64_t launch) {
    for (; unreported >= launch; --unreported) options_.after_reversing(unreported);
  };
  const auto reverse = [&](const Step& step) {
    if (options_.after_reversing) report_down_to(step.launch + (std::holds_alternative<HostStep>(step.action) ? 0 : 1));
    sweep.reverse(step);
  };
  if (trail_is_whole_) {
    const ScopeExit put_back([&] { trail_->return_to_end(); });
    for (const Step& step : std::views::reverse(steps_)) {
      trail_->rewind_to(step);
      reverse(step);
    }
  } else {
    checkpoints_->sweep(reverse);
    peak_bytes_ = std::max(peak_bytes_, checkpoints_->peak_bytes());
  }
  if (options_.after_reversing) report_down_to(0);
  sweep.finish();
  has_gradients_ = true;
}

}  // namespace pullback::tape
