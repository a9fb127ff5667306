#include "runtime/programs/hand_reverse.h"

#include <algorithm>

#include "runtime/programs/kernel_code.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {
namespace {

using compiler::Bound;
using compiler::Hazard;
using Trust = compiler::Recovery::Trust;

// Before any rehearsal, so a bound that is a local may be anything.
Range widest_range(const compiler::Task& task, std::span<const Scalar> parameters) {
  const auto evaluate = [&](Bound bound, int32_t unknown) {
    if (bound.kind == Bound::Kind::Local) return unknown;
    return bound.kind == Bound::Kind::Constant ? bound.value : static_cast<int32_t>(parameters[bound.value].bits);
  };
  Range range;
  for (const auto& [begin, end] : task.axes)
    range.axes[range.rank++] = {evaluate(begin, INT32_MIN), evaluate(end, INT32_MAX)};
  return range;
}

bool has_random_bounds(const compiler::Signature& signature) {
  return std::ranges::any_of(signature.derived, [&](const compiler::DerivedParameter& derived) {
    return std::ranges::count(derived.operands, signature.seed_parameter) != 0;
  });
}

}  // namespace

struct HandReverse::Plan {
  struct Part {
    std::unique_ptr<Runnable> rehearsal;  // These two are null if they would do nothing.
    std::unique_ptr<Runnable> reverse;
  };

  std::unique_ptr<KernelCode> code;  // Has the signature, and no tasks of its own.
  std::vector<Part> parts;
  std::vector<compiler::WorkBuffer> work;
  std::optional<compiler::Recovery> recovery;
  Block locals;  // Their gradients, and then their values after each task.
};

// One rehearsal of all the tasks, and perhaps their reverses after it.
class HandReverse::Pass {
 public:
  Pass(HandReverse& owner, Plan& plan, const Call& call, const Pass* before = nullptr)
      : owner_(owner),
        plan_(plan),
        call_(call),
        fields_(call.fields.begin(), call.fields.end()),
        runs_(plan.parts.size()) {
    const std::vector<compiler::Buffer>& buffers = plan.code->signature().buffers;
    for (size_t buffer = 0; call.modes == nullptr && buffer < fields_.size(); ++buffer) {
      if (buffers[buffer].is_local) fields_[buffer] = nullptr;
    }
    for (const auto [buffer, model, source] : plan.work) {
      const compiler::Layout& layout = model >= 0 ? fields_[model]->layout() : buffers[buffer].layout;
      work_.push_back(
          before != nullptr && source >= 0
              ? before->fields_[source]->shared_from_this()
              : std::make_shared<Field>(buffers[buffer].name, buffers[buffer].type, layout, call.device.space()));
      fields_.push_back(work_.back().get());
    }
  }

  Field& field(int buffer) const { return *fields_[buffer]; }
  int32_t get(int table, int64_t index = 0) const { return static_cast<int32_t>(fields_[table]->read(index, 0).bits); }

  // Calls `visit(buffer, cause)` for the blind writes of a task.
  template <class Visit>
  void for_each_blind(size_t task, const Visit& visit) {
    const Field& table = *fields_[plan_.recovery->blind];
    if (blind_.empty()) blind_ = table.numbers();
    for (size_t buffer = 0; buffer < call_.fields.size(); ++buffer) {
      const double cause = blind_[task * table.layout().axes()[0].stride + buffer];
      if (cause != 0) visit(buffer, static_cast<int32_t>(cause));
    }
  }

  // Gives who must start again if a task races or a pool has grown. Only locals and work buffers have changed by then.
  HandReverse* rehearse() {
    MemorySpace& space = *call_.device.space();
    const size_t bytes = plan_.code->local_bytes();
    if (plan_.locals.size == 0) plan_.locals = space.allocate(bytes * (runs_.size() + 1), MemorySpace::Contents::Unset);
    space.clear(plan_.locals.data(), bytes);
    if (call_.modes != nullptr) call_.modes->reset();
    for (size_t task = 0; task < runs_.size(); ++task) {
      Run& run = runs_[task];
      run.locals = call_.modes != nullptr ? call_.modes->locals : plan_.locals.data() + (task + 1) * bytes;
      if (call_.modes == nullptr) space.copy(run.locals, run.locals - bytes, bytes);
      const bool is_wild = has_lost_bound(task);
      if (call_.prepare && !is_wild) call_.prepare(task, run.locals);
      if (call_.prepare && has_been_outgrown()) return &owner_;
      run.range = owner_.code_.range_of(task, call_.parameters, space, run.locals);
      const Plan::Part& part = plan_.parts[task];
      if (is_wild) {
        run.range.axes.fill({0, 1});
      } else if ((part.reverse || part.rehearsal) &&
                 owner_.code_.needs_order(task, call_.device, launch_of(run), Scrutiny::Rewound)) {
        return &owner_.code_.in_order(task)->hand_reverse();
      }
      if (part.rehearsal) rehearse(task, *part.rehearsal);
    }
    return nullptr;
  }

