#include "runtime/tape/trail.h"

#include <algorithm>
#include <map>

namespace pullback::runtime {

namespace {

// Saving one cell as it is written costs about as much memory as copying this many.
constexpr int64_t kCopiesPerSavedCell = 32;

// In a replay, scratch memory takes the place of the gradients and borrowed memory that a task touches.
class StandIns {
 public:
  StandIns(const TaskStep& step, bool wanted) {
    if (!wanted) return;
    for (const Footprint& footprint : step.forward().footprints()) {
      Field* field = step.program->fields()[footprint.buffer];
      if (field == nullptr || is_tracked(*field, footprint.plane)) continue;
      others_.try_emplace(&field->memory(footprint.plane), field->plane_bytes(), Memory::Use::Sparse);
    }
    swap();
  }
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns() { swap(); }

 private:
  void swap() {
    for (auto& [place, other] : others_) std::swap(*place, other);
  }

  std::map<Memory*, Memory> others_;
};

void restore_outside(const Step& step) {
  for (const std::shared_ptr<const Snapshot>& snapshot : step.outside) snapshot->restore();
}

}  // namespace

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
  for (const auto& [field, box, need, on_demand] : step.overwrites) {
    if (!on_demand) save(*field, box, need, checkpoint);
  }
  if (first != nullptr) first->begin();

  if (auto* task = std::get_if<TaskStep>(&step.action)) {
    const StandIns stand_ins(*task, first == nullptr);
    if (first == nullptr) restore_outside(step);
    run_task(*task, step.overwrites, checkpoint, first);
  } else if (const auto* operation = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
    (*operation)->forward();
  } else if (const auto* host = std::get_if<HostStep>(&step.action); host != nullptr && first == nullptr) {
    if (host->repeat) host->repeat();
    restore_outside(step);
  }

  step.log_end = log_.size();
  step.trail_bytes = bytes() - before;
  if (mode_ == Mode::Measure) {
    measured_bytes_ = 0;
    tables_.rewind();
    for (Arena& arena : kept_) arena.rewind();
  }
}

void Trail::run_task(TaskStep& step, std::span<const Overwrite> overwrites, Snapshot* checkpoint,
                     const FirstRun* first) {
  const std::span<Field* const> fields = step.program->fields();
  Runnable& forward = step.forward();
  std::copy_n(step.locals_before, fields.size(), step.locals);
  if (forward.analysed().task.slot_size != 0)
    step.kept_groups = tables_.allocate<std::byte*>(forward.count_groups(step.range));

  // By buffer, if any is saved on demand: its `Need`, and how many more cells to save singly before copying its boxes.
  std::vector<uint8_t> watched;
  std::vector<int64_t> allowance;
  for (const Overwrite& overwrite : overwrites) {
    if (!overwrite.on_demand) continue;
    watched.resize(fields.size());
    allowance.resize(fields.size());
    const auto buffer = std::ranges::find(fields, overwrite.field) - fields.begin();
    watched[buffer] = std::max<uint8_t>(watched[buffer], overwrite.need);
    allowance[buffer] += overwrite.box.cells() / kCopiesPerSavedCell + kCopiesPerSavedCell;
  }
  const auto observe = [&](const compiler::Access& access, int64_t cell, bool stray) {
    const int buffer = access.place().buffer;
    Field& field = *fields[buffer];
    step.strayed = step.strayed || stray;
    if (stray && first != nullptr) first->stray(access, cell);
    if (!access.writes() || !is_tracked(field, access.place().plane)) return;
    if (stray || --allowance[buffer] > 0) {
      save(field, Box::of_cell(field.layout(), cell), stray ? kByReverse : static_cast<Need>(watched[buffer]),
           checkpoint);
    } else if (allowance[buffer] == 0) {
      step.wrote_many = true;
      for (const auto& [target, box, need, on_demand] : overwrites) {
        if (on_demand && target == &field) save(field, box, need, checkpoint);
      }
    }
  };
  launcher_.run(forward, {.fields = fields,
                          .parameters = step.parameters,
                          .locals = step.locals,
                          .range = step.range,
                          .deterministic = replayable_,
                          .muted = first == nullptr || first->muted,
                          .kept = &kept_,
                          .kept_groups = step.kept_groups,
                          .watched = watched,
                          .observe = std::cref(observe)});
}

}  // namespace pullback::runtime
