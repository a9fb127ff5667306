#include "runtime/programs/kernel_code.h"

#include <algorithm>
#include <set>

#include "compiler/analysis/overwrites.h"
#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/boundaries.h"
#include "compiler/autodiff/float_bits.h"
#include "compiler/autodiff/prepare.h"
#include "compiler/autodiff/tangent.h"
#include "compiler/autodiff/validate.h"
#include "compiler/passes/pipeline.h"
#include "compiler/sparse/paging.h"
#include "runtime/programs/hand_reverse.h"

namespace pullback::runtime {
namespace {

using compiler::Instruction;

std::vector<std::pair<int, int>> find_possible_overwrites(const Runnable& forward) {
  std::set<std::pair<int, int>> pairs;
  for (const auto& [access, store] : find_overwrites(forward.analysed().task, forward.analysed().accesses)) {
    pairs.emplace(forward.footprint_of(access), forward.footprint_of(store));
  }
  return {pairs.begin(), pairs.end()};
}

Range evaluate_range(const compiler::Task& task, std::span<const Scalar> parameters, MemorySpace& space,
                     std::byte* locals) {
  const auto evaluate = [&](compiler::Bound bound) {
    if (bound.kind == compiler::Bound::Kind::Constant) return bound.value;
    if (bound.kind == compiler::Bound::Kind::Parameter) return static_cast<int32_t>(parameters[bound.value].bits);
    int32_t value = 0;
    space.download({locals + bound.value * sizeof(Scalar), Type::I32, 1}, reinterpret_cast<std::byte*>(&value));
    return value;
  };
  Range range;
  for (const auto& [begin, end] : task.axes) range.axes[range.rank++] = {evaluate(begin), evaluate(end)};
  return range;
}

}  // namespace

KernelCode::KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel)
    : backend_(std::move(backend)), kernel_(std::move(kernel)) {
  std::set<int> written;
  std::set<int> varied_buffers;
  std::set<int> deactivated;
  std::set<compiler::FlatPlane> planes;
  for (size_t task = 0; task < task_count(); ++task) {
    const compiler::ValueMap<bool> varied = find_varied(signature(), kernel_.tasks[task]);
    writes_float_bits_ = writes_float_bits_ || !find_bit_flows(kernel_.tasks[task], varied).empty();
    bool seeds = false;
    walk(kernel_.tasks[task].body, [&](const Instruction& instruction) {
      const auto [buffer, component, plane] = instruction.place;
      if (is_access(instruction.op) && plane != Plane::Primal) planes.insert({buffer, plane});
      if (!is_write(instruction.op)) return;
      varies_planes_ = varies_planes_ || (plane != Plane::Primal && varied.at(instruction.operands.back()));
      seeds = seeds || plane == Plane::Gradient;
      if (plane != Plane::Primal || signature().buffers[buffer].is_local) return;
      written.insert(buffer);
      if (instruction.immediate == compiler::kDeactivates) deactivated.insert(buffer);
      if (varied.at(instruction.operands.back())) varied_buffers.insert(buffer);
    });
    if (seeds) seeding_tasks_.push_back(task);
  }
  written_buffers_.assign(written.begin(), written.end());
  varied_buffers_.assign(varied_buffers.begin(), varied_buffers.end());
  deactivated_buffers_.assign(deactivated.begin(), deactivated.end());
  used_planes_.assign(planes.begin(), planes.end());
  forms_.resize(task_count());
  guards_.resize(task_count());
  if (std::ranges::any_of(signature().buffers, &compiler::Buffer::is_local))
    local_bytes_ = signature().buffers.size() * sizeof(Scalar);
}

KernelCode::KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel, OnRace on_race)
    : KernelCode(std::move(backend), std::move(kernel)) {
  for (size_t task = 0; task < task_count(); ++task)
    guards_[task] = make_race_guard(kernel_, task, written_buffers_, on_race);
  for (auto& [task, native] : std::exchange(kernel_.native_tasks, {})) forms_[task].native = finish(std::move(native));
}

KernelCode::KernelCode(const KernelCode& original, compiler::Kernel kernel)
    : KernelCode(original.backend_, std::move(kernel)) {
  guards_ = original.guards_;
  guarded_buffers_ = original.guarded_buffers_;
}

KernelCode::~KernelCode() = default;

Range KernelCode::range_of(size_t task, std::span<const Scalar> parameters, MemorySpace& space,
                           std::byte* locals) const {
  return evaluate_range(kernel_.tasks[task], parameters, space, locals);
}

std::unique_ptr<Runnable> KernelCode::analyse(compiler::Task task, Runnable::Boxes boxes) {
  auto runnable = std::make_unique<Runnable>(*backend_, signature(), std::move(task), boxes);
  runnable->owner = weak_from_this();
  return runnable;
}

std::unique_ptr<Runnable> KernelCode::finish(compiler::Task task) {
  compiler::Task source = task;
  optimise(signature(), task);
  std::unique_ptr<Runnable> runnable = analyse(std::move(task));
  sources_[runnable.get()] = {std::move(source), FlatCode()};
  return runnable;
}