  void reverse(size_t task) {
    if (Runnable* runnable = plan_.parts[task].reverse.get()) {
      Launch launch = launch_of(runs_[task]);
      launch.local_derivatives = plan_.locals.data();
      launch.kept = &runs_[task].kept;
      call_.launcher.run(*runnable, launch);
    }
    runs_[task].overwritten.restore();
  }

  Snapshot save_gradients() const {
    Snapshot saved;
    for (size_t task = 0; task < runs_.size(); ++task) {
      Runnable* runnable = plan_.parts[task].reverse.get();
      if (runnable == nullptr || runs_[task].range.iterations() == 0) continue;
      const std::span<const Box> boxes = runnable->find_boxes(call_.parameters, runs_[task].range);
      for (size_t i = 0; i < boxes.size(); ++i) {
        const Footprint& footprint = runnable->footprints()[i];
        Field* field = fields_[footprint.buffer];
        if (field != nullptr && footprint.writes && footprint.plane == Plane::Gradient)
          saved.save(field->gradient(), boxes[i]);
      }
    }
    return saved;
  }

 private:
  struct Run {
    Range range;
    std::byte* locals = nullptr;
    KeptValues kept;
    Snapshot overwritten;  // In modes there is one set of locals, so a rehearsal saves those that it changes.
  };

  Launch launch_of(const Run& run) const {
    return {.fields = fields_, .parameters = call_.parameters, .locals = run.locals, .range = run.range};
  }

  bool has_been_outgrown() const {
    return std::ranges::any_of(plan_.work, [&](compiler::WorkBuffer work) {
      return work.model >= 0 && fields_[work.buffer]->layout() != fields_[work.model]->layout();
    });
  }

  bool has_lost_bound(size_t task) const {
    const auto is_lost = [&](Bound bound) {
      return bound.kind == Bound::Kind::Local && get(plan_.recovery->local_causes, bound.value) != 0;
    };
    return plan_.recovery &&
           std::ranges::any_of(owner_.kernel_->task(task).axes, [&](const compiler::Task::Axis& axis) {
             return is_lost(axis.begin) || is_lost(axis.end);
           });
  }

  void rehearse(size_t task, Runnable& rehearsal) {
    Run& run = runs_[task];
    if (!kept_ && rehearsal.analysed().task.slot_size != 0)
      kept_ = call_.modes != nullptr ? call_.modes->outer.make_kept_store() : call_.device.make_kept_store();
    if (call_.modes != nullptr && task != 0) {
      run.overwritten = Snapshot(&call_.modes->outer);
      for (const Footprint& footprint : rehearsal.footprints()) {
        if (footprint.writes && std::cmp_less(footprint.buffer, call_.fields.size()))
          run.overwritten.save(*fields_[footprint.buffer], {});
      }
    }
    Launch launch = launch_of(run);
    launch.keep_in = kept_.get();
    launch.kept = &run.kept;
    launch.deterministic =
        owner_.kernel_->shows_order(task) && call_.device.repeats_order(owner_.code_.plain(task), run.range);
    if (plan_.recovery && launch.deterministic)
      field(plan_.recovery->repeats).write(static_cast<int64_t>(task), 0, {1});
    call_.launcher.run(rehearsal, launch);
  }

  HandReverse& owner_;
  Plan& plan_;
  const Call& call_;
  std::vector<Field*> fields_;
  std::vector<std::shared_ptr<Field>> work_;
  std::unique_ptr<KeptStore> kept_;
  std::vector<Run> runs_;
  std::vector<double> blind_;
};

HandReverse::HandReverse(KernelCode& code) : code_(code) {}

HandReverse::~HandReverse() = default;

void HandReverse::analyse() {
  kernel_ = std::make_unique<compiler::UntapedKernel>(code_.kernel());
  forward_.resize(code_.task_count());
  for (const Hazard& hazard : kernel_->hazards()) {
    for (const size_t task : {hazard.reading_task, hazard.writing_task}) {
      if (!forward_[task]) forward_[task] = code_.analyse(kernel_->task(task), Runnable::Boxes::Apart);
    }
  }
  plain_ = make_plan(kernel_->take_plain_reverse());
}

std::unique_ptr<HandReverse::Plan> HandReverse::make_plan(compiler::UntapedReverse reverse) const {
  auto plan = std::make_unique<Plan>();
  plan->code =
      std::make_unique<KernelCode>(code_.backend(), compiler::Kernel{.signature = std::move(reverse.signature)});
  const auto finish = [&](compiler::Task& task) -> std::unique_ptr<Runnable> {
    if (task.body.instructions.empty()) return nullptr;
    std::unique_ptr<Runnable> runnable = plan->code->finish(std::move(task));
    runnable->owner = std::shared_ptr<KernelCode>(code_.shared_from_this(), plan->code.get());
    return runnable;
  };
  for (compiler::UntapedTask& task : reverse.tasks)
    plan->parts.push_back({finish(task.rehearsal), finish(task.reverse)});
  plan->work = std::move(reverse.work);
  plan->recovery = std::move(reverse.recovery);
  return plan;
}

