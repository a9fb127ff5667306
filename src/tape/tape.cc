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

bool is_tracked(const Footprint& footprint, std::span<Field* const> fields) {
  return fields[footprint.buffer] != nullptr && is_tracked(*fields[footprint.buffer], footprint.plane);
}

}  // namespace

Tape::Tape(Launcher& launcher, std::shared_ptr<Field> loss, TapeOptions options)
    : launcher_(launcher), loss_(std::move(loss)), options_(std::move(options)) {
  trail_.emplace(launcher_, Trail::Mode::Keep, options_.memory_limit.has_value());
  if (options_.memory_limit) checkpoints_.emplace(launcher_, steps_, *options_.memory_limit);
}

void Tape::release() {
  trail_.reset();
  drop_checkpoints();
}

void Tape::drop_checkpoints() {
  checkpoints_.reset();
  last_outside_.clear();
  for (Step& step : steps_) step.outside.clear();
}

bool Tape::touches(Field& field, const Box& box) const {
  const auto known = histories_.find(&field);
  return known != histories_.end() && known->second.touched.meets(box);
}

Tape::Member& Tape::enrol(const std::shared_ptr<Program>& program) {
  if (const auto known = members_.find(program.get()); known != members_.end()) return known->second;
  // What cannot be differentiated is refused before any of the kernel runs.
  KernelCode& code = program->code();
  for (size_t task = 0; task < code.task_count(); ++task) code.taped(task);
  Member member{.program = program};
  for (Field* field : program->fields()) member.histories.push_back(field != nullptr ? &histories_[field] : nullptr);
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
  if (const auto* host = std::get_if<HostStep>(&recorded.action); host != nullptr && checkpoints_ && !host->repeat) {
    save_outside(recorded, *host->field, Plane::Primal, host->box);
  }
  if (checkpoints_) checkpoints_->close(recorded);
}

