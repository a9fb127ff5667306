#include "tape/trail.h"

#include <algorithm>

#include "core/scope_exit.h"

namespace pullback::tape {

size_t Trail::bytes() const {
  size_t total = log_.bytes() + tables_.used() + measured_bytes_;
  for (const Arena& arena : kept_) total += arena.used();
  return total;
}

void Trail::save(Field& field, const Box& box, Need need, Snapshot* checkpoint) {
  if (need == kByNobody) return;
  if (checkpoint != nullptr) checkpoint->save(field, Plane::Primal, box);
  if (need != kByReverse) return;
  if (mode_ == Mode::Keep) log_.save(field, box);
  if (mode_ == Mode::Measure) measured_bytes_ += UndoLog::cost(field, box);
}

void Trail::play(Step& step, Snapshot* checkpoint, const FirstRun* first) {
  const size_t before = bytes();
  for (const auto& [field, box, need] : step.overwrites) save(*field, box, need, checkpoint);
  if (first != nullptr) first->begin();

  if (auto* task = std::get_if<TaskStep>(&step.action)) {
    Snapshot present;
    if (first == nullptr && step.outside) {
      present.save_cells_of(*step.outside);
      step.outside->restore();
    }
    const ScopeExit put_back([&] { present.restore(); });
    run_task(*task, checkpoint, first);
  } else if (const auto* operation = std::get_if<Operation>(&step.action)) {
    operation->forward();
  } else if (first == nullptr) {
    step.outside->restore();
  }

  step.log_end = log_.size();
  step.trail_bytes = bytes() - before;
  if (mode_ == Mode::Measure) {
    measured_bytes_ = 0;
    tables_.rewind();
    for (Arena& arena : kept_) arena.rewind();
  }
}

void Trail::run_task(TaskStep& step, Snapshot* checkpoint, const FirstRun* first) {
  const std::span<Field* const> fields = step.program->fields();
  const TapedForm& form = step.program->code().taped(step.task);
  std::copy_n(step.locals_before, fields.size(), step.locals);
  if (form.task.slot_size != 0) step.kept_groups = tables_.allocate<std::byte*>(form.forward->count_groups(step.range));
  const auto observe = [&](const compiler::Access& access, int64_t cell, bool stray) {
    Field& field = *fields[access.place().buffer];
    if (access.place().plane != Plane::Primal || field.buffer().is_borrowed) return;
    if (stray && first != nullptr) first->stray(access, cell);
    if (!access.writes()) return;
    const Need need = stray ? kByReverse : static_cast<Need>(step.watched[access.place().buffer]);
    save(field, Box::of_cell(field.layout(), cell), need, checkpoint);
  };
  launcher_.run(*form.forward, {.fields = fields,
                                .parameters = step.parameters,
                                .locals = step.locals,
                                .range = step.range,
                                .deterministic = replayable_,
                                .kept = &kept_,
                                .kept_groups = step.kept_groups,
                                .watched = step.watched,
                                .observe = std::cref(observe)});
}

}  // namespace pullback::tape