std::optional<compiler::Damage> HandReverse::assess(const Call& call) {
  const std::vector<Hazard>& hazards = kernel_->hazards();
  const bool is_damaged = kernel_->needs_order() || (call.lost_draws && kernel_->needs_draws());
  if (!is_damaged && std::ranges::none_of(hazards, &Hazard::matters)) return std::nullopt;
  std::vector<std::span<const Box>> boxes(forward_.size());
  for (size_t task = 0; task < forward_.size(); ++task) {
    const Range range = widest_range(kernel_->task(task), call.parameters);
    if (forward_[task] && range.iterations() != 0) boxes[task] = forward_[task]->find_boxes(call.parameters, range);
  }
  const auto may_meet = [&](const Hazard& hazard) {
    const auto box_of = [&](size_t task, int access) -> const Box& {
      return boxes[task][forward_[task]->footprint_of(access)];
    };
    return !boxes[hazard.reading_task].empty() && !boxes[hazard.writing_task].empty() &&
           box_of(hazard.reading_task, hazard.read).meets(box_of(hazard.writing_task, hazard.write));
  };
  if (!is_damaged && std::ranges::none_of(hazards, [&](const Hazard& each) { return each.matters && may_meet(each); }))
    return std::nullopt;
  compiler::Damage damage{.lost_draws = call.lost_draws, .is_strict = call.modes != nullptr};
  std::ranges::transform(hazards, std::back_inserter(damage.hazards), may_meet);
  return damage;
}

HandReverse* HandReverse::run_plain(const Call& call) {
  Pass pass(*this, *plain_, call);
  if (HandReverse* again = pass.rehearse()) return again;
  for (size_t task = code_.task_count(); task-- > 0;) pass.reverse(task);
  return nullptr;
}

HandReverse* HandReverse::run_with_recovery(const Call& call, const compiler::Damage& damage) {
  std::unique_ptr<Plan>& plan = recovering_[damage];
  if (!plan) plan = make_plan(kernel_->reverse_with_recovery(damage));
  const compiler::Recovery& recovery = *plan->recovery;
  // No mode sees the passes that only look.
  const Call direct{call.device, call.modes != nullptr ? call.device : call.launcher, call.fields, call.parameters,
                    call.prepare};

  // A blind write may have spoilt what a survey took from the copy, so that is made again without it.
  std::vector<Trust> trust(call.fields.size(), Trust::Copies);
  std::unique_ptr<Pass> pass;
  const auto rehearse = [&](const Pass* before) {
    pass = std::make_unique<Pass>(*this, *plan, direct, before);
    pass->field(recovery.trust).copy_in(reinterpret_cast<const std::byte*>(trust.data()));
    return pass->rehearse();
  };
  for (std::vector<Trust> assumed; std::exchange(assumed, trust) != trust;) {
    if (HandReverse* again = rehearse(nullptr)) return again;
    for (size_t task = 0; task < code_.task_count(); ++task)
      pass->for_each_blind(task, [&](size_t buffer, int32_t /*cause*/) { trust[buffer] = Trust::Nothing; });
  }
  std::ranges::replace(trust, Trust::Copies, Trust::Counts);
  if (HandReverse* again = rehearse(pass.get())) return again;

  int32_t cause = pass->get(recovery.alarm);
  if (cause == 0 && damage.is_strict) return run_plain(call);
  const Snapshot gradients = cause == 0 ? pass->save_gradients() : Snapshot();
  for (size_t task = code_.task_count(); cause == 0 && task-- > 0;) {
    pass->for_each_blind(task, [&](size_t buffer, int32_t blind) {
      const Field& field = *call.fields[buffer];
      if (field.has_gradient() && field.space().differs(field.gradient().region(Box::whole(field.layout())), {}))
        cause = blind;
    });
    if (cause == 0) pass->reverse(task);
  }
  if (cause == 0) cause = pass->get(recovery.alarm);
  if (cause == 0) return nullptr;
  gradients.restore();
  refuse_loss(code_.signature(), recovery.losses[cause - 1]);
}

void HandReverse::run(const Call& call) {
  if (!plain_) analyse();
  if (call.lost_draws && has_random_bounds(code_.signature()))
    refuse_loss(code_.signature(), {compiler::Loss::Kind::Random, -1, 0});
  const std::optional<compiler::Damage> damage = assess(call);
  if (HandReverse* again = damage ? run_with_recovery(call, *damage) : run_plain(call)) again->run(call);
}

}  // namespace pullback::runtime
