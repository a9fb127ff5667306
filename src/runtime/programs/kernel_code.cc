#include "runtime/programs/kernel_code.h"

#include <algorithm>
#include <set>

#include "compiler/analysis/overwrites.h"
#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/prepare.h"
#include "compiler/autodiff/tangent.h"
#include "compiler/autodiff/validate.h"
#include "compiler/passes/pipeline.h"

namespace pullback::runtime {
namespace {

using compiler::Instruction;
using compiler::Op;

std::vector<std::pair<int, int>> find_possible_overwrites(const Runnable& forward) {
  std::set<std::pair<int, int>> pairs;
  for (const auto& [access, store] : find_overwrites(forward.analysed().task, forward.analysed().accesses)) {
    pairs.emplace(forward.footprint_of(access), forward.footprint_of(store));
  }
  return {pairs.begin(), pairs.end()};
}

// Within a task its writes come first, since a loop may read what a later statement wrote.
void add_links(const compiler::Signature& signature, const compiler::Task& task, std::vector<KernelCode::Link>& links) {
  using Kind = KernelCode::Link::Kind;
  const compiler::ValueMap<bool> varied = find_varied(signature, task);
  std::map<std::pair<bool, int>, KernelCode::Link> found;
  walk(task.body, [&](const Instruction& access) {
    if (!is_access(access.op) || access.place.plane != Plane::Primal) return;
    const int number = access.place.buffer;
    const compiler::Buffer& buffer = signature.buffers[number];
    const auto add = [&](Kind kind) {
      found.try_emplace({kind == Kind::Read, number}, KernelCode::Link{kind, number, access.position});
    };
    if (!access.results.empty() && !buffer.is_local && !buffer.has_gradient && is_float(buffer.type)) add(Kind::Read);
    if (access.op == Op::Load || !varied.at(access.operands.back())) return;
    if (!buffer.is_local) add(Kind::VariedWrite);
    if (std::ranges::count(signature.results, number) != 0) add(Kind::VariedResult);
  });
  for (const auto& [key, link] : found) links.push_back(link);
}

}  // namespace

KernelCode::KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel, bool optimised)
    : backend_(std::move(backend)), kernel_(std::move(kernel)), optimised_(optimised) {
  std::set<int> written;
  for (size_t task = 0; task < task_count(); ++task) {
    add_links(signature(), kernel_.tasks[task], links_);
    bool seeds = false;
    walk(kernel_.tasks[task].body, [&](const Instruction& instruction) {
      if (instruction.op != Op::Store && instruction.op != Op::Atomic) return;
      const auto [buffer, component, plane] = instruction.place;
      seeds = seeds || plane == Plane::Gradient;
      if (plane == Plane::Primal && !signature().buffers[buffer].is_local) written.insert(buffer);
    });
    if (seeds) seeding_tasks_.push_back(task);
  }
  written_buffers_.assign(written.begin(), written.end());
  forms_.resize(task_count());
  if (std::ranges::any_of(signature().buffers, &compiler::Buffer::is_local))
    local_bytes_ = signature().buffers.size() * sizeof(Scalar);
}

KernelCode::KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel, bool optimised,
                       OnRace on_race)
    : KernelCode(std::move(backend), std::move(kernel), optimised) {
  for (size_t task = 0; task < task_count(); ++task)
    guards_.push_back(make_race_guard(kernel_, task, written_buffers_, on_race));
}

KernelCode::KernelCode(const KernelCode& original, compiler::Kernel kernel)
    : KernelCode(original.backend_, std::move(kernel), original.optimised_) {
  guards_ = original.guards_;
}

Range KernelCode::range_of(size_t task, std::span<const Scalar> parameters, MemorySpace& space,
                           std::byte* locals) const {
  const auto evaluate = [&](compiler::Bound bound) {
    if (bound.kind == compiler::Bound::Kind::Constant) return bound.value;
    if (bound.kind == compiler::Bound::Kind::Parameter) return static_cast<int32_t>(parameters[bound.value].bits);
    int32_t value = 0;
    space.download({locals + bound.value * sizeof(Scalar), Type::I32, 1}, reinterpret_cast<std::byte*>(&value));
    return value;
  };
  Range range;
  for (const auto& [begin, end] : kernel_.tasks[task].axes) range.axes[range.rank++] = {evaluate(begin), evaluate(end)};
  return range;
}

std::unique_ptr<Runnable> KernelCode::analyse(compiler::Task task, Runnable::Boxes boxes) {
  auto runnable = std::make_unique<Runnable>(*backend_, signature(), std::move(task), boxes);
  runnable->owner = weak_from_this();
  return runnable;
}

std::unique_ptr<Runnable> KernelCode::finish(compiler::Task task) {
  if (optimised_) optimise(signature(), task);
  return analyse(std::move(task));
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
  if (!prepared.same_as_plain) form->own_forward = finish(form->task);
  form->forward = prepared.same_as_plain ? &plain(task) : form->own_forward.get();
  form->widest_reverse = analyse(std::move(prepared.widest_reverse));
  form->possible_overwrites = find_possible_overwrites(*form->forward);
  return *(forms_[task].taped = std::move(form));
}

Runnable& KernelCode::reverse(size_t task, const std::vector<compiler::StoreRule>& rules) {
  TapedForm& form = taped(task);
  std::unique_ptr<Runnable>& runnable = form.reverses[rules];
  if (!runnable) runnable = finish(compiler::reverse(signature(), form.task, rules));
  return *runnable;
}

HandReverse& KernelCode::hand_reverse() {
  if (!hand_reverse_) hand_reverse_ = std::make_unique<HandReverse>(*this);
  return *hand_reverse_;
}

const std::shared_ptr<KernelCode>& KernelCode::validating() {
  if (!validating_) {
    compiler::Kernel checked = kernel_;
    add_access_checks(checked);
    validating_ = std::make_shared<KernelCode>(*this, std::move(checked));
  }
  return validating_;
}

const std::shared_ptr<KernelCode>& KernelCode::tangent() {
  if (!tangent_) {
    compiler::Kernel extended{signature()};
    for (const compiler::Task& task : kernel_.tasks) extended.tasks.push_back(with_tangents(signature(), task));
    tangent_ = std::make_shared<KernelCode>(*this, std::move(extended));
  }
  return tangent_;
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
