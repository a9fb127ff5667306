#include "tape/tape.h"

#include <algorithm>
#include <ranges>

#include "core/fail.h"
#include "tape/errors.h"

namespace pullback::tape {
namespace {

using compiler::Access;
using compiler::kReadMark;
using compiler::Op;
using compiler::StoreRule;

// Copying this many cells costs about as much as logging one write as it happens.
constexpr double kCopiesPerWatchedWrite = 16;

// Calls `visit(gradient, shadow)` for the elements of a float field in `box`. Without a shadow plane, that is a dummy.
template <class Visit>
void for_each_gradient(Field& field, const Box& box, int only_component, const Visit& visit) {
  const bool shadowed = field.memory(Plane::Shadow).size() != 0;
  const auto visit_run = [&]<class T>(T dummy, int64_t cell, int64_t count, int component) {
    T* gradient = reinterpret_cast<T*>(field.address(Plane::Gradient, cell, component));
    T* shadow = shadowed ? reinterpret_cast<T*>(field.address(Plane::Shadow, cell, component)) : nullptr;
    for (int64_t i = 0; i < count; ++i) visit(gradient[i], shadowed ? shadow[i] : dummy);
  };
  box.for_each_run(field.layout(), [&](int64_t cell, int64_t count) {
    for (int component = 0; component < field.layout().components(); ++component) {
      if (only_component >= 0 && component != only_component) continue;
      if (field.type() == Type::F32) visit_run(0.0F, cell, count, component);
      if (field.type() == Type::F64) visit_run(0.0, cell, count, component);
    }
  });
}

}  // namespace

Tape::Tape(Launcher& launcher, Warnings& warnings, std::shared_ptr<Field> loss, bool retain_grad)
    : launcher_(launcher), warnings_(warnings), loss_(std::move(loss)), retain_grad_(retain_grad) {}

size_t Tape::saved_bytes() const {
  size_t bytes = log_.bytes();
  for (const Arena& arena : kept_) bytes += arena.bytes();
  return bytes;
}

Tape::Member& Tape::enrol(const std::shared_ptr<Program>& program) {
  if (const auto known = members_.find(program.get()); known != members_.end()) return known->second;
  // What cannot be differentiated is refused before any of the kernel runs.
  for (size_t task = 0; task < program->task_count(); ++task) program->taped(task);
  Member member{.program = program};
  for (Field* field : program->fields()) member.histories.push_back(field != nullptr ? &histories_[field] : nullptr);
  if (const std::optional<int32_t> position = program->varied_result_position()) {
    warnings_.add(fmt::format(
        "kernel {} returns a value that depends on fields with gradients. To Python it is a plain number, so no "
        "gradient flows back through it; write it to a field if the loss depends on it.\n{}",
        program->signature().name, program->signature().positions[*position].to_string()));
  }
  return members_.emplace(program.get(), std::move(member)).first->second;
}

void Tape::launch(const std::shared_ptr<Program>& program, std::span<const Scalar> parameters,
                  std::span<Scalar> locals) {
  Member& member = enrol(program);
  host_reads_.clear();
  const bool was_spoilt = std::exchange(spoilt_, true);
  Launch launch{.fields = program->fields(),
                .parameters = {arena_.copy(parameters), parameters.size()},
                .locals = locals.data(),
                .local_gradients = arena_.allocate<Scalar>(locals.size()),
                .kept = &kept_};
  for (size_t task = 0; task < program->task_count(); ++task) record(member, task, launch);
  spoilt_ = was_spoilt;
}

void Tape::record(Member& member, size_t task, Launch& launch) {
  Program& program = *member.program;
  const TapedForm& form = program.taped(task);
  Runnable& forward = *form.forward;
  launch.range = program.range_of(task, launch.parameters, launch.locals);
  const int64_t groups = forward.count_groups(launch.range);
  if (groups == 0) return;
  launch.kept_groups = form.task.slot_size != 0 ? arena_.allocate<std::byte*>(groups) : nullptr;

  const std::span<const Box> boxes = forward.find_boxes(launch.parameters, launch.range);
  protect(member, form, boxes, launch);
  launch.watched = watched_;
  const auto observer = [&](const Access& access, int64_t cell, bool stray) {
    observe(member, forward, boxes, access, cell, stray);
  };
  launch.observe = std::cref(observer);
  launcher_.run(forward, launch);
  launch.observe = nullptr;

  const auto add_boxes = [&](const Runnable& runnable, std::span<const Box> found, BoxSet History::* summary) {
    for (size_t i = 0; i < found.size(); ++i) {
      const Footprint& footprint = runnable.footprints()[i];
      History* history = member.histories[footprint.buffer];
      if (history != nullptr && footprint.plane == Plane::Primal) (history->*summary).add(found[i]);
    }
  };
  add_boxes(forward, boxes, &History::touched);
  add_boxes(*form.widest_reverse, form.widest_reverse->find_boxes(launch.parameters, launch.range), &History::needed);
  for (const auto& [history, box] : std::exchange(strays_, {})) {
    history->touched.add(box);
    history->needed.add(box);
  }
  follow_varied_values(member, form);

  Scalar* locals = arena_.copy<Scalar>({launch.locals, launch.fields.size()});
  steps_.push_back({TaskStep{&program, task, launch.parameters.data(), locals, launch.local_gradients, launch.range,
                             launch.kept_groups},
                    log_.size()});
}

// Before a task runs: notes which fields it overwrites, and sees to it that what earlier tasks need is saved. That is
// a copy of the box if the task may well write most of it, and otherwise each cell as it is written.
void Tape::protect(const Member& member, const TapedForm& form, std::span<const Box> boxes, const Launch& launch) {
  const std::vector<Footprint>& footprints = form.forward->footprints();
  for (const auto& [earlier, store] : form.possible_overwrites) {
    History* history = member.histories[footprints[store].buffer];
    if (history != nullptr && boxes[earlier].meets(boxes[store])) history->overwritten = true;
  }
  watched_.assign(launch.fields.size(), 0);
  const double writes = launch.range.iterations() * form.forward->analysed().cost.writes;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Footprint& footprint = footprints[i];
    History* history = member.histories[footprint.buffer];
    if (history == nullptr || !footprint.writes || footprint.plane != Plane::Primal) continue;
    if (footprint.example->op == Op::Store && history->touched.meets(boxes[i])) history->overwritten = true;
    const auto already_saved = [&](size_t other) {
      return footprints[other].writes && footprints[other].buffer == footprint.buffer &&
             footprints[other].plane == Plane::Primal && boxes[other].contains(boxes[i]);
    };
    if (!history->needed.meets(boxes[i]) || std::ranges::any_of(std::views::iota(size_t{0}, i), already_saved))
      continue;
    if (static_cast<double>(boxes[i].cells()) <= kCopiesPerWatchedWrite * writes) {
      log_.save(*launch.fields[footprint.buffer], boxes[i]);
    } else {
      watched_[footprint.buffer] = 1;
    }
  }
}