const FlatCode& KernelCode::flat_form_of(const Runnable& runnable) {
  KernelCode& owner = *std::static_pointer_cast<KernelCode>(runnable.owner.lock());
  auto& [source, flat] = owner.sources_.at(&runnable);
  if (flat.code) return flat;
  compiler::FlatTask task = flatten_task(owner.signature(), source);
  const auto make = [&](compiler::Kernel& kernel) {
    return std::make_shared<KernelCode>(owner.backend_, std::move(kernel));
  };
  // Where many iterations store one constant, their reverses meet in its shadow. Only a derivative of that can tell.
  const bool may_race = std::ranges::count(task.planes, Plane::Shadow, &compiler::FlatPlane::plane) != 0;
  return flat = {may_race ? std::make_shared<KernelCode>(owner.backend_, std::move(task.kernel), OnRace::RunInOrder)
                          : make(task.kernel),
                 task.planes,
                 task.first_bound,
                 task.spills,
                 task.slots,
                 task.count ? make(*task.count) : nullptr,
                 task.count_writes};
}

void KernelCode::run(size_t task, Device& device, const Launch& launch, Scrutiny scrutiny) {
  if (!needs_order(task, device, launch, scrutiny)) {
    // The threads of a GPU's block come to an atomic in any order.
    Runnable* native = launch.deterministic ? nullptr : forms_[task].native.get();
    if (native == nullptr) return device.run(plain(task), launch);
    native->owner = weak_from_this();
    Launch in_blocks = launch;
    in_blocks.range = evaluate_range(native->analysed().task, launch.parameters, *device.space(), launch.locals);
    return device.run(*native, in_blocks);
  }
  if (scrutiny == Scrutiny::Text && guards_[task]->run_in_stretches(device, launch)) return;
  device.run(in_order(task)->plain(task), launch);
}

Runnable& KernelCode::plain(size_t task) {
  if (!forms_[task].plain) forms_[task].plain = finish(kernel_.tasks[task]);
  return *forms_[task].plain;
}

TapedForm& KernelCode::taped(size_t task) {
  if (forms_[task].taped) return *forms_[task].taped;
  compiler::TapedTask prepared = prepare_for_tape(signature(), kernel_.tasks[task]);
  auto form = std::make_unique<TapedForm>();
  form->task = std::move(prepared.task);
  walk(form->task.body, [&](const Instruction& each) { form->has_grafts |= each.op == compiler::Op::Graft; });
  if (!prepared.same_as_plain) form->own_forward = finish(form->task);
  form->forward = prepared.same_as_plain ? &plain(task) : form->own_forward.get();
  form->widest_reverse = analyse(std::move(prepared.widest_reverse));
  form->possible_overwrites = find_possible_overwrites(*form->forward);
  return *(forms_[task].taped = std::move(form));
}

Runnable& KernelCode::reverse(size_t task, const std::vector<compiler::StoreRule>& rules,
                              compiler::LongLoops long_loops) {
  TapedForm& form = taped(task);
  std::unique_ptr<Runnable>& runnable = form.reverses[{rules, long_loops}];
  if (!runnable) runnable = finish(compiler::reverse(signature(), form.task, rules, long_loops));
  return *runnable;
}

HandReverse& KernelCode::hand_reverse() {
  if (!hand_reverse_) hand_reverse_ = std::make_unique<HandReverse>(*this);
  return *hand_reverse_;
}

Flows& KernelCode::flows(size_t task) {
  std::unique_ptr<Flows>& flows = forms_[task].flows;
  if (!flows) flows = std::make_unique<Flows>(analyse(kernel_.tasks[task], Runnable::Boxes::Apart));
  return *flows;
}

template <class Change>
const std::shared_ptr<KernelCode>& KernelCode::derive(std::shared_ptr<KernelCode>& place, const Change& change) {
  if (!place) {
    compiler::Kernel changed = kernel_;
    change(changed);
    place = std::make_shared<KernelCode>(*this, std::move(changed));
  }
  return place;
}

const std::shared_ptr<KernelCode>& KernelCode::validating() { return derive(validating_, compiler::add_access_checks); }

const std::shared_ptr<KernelCode>& KernelCode::clearing() {
  return derive(clearing_, compiler::clear_gradients_on_deactivation);
}

const std::shared_ptr<KernelCode>& KernelCode::tangent() {
  return derive(tangent_, [](compiler::Kernel& kernel) {
    for (compiler::Task& task : kernel.tasks) task = with_tangents(kernel.signature, std::move(task));
  });
}

const std::shared_ptr<KernelCode>& KernelCode::tracking(const std::vector<int>& parameters) {
  return derive(tracking_[parameters], [&](compiler::Kernel& kernel) { track_parameters(kernel, parameters); });
}

const std::shared_ptr<KernelCode>& KernelCode::with_only_cuts(const std::vector<bool>& cutting) {
  return derive(with_only_cuts_[cutting], [&](compiler::Kernel& kernel) { keep_only_cuts(kernel, cutting); });
}

const FlatCode& KernelCode::flat(bool exposes_locals) {
  FlatCode& form = flat_.at(exposes_locals ? 1 : 0);
  derive(form.code, [&](compiler::Kernel& kernel) {
    if (exposes_locals) expose_locals(kernel.signature);
    form.planes = flatten_planes(kernel);
  });
  return form;
}

const std::shared_ptr<KernelCode>& KernelCode::in_order(size_t task) {
  std::shared_ptr<KernelCode>& code = forms_[task].in_order;
  if (!code) {
    compiler::Kernel ordered = kernel_;
    ordered.tasks[task].ordered = true;
    code = std::make_shared<KernelCode>(*this, std::move(ordered));
    code->guards_[task] = nullptr;
  }
  return code;
}

}  // namespace pullback::runtime