void Tape::save_outside(Step& step, Field& field, Plane plane, const Box& box) {
  auto snapshot = std::make_shared<Snapshot>();
  snapshot->save(field, plane, box);
  std::shared_ptr<const Snapshot>& last = last_outside_[{&field, plane, box}];
  if (!last || *last != *snapshot) {
    step.outside_bytes += snapshot->bytes();
    last = std::move(snapshot);
  }
  step.outside.push_back(last);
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
    if (checkpoints_->least_needed() > trail) {
      drop_checkpoints();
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
  Member& member = enrol(program);
  KernelCode& code = program->code();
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

void Tape::record_task(Member& member, const TaskStep& task, bool& started) {
  const std::span<Field* const> fields = member.program->fields();
  const TapedForm& form = member.program->code().taped(task.task);
  Runnable& forward = *form.forward;
  const std::span<const Box> boxes = forward.find_boxes(task.parameters, task.range);
  plan_saving(member, task, boxes);
  Step step{.action = task};
  for (size_t i = 0; checkpoints_ && i < boxes.size(); ++i) {
    const Footprint& footprint = forward.footprints()[i];
    if (fields[footprint.buffer] == nullptr || is_tracked(footprint, fields)) continue;
    save_outside(step, *fields[footprint.buffer], footprint.plane, boxes[i]);
  }
  const auto stray = [&](const Access& access, int64_t cell) { note_stray(member, task, access, cell); };
  record(std::move(step), {.begin = [&] { started = true; }, .stray = std::cref(stray)});
  if (std::get<TaskStep>(steps_.back().action).wrote_many) member.dense_tasks.insert(task.task);

  const auto add_boxes = [&](const Runnable& runnable, std::span<const Box> found, BoxSet History::* summary) {
    for (size_t i = 0; i < found.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      if (is_tracked(footprint, fields)) (member.histories[footprint.buffer]->*summary).add(found[i]);
    }
  };
  add_boxes(forward, boxes, &History::touched);
  add_boxes(*form.widest_reverse, form.widest_reverse->find_boxes(task.parameters, task.range), &History::needed);
}

// Notes which fields a task overwrites, and what must be saved first.
void Tape::plan_saving(const Member& member, const TaskStep& task, std::span<const Box> boxes) {
  const std::span<Field* const> fields = member.program->fields();
  const TapedForm& form = member.program->code().taped(task.task);
  const std::vector<Footprint>& footprints = form.forward->footprints();
  const double writes = task.range.iterations() * form.forward->analysed().cost.writes;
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
    const bool sparse =
        static_cast<double>(box.cells()) > kCopiesPerWatchedWrite * writes && !member.dense_tasks.contains(task.task);
    overwrites_.push_back({fields[footprint.buffer], box, need, sparse});
  }
}

void Tape::note_stray(const Member& member, const TaskStep& task, const Access& access, int64_t cell) {
  const Field& field = *member.program->fields()[access.place().buffer];
  Runnable& forward = *member.program->code().taped(task.task).forward;
  const auto refuse = [&](std::string_view where) {
    const compiler::Signature& signature = member.program->signature();
    fail<GradientError>(
        "in kernel {}, an index of {} leaves its axis and lands on an element that {}, so the result has no gradient "
        "that could be trusted; debug=True shows the index.\n{}",
        signature.name, field.name(), where, signature.positions[access.instruction->position].to_string());
  };
  if (const Access* other = forward.find_stray_conflict(access, cell, task.parameters, task.range)) {
    refuse(other->writes() ? "the same loop writes elsewhere" : "the same loop reads elsewhere");
  }
  if (checkpoints_ && !is_tracked(field, access.place().plane)) refuse("no checkpoint has");
  History& history = *member.histories[access.place().buffer];
  history.overwritten = true;
  history.touched.add(Box::of_cell(field.layout(), cell));
  history.needed.add(Box::of_cell(field.layout(), cell));
}

void Tape::run(Operation operation) {
  const auto record_operation = [&](bool& started) {
    for (const std::shared_ptr<Field>& output : operation.outputs) {
      History& history = history_of(output);
      const Box box = Box::whole(output->layout());
      overwrites_.push_back({output.get(), box, need_for(history, box, /*replaces=*/true)});
      history.overwritten = history.overwritten || history.touched.meets(box);
      history.touched.add(box);
    }
    for (const std::shared_ptr<Field>& input : operation.inputs) {
      History& history = history_of(input);
      history.touched.add(Box::whole(input->layout()));
      history.needed.add(Box::whole(input->layout()));
    }
    record({.action = operation}, {.begin = [&] { started = true; }});
  };
  record_or_run(record_operation, operation.forward);
  ++launches_;
  throw_if_exhausted();
}

// A cell that no kernel has touched yet is an input, and keeps its gradient. Its write is recorded only for the sake of
// checkpoints, which may hold all of a field once any of it is touched.
void Tape::write_from_host(const std::shared_ptr<Field>& field, HostStep step, const std::function<void()>& write) {
  History& history = history_of(field);
  const bool is_input = options_.host_writes_inputs && !history.touched.meets(step.box);
  if (is_input && (!checkpoints_ || history.touched.boxes().empty())) return write();
  step.passes_gradient = step.passes_gradient || is_input;
  if (!checkpoints_) step.repeat = nullptr;
  const auto record_write = [&](bool& started) {
    overwrites_.push_back({field.get(), step.box, need_for(history, step.box, /*replaces=*/false)});
    history.overwritten = history.overwritten || !step.passes_gradient;
    if (!is_input) history.touched.add(step.box);
    const auto begin = [&] {
      started = true;
      write();
    };
    record({.action = step}, {.begin = begin});
  };
  record_or_run(record_write, write);
  throw_if_exhausted();
}

void Tape::backward() {
  if (spoilt_) fail<GradientError>("something failed part of the way through on this tape, so it has no gradient");
  history_of(loss_);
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