void Tape::observe(const Member& member, const Runnable& forward, std::span<const Box> boxes, const Access& access,
                   int64_t cell, bool stray) {
  if (access.place().plane != Plane::Primal) return;
  Field& field = *member.program->fields()[access.place().buffer];
  History& history = *member.histories[access.place().buffer];
  const Box box = Box::of_cell(field.layout(), cell);
  if (access.writes() && history.needed.meets(box)) log_.save(field, box);
  if (!stray) return;

  history.overwritten = true;
  strays_.emplace_back(&history, box);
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
    if (history == nullptr || history->cut_at.empty() || footprint.writes) continue;
    warnings_.add(history->cut_at,
                  fmt::format("{0} is computed from fields with gradients and then read by kernel {1}, but has no "
                              "gradient itself, so none flows through it. Create {0} with needs_grad=True if it "
                              "should.\n{2}",
                              signature.buffers[footprint.buffer].name, signature.name, history->cut_at));
  }
}

void Tape::note_host_read(const Field& field, int64_t cell) { host_reads_.emplace(&field, cell); }

// A cell that no kernel has touched yet is an input. Any other gets a constant, unless the host has just read it, as
// in `loss[None] += c`: then the gradient passes through, as it does in Taichi.
void Tape::before_host_write(const std::shared_ptr<Field>& field, const Box& box, int component) {
  const auto known = histories_.find(field.get());
  if (known == histories_.end() || !known->second.touched.meets(box)) return;
  History& history = known->second;
  if (history.needed.meets(box)) log_.save(*field, box);
  if (!field->has_gradient()) return;
  bool updates = false;
  if (component >= 0) {
    box.for_each_run(field->layout(),
                     [&](int64_t cell, int64_t) { updates = host_reads_.contains({field.get(), cell}); });
  }
  if (updates) {
    warnings_.add(fmt::format(
        "Python read an element of {} and then wrote it, inside a tape. Arithmetic in Python has no gradient, so this "
        "is taken as adding a constant; anything else must be done in a kernel.",
        field->name()));
    return;
  }
  history.overwritten = true;
  steps_.push_back({HostStep{field.get(), box, component}, log_.size()});
}

