#include "runtime/programs/hand_reverse.h"

#include "runtime/programs/kernel_code.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {

HandReverse::HandReverse(KernelCode& code) : code_(code), parts_(code.task_count()) {
  compiler::UntapedReverse plan = reverse_without_tape(code.kernel());
  const auto finish = [&](compiler::Task& task) {
    return task.body.instructions.empty() ? nullptr : code.finish(std::move(task));
  };
  for (size_t task = 0; task < parts_.size(); ++task) {
    parts_[task].rehearsal = finish(plan.tasks[task].rehearsal);
    parts_[task].reverse = finish(plan.tasks[task].reverse);
  }
  const auto coverage_of = [&](size_t task, int number) {
    std::unique_ptr<Runnable>& forward = parts_[task].forward;
    if (!forward) forward = code.analyse(std::move(plan.tasks[task].forward), Runnable::Boxes::Apart);
    return Coverage(access(task, number), forward->analysed().task);
  };
  for (const compiler::Hazard& hazard : plan.hazards) {
    checks_.push_back(
        {hazard, coverage_of(hazard.reading_task, hazard.load), coverage_of(hazard.writing_task, hazard.write)});
  }
}

const compiler::Access& HandReverse::access(size_t task, int number) const {
  return parts_[task].forward->analysed().accesses.all()[number];
}

void HandReverse::check(const Check& check, std::span<const Scalar> parameters) {
  const auto& [reading_task, load, writing_task, write] = check.hazard;
  if (parts_[reading_task].range.iterations() == 0 || parts_[writing_task].range.iterations() == 0) return;
  const auto box_of = [&](Part& part, int number) {
    return part.forward->find_boxes(parameters, part.range)[part.forward->footprint_of(number)];
  };
  const Box read = box_of(parts_[reading_task], load);
  const Box written = box_of(parts_[writing_task], write);
  if (written.meets(read) && check.write.fills(written) && (written.contains(read) || check.load.fills(read))) {
    refuse_lost_value(code_.signature(), *access(writing_task, write).instruction);
  }
}

void HandReverse::run(Device& device, Launcher& launcher, std::span<Field* const> fields,
                      std::span<const Scalar> parameters, const Preparation& prepare, const InModes* modes) {
  MemorySpace& space = *device.space();
  std::unique_ptr<KeptStore> kept;
  const size_t bytes = code_.local_bytes();
  if (locals_.size == 0) locals_ = space.allocate(bytes * (parts_.size() + 1), MemorySpace::Contents::Unset);
  space.clear(locals_.data(), bytes);
  if (modes != nullptr) modes->reset();
  // In modes there is one set of locals, so a rehearsal saves those that it overwrites.
  std::vector<Snapshot> overwritten;
  for (size_t task = 0; task < parts_.size(); ++task) {
    Part& part = parts_[task];
    if (modes != nullptr) {
      part.locals = modes->locals;
      overwritten.emplace_back(&modes->outer);
    } else {
      part.locals = locals_.data() + (task + 1) * bytes;
      space.copy(part.locals, part.locals - bytes, bytes);
    }
    if (prepare) prepare(task, part.locals);
    part.range = code_.range_of(task, parameters, space, part.locals);
    part.kept = {};
    // Nothing but locals has changed yet, so it can start again.
    const Launch forward{.fields = fields, .parameters = parameters, .locals = part.locals, .range = part.range};
    if (part.reverse && code_.needs_order(task, device, forward, Scrutiny::Rewound))
      return code_.in_order(task)->hand_reverse().run(device, launcher, fields, parameters, prepare, modes);
    if (!part.rehearsal) continue;
    if (!kept && part.rehearsal->analysed().task.slot_size != 0)
      kept = modes != nullptr ? modes->outer.make_kept_store() : device.make_kept_store();
    for (const Footprint& footprint : part.rehearsal->footprints()) {
      if (modes != nullptr && footprint.writes && task != 0) overwritten.back().save(*fields[footprint.buffer], {});
    }
    launcher.run(*part.rehearsal, {.fields = fields,
                                   .parameters = parameters,
                                   .locals = part.locals,
                                   .range = part.range,
                                   .keep_in = kept.get(),
                                   .kept = &part.kept});
  }
  for (const Check& each : checks_) check(each, parameters);
  for (size_t task = parts_.size(); task-- > 0;) {
    Part& part = parts_[task];
    if (part.reverse) {
      launcher.run(*part.reverse, {.fields = fields,
                                   .parameters = parameters,
                                   .locals = part.locals,
                                   .local_derivatives = locals_.data(),
                                   .range = part.range,
                                   .kept = &part.kept});
    }
    if (modes != nullptr) overwritten[task].restore();
  }
}

}  // namespace pullback::runtime
