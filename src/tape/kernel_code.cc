#include "tape/kernel_code.h"

#include <algorithm>
#include <set>

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/prepare.h"
#include "compiler/autodiff/tangent.h"
#include "compiler/passes/pipeline.h"

namespace pullback::tape {
namespace {

using compiler::Access;
using compiler::Instruction;
using compiler::Op;

std::vector<std::pair<int, int>> find_possible_overwrites(const Runnable& forward) {
  const compiler::Accesses& accesses = forward.analysed().accesses;
  std::set<std::pair<int, int>> pairs;
  for (const Access& store : accesses.all()) {
    if (store.instruction->op != Op::Store) continue;
    for (const int number : accesses.to(store.place())) {
      const Access& other = accesses.all()[number];
      if (accesses.may_follow(other, store) || (forward.analysed().task.ordered && accesses.may_meet(other, store))) {
        pairs.emplace(forward.footprint_of(number), forward.footprint_of(store.number));
      }
    }
  }
  return {pairs.begin(), pairs.end()};
}

void find_varied_writes(const compiler::Signature& signature, TapedForm& form) {
  const compiler::ValueMap<bool> varied = find_varied(signature, form.task);
  std::set<int> seen;
  walk(form.task.body, [&](const Instruction& write) {
    if ((write.op != Op::Store && write.op != Op::Atomic) || write.place.plane != Plane::Primal) return;
    if (!varied.at(write.operands.back()) || !seen.insert(write.place.buffer).second) return;
    if (signature.buffers[write.place.buffer].has_gradient) {
      form.varied_writes.push_back(write.place.buffer);
    } else {
      form.cuts.push_back({write.place.buffer, write.position});
    }
  });
}

}  // namespace

KernelCode::KernelCode(std::shared_ptr<compiler::Backend> backend, compiler::Kernel kernel, bool optimised)
    : backend_(std::move(backend)), kernel_(std::move(kernel)), optimised_(optimised) {
  lower(kernel_);
  for (const compiler::Task& task : kernel_.tasks) {
    walk(task.body, [&](const Instruction& write) {
      if (write.op != Op::Store && write.op != Op::Atomic) return;
      const int buffer = write.place.buffer;
      if (write.place.plane == Plane::Gradient && std::ranges::count(seeded_buffers_, buffer) == 0) {
        seeded_buffers_.push_back(buffer);
      }
      if (signature().buffers[buffer].has_gradient && std::ranges::count(signature().results, buffer) != 0) {
        varied_result_position_ = write.position;
      }
    });
  }
  forms_.resize(task_count());
}

Range KernelCode::range_of(size_t task, std::span<const Scalar> parameters, const Scalar* locals) const {
  const auto evaluate = [&](compiler::Bound bound) {
    if (bound.kind == compiler::Bound::Kind::Constant) return bound.value;
    const Scalar value = bound.kind == compiler::Bound::Kind::Parameter ? parameters[bound.value] : locals[bound.value];
    return static_cast<int32_t>(value.bits);
  };
  Range range;
  for (const auto& [begin, end] : kernel_.tasks[task].axes) range.axes[range.rank++] = {evaluate(begin), evaluate(end)};
  return range;
}

std::unique_ptr<Runnable> KernelCode::finish(compiler::Task task) {
  if (optimised_) optimise(signature(), task);
  return std::make_unique<Runnable>(*backend_, signature(), std::move(task));
}

Runnable& KernelCode::plain(size_t task) {
  if (!forms_[task].plain) forms_[task].plain = finish(kernel_.tasks[task]);
  return *forms_[task].plain;
}

Runnable& KernelCode::tangent(size_t task) {
  if (!forms_[task].tangent) forms_[task].tangent = finish(with_tangents(signature(), kernel_.tasks[task]));
  return *forms_[task].tangent;
}

TapedForm& KernelCode::taped(size_t task) {
  if (forms_[task].taped) return *forms_[task].taped;
  compiler::TapedTask prepared = prepare_for_tape(signature(), kernel_.tasks[task]);
  auto form = std::make_unique<TapedForm>();
  form->task = std::move(prepared.task);
  if (!prepared.same_as_plain) form->own_forward = finish(form->task);
  form->forward = prepared.same_as_plain ? &plain(task) : form->own_forward.get();
  form->widest_reverse = std::make_unique<Runnable>(*backend_, signature(), std::move(prepared.widest_reverse));
  form->possible_overwrites = find_possible_overwrites(*form->forward);
  find_varied_writes(signature(), *form);
  return *(forms_[task].taped = std::move(form));
}

Runnable& KernelCode::reverse(size_t task, const std::vector<compiler::StoreRule>& rules) {
  TapedForm& form = taped(task);
  std::unique_ptr<Runnable>& runnable = form.reverses[rules];
  if (!runnable) runnable = finish(compiler::reverse(signature(), form.task, rules));
  return *runnable;
}

}  // namespace pullback::tape