StoreRule Tape::rule_for(const Field& field, const History& history) const {
  if (!field.has_gradient()) return StoreRule::Leave;
  if (!retain_grad_) return StoreRule::Zero;
  return history.overwritten ? StoreRule::Shadow : StoreRule::Leave;
}

void Tape::backward() {
  if (spoilt_) fail<GradientError>("a kernel failed part of the way through on this tape, so it has no gradient");
  const bool seeded = std::ranges::any_of(
      histories_, [](const auto& entry) { return entry.first->gradient_state == Field::Gradient::Seeded; });
  if (!seeded && !histories_[loss_.get()].receives_varied) {
    warnings_.add(fmt::format(
        "no kernel on the tape computed the loss {} from a field with a gradient, so every gradient is zero. Compute "
        "it in a kernel inside the tape, and create its inputs with needs_grad=True.",
        loss_->name()));
  }
  const auto restore = [&] {
    log_.seek(log_.size());
    for (auto& [field, history] : histories_) field->memory(Plane::Shadow) = {};
  };
  try {
    sweep();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

void Tape::sweep() {
  for (auto& [field, history] : histories_) {
    if (field->has_gradient()) field->gradient_state = Field::Gradient::Computed;
    if (rule_for(*field, history) == StoreRule::Shadow) field->memory(Plane::Shadow) = Memory(field->plane_bytes());
  }
  for (auto& [program, member] : members_) {
    for (size_t buffer = 0; buffer < member.histories.size(); ++buffer) {
      const Field* field = program->fields()[buffer];
      member.rules.push_back(field != nullptr ? rule_for(*field, *member.histories[buffer]) : StoreRule::Zero);
    }
  }
  loss_->gradient_state = Field::Gradient::Computed;
  Scalar::of_float(loss_->type(), 1).write(loss_->type(), loss_->address(Plane::Gradient, 0, 0));

  for (const Step& step : std::views::reverse(steps_)) {
    log_.seek(step.log_end);
    std::visit([&](const auto& action) { reverse(action); }, step.action);
  }

  for (auto& [field, history] : histories_) {
    if (rule_for(*field, history) != StoreRule::Shadow) continue;
    for (const Box& box : history.touched.boxes()) {
      for_each_gradient(*field, box, -1, [](auto& gradient, auto& shadow) {
        if (shadow != kReadMark) gradient += std::exchange(shadow, kReadMark);
      });
    }
  }
}

void Tape::reverse(const TaskStep& step) {
  Runnable& runnable = step.program->reverse(step.task, members_.at(step.program).rules);
  if (runnable.analysed().task.body.instructions.empty()) return;
  launcher_.run(runnable, {.fields = step.program->fields(),
                           .parameters = {step.parameters, step.program->signature().parameters.size()},
                           .locals = step.locals,
                           .local_gradients = step.local_gradients,
                           .range = step.range,
                           .backwards = true,
                           .kept_groups = step.kept_groups});
}

// As the reverse of a kernel's store of a constant.
void Tape::reverse(const HostStep& step) {
  for_each_gradient(*step.field, step.box, step.component, [](auto& gradient, auto& shadow) {
    if (shadow == kReadMark || gradient != 0) shadow = gradient;
    gradient = 0;
  });
}

}  // namespace pullback::tape
