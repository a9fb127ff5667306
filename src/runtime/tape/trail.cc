#include "runtime/tape/trail.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "core/scope_exit.h"
#include "runtime/tape/trial.h"

namespace pullback::runtime {
namespace {

// In a replay, scratch memory takes the place of the gradients and borrowed memory that a task touches.
class StandIns {
 public:
  StandIns(const TaskStep& step, bool wanted) {
    if (!wanted) return;
    for (const Footprint& footprint : step.forward().footprints()) {
      Field* field = step.program->fields()[footprint.buffer];
      if (field == nullptr || is_tracked(*field, footprint.plane)) continue;
      Field* array = field->find(footprint.plane);
      if (!others_.contains(array)) others_[array] = array->allocate_alike(MemorySpace::Contents::Sparse);
    }
    swap();
  }
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns() { swap(); }

 private:
  void swap() {
    for (auto& [array, other] : others_) std::swap(array->memory(), other);
  }

  std::map<Field*, Block> others_;
};

void restore_outside(const Step& step) {
  for (const std::shared_ptr<const Snapshot>& snapshot : step.outside) snapshot->restore();
}

}  // namespace

Trail::Trail(Device& device, Outer* outer, Mode mode, bool replayable, OnStray on_stray)
    : device_(device),
      outer_(outer),
      mode_(mode),
      replayable_(replayable),
      on_stray_(std::move(on_stray)),
      listener_(std::make_shared<const StrayListener>(
          [this](void* step, std::span<const Stray> strays) { hear(*static_cast<Step*>(step), strays); })),
      log_(outer),
      kept_(outer != nullptr ? outer->make_kept_store() : device.make_kept_store()) {}

void Trail::save(const Step& step, Field& field, const Box& box, Need need) {
  if (need == kByNobody) return;
  if (checkpoint_ != nullptr) checkpoint_->save(field, box);
  if (need != kByReverse) return;
  if (mode_ == Mode::Keep) log_.save(before(step), field, box);
  if (mode_ == Mode::Measure) measured_bytes_ += UndoLog::cost(field, box);
}

void Trail::play(Launcher& launcher, Step& step, Snapshot* checkpoint, const FirstRun* first) {
  const size_t bytes_before = bytes();
  latest_ = &step;
  checkpoint_ = checkpoint;
  for (const auto& [field, box, need, on_demand] : step.overwrites) {
    if (!on_demand) save(step, *field, box, need);
  }
  if (first != nullptr && !std::holds_alternative<TaskStep>(step.action)) first->started = true;
  if (first != nullptr && first->write != nullptr) (*first->write)();

  if (const auto* task = std::get_if<TaskStep>(&step.action)) {
    const StandIns stand_ins(*task, first == nullptr);
    if (first == nullptr) restore_outside(step);
    if (outer_ != nullptr && first == nullptr && task->shield == Shield::NoGradient) {
      outer_->without_gradient([&] { run_task(launcher, step, first); });
    } else {
      run_task(launcher, step, first);
    }
  } else if (const auto* operation = std::get_if<std::shared_ptr<const Operation>>(&step.action)) {
    outer_ != nullptr ? outer_->operate(**operation) : (*operation)->forward();
  } else if (const auto* host = std::get_if<HostStep>(&step.action); host != nullptr && first == nullptr) {
    if (host->repeat) host->repeat();
    restore_outside(step);
  }

  step.trail_bytes = bytes() - bytes_before;
  if (mode_ == Mode::Measure) {
    measured_bytes_ = 0;
    kept_->clear();
  }
}

void Trail::run_task(Launcher& launcher, Step& step, const FirstRun* first) {
  auto& task = std::get<TaskStep>(step.action);
  const std::span<Field* const> fields = task.program->fields();
  MemorySpace& space = *device_.space();
  const size_t local_bytes = task.program->code().local_bytes();
  if (first == nullptr && task.locals_before != nullptr) space.copy(task.locals, task.locals_before, local_bytes);
  if (first == nullptr && task.locals_before == nullptr) space.clear(task.locals, local_bytes);

  watches_.clear();
  if (outer_ != nullptr) save_after_trial(step, first != nullptr ? first->locals : task.locals);
  for (const Overwrite& overwrite : step.overwrites) {
    if (!overwrite.on_demand || outer_ != nullptr) continue;
    const auto buffer = static_cast<int>(std::ranges::find(fields, overwrite.field) - fields.begin());
    auto watch = std::ranges::find(watches_, buffer, &Watch::buffer);
    if (watch == watches_.end()) watch = watches_.insert(watch, {buffer});
    watch->boxes.push_back(overwrite.box);
  }
  // A checkpoint must have a stray's cell before the next step begins. A replay strays only where the first run did.
  launcher.run(task.forward(), {.fields = fields,
                                .parameters = task.parameters,
                                .locals = first != nullptr ? first->locals : task.locals,
                                .range = task.range,
                                .deterministic = replayable_ || task.deterministic,
                                .strays = task.strayed,
                                .muted = first == nullptr || first->muted,
                                .prompt = replayable_ && (first != nullptr || task.strayed),
                                .keep_in = kept_.get(),
                                .keep_limit = first != nullptr ? first->keep_limit : SIZE_MAX,
                                .kept = &task.kept,
                                .watches = watches_,
                                .listener = &listener_,
                                .ticket = &step,
                                .started = first != nullptr ? &first->started : nullptr});
  if (first != nullptr) space.copy(task.locals, first->locals, local_bytes);
  save_watched(step);
}

void Trail::save_after_trial(Step& step, std::byte* locals) {
  if (std::ranges::none_of(step.overwrites, &Overwrite::on_demand)) return;
  const std::optional<std::vector<Overwrite>> cells = find_written_cells(device_, step, locals);
  std::get<TaskStep>(step.action).wrote_many = !cells;
  for (const auto& [field, box, need, on_demand] : cells ? std::span(*cells) : step.overwrites) {
    if (cells || on_demand) save(step, *field, box, need);
  }
}

void Trail::save_watched(Step& step) {
  auto& task = std::get<TaskStep>(step.action);
  for (Watch& watch : std::exchange(watches_, {})) {
    Field& field = *task.program->fields()[watch.buffer];
    task.wrote_many = task.wrote_many || watch.saved->are_many();
    if (checkpoint_ != nullptr) {
      watch.saved->swap(SavedCells::Direction::Back);
      const ScopeExit put_back([&] { watch.saved->swap(SavedCells::Direction::Forward); });
      watch.saved->for_each_box([&](const Box& box) { checkpoint_->save(field, box); });
    }
    const auto for_reverse = [&](const Overwrite& each) { return each.field == &field && each.need == kByReverse; };
    if (std::ranges::none_of(step.overwrites, for_reverse)) continue;
    if (mode_ == Mode::Measure) measured_bytes_ += watch.saved->bytes();
    if (mode_ == Mode::Keep) log_.add(before(step), std::move(watch.saved));
  }
}

// Memory is as `step` left it. Boxes around the strays may take in other cells, since it does no harm to save those.
void Trail::hear(Step& step, std::span<const Stray> strays) {
  auto& task = std::get<TaskStep>(step.action);
  task.strayed = true;
  // Other modes could not differentiate what follows, so the tape refuses the strays that would need it.
  for (const Stray& stray : outer_ != nullptr && on_stray_ ? strays : std::span<Stray>()) on_stray_(step, stray);
  if (outer_ != nullptr) return;
  // The cells that the step saved itself go first, since they are older than what a stray found there.
  const bool is_late = &step != latest_;
  if (!is_late) save_watched(step);

  struct Written {
    Field* field;
    const Stray* stray;
    Scalar left;
  };
  std::vector<Written> writes;
  std::map<Field*, BoxSet> written;
  std::map<Field*, BoxSet> touched;
  for (const Stray& stray : strays) {
    if (on_stray_) on_stray_(step, stray);
    const compiler::Place place = stray.access->place();
    Field* field = task.program->fields()[place.buffer];
    if (!is_tracked(*field, place.plane)) continue;
    const Box cell = Box::of_cell(field->layout(), stray.cell);
    if (is_late) touched[field].add(cell);
    if (!stray.access->writes()) continue;
    written[field].add(cell);
    writes.push_back({field, &stray, field->read(stray.cell, place.component)});
  }
  // Later steps were planned without knowing that this one's reverse needs these cells.
  for (const auto& [field, cells] : touched) {
    for (const Box& box : cells.boxes()) log_.save(after(step), *field, box);
  }
  const auto put = [](const Written& write, Scalar value) {
    write.field->write(write.stray->cell, write.stray->access->place().component, value);
  };
  for (const Written& write : std::views::reverse(writes)) put(write, write.stray->old);
  const ScopeExit put_back([&] {
    for (const Written& write : writes) put(write, write.left);
  });
  for (const auto& [field, cells] : written) {
    for (const Box& box : cells.boxes()) save(step, *field, box, kByReverse);
  }
}

}  // namespace pullback::runtime
