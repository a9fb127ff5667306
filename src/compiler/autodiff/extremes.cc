#include "compiler/autodiff/extremes.h"

#include <algorithm>
#include <map>

#include "compiler/autodiff/activity.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/pipeline.h"

namespace pullback::compiler {
namespace {

// A claim's turn is its task, its iteration and the number of that iteration's earlier claims. Claims with the same
// turn are of one iteration, where the first to be reversed takes the whole gradient.
constexpr int kCountBits = 12;
constexpr int kIterationBits = 36;
constexpr size_t kMaxTask = (1 << (63 - kIterationBits - kCountBits)) - 2;

bool keeps_extreme(const Instruction& access) {
  return access.op == Op::Atomic && (access.combine == Op::Min || access.combine == Op::Max) && access.results.empty();
}

Value value_of(Emitter& emitter, Bound bound) {
  if (bound.kind == Bound::Kind::Constant) return emitter.number(Type::I32, bound.value);
  if (bound.kind == Bound::Kind::Local) return emitter.load(Type::I32, {bound.value}, {});
  return emitter.emit(Type::I32, {.op = Op::Param, .immediate = static_cast<uint64_t>(bound.value)});
}

Value first_turn(Emitter& e, size_t number) {
  const Task& task = e.task();
  Value iteration = e.number(Type::I64, 0);
  for (size_t axis = 0; axis < task.axes.size(); ++axis) {
    const Value begin = e.cast(value_of(e, task.axes[axis].begin), Type::I64);
    const Value length = e.apply(Op::Sub, e.cast(value_of(e, task.axes[axis].end), Type::I64), begin);
    iteration = e.apply(Op::Add, e.apply(Op::Mul, iteration, length),
                        e.apply(Op::Sub, e.cast(task.body.arguments[axis], Type::I64), begin));
  }
  iteration = e.apply(Op::Add, iteration, e.constant(Type::I64, {std::min(number, kMaxTask) << kIterationBits}));
  return e.apply(Op::Shl, iteration, e.number(Type::I64, kCountBits));
}

}  // namespace

bool is_extreme(const Instruction& access) { return keeps_extreme(access) && access.immediate == kPassesGradient; }

void set_extremes_aside(const Signature& signature, Task& task) {
  walk(task.body, [&](Instruction& access) {
    if (keeps_extreme(access) && is_differentiable(signature, access) &&
        !is_rehearsed(signature.buffers[access.place.buffer]))
      access.immediate = kPassesGradient;
  });
}

void take_extremes_back(Task& task, int buffer) {
  walk(task.body, [&](Instruction& access) {
    if (is_extreme(access) && access.place.buffer == buffer) access.immediate = 0;
  });
}

void add_claims(Kernel& kernel, WorkBuffers& work) {
  std::map<int, int> claims;
  for (size_t number = 0; number < kernel.tasks.size(); ++number) {
    Task& task = kernel.tasks[number];
    bool has_extremes = false;
    walk(task.body, [&](const Instruction& access) { has_extremes = has_extremes || is_extreme(access); });
    if (!has_extremes) continue;
    Block prologue;
    Emitter top(task, prologue);
    // The largest claim wins, and none is zero.
    const Value first_claim = top.apply(Op::Sub, top.constant(Type::I64, {INT64_MAX}), first_turn(top, number));
    const Variable count = top.declare(top.number(Type::I32, 0));
    rewrite_nested(task, task.body, [&](Emitter& e, Instruction& atomic) {
      if (!is_extreme(atomic)) return e.append(std::move(atomic));
      e.append(atomic);
      const auto [buffer, component, plane] = atomic.place;
      if (!claims.contains(buffer)) claims[buffer] = work.add_like(buffer, Type::I64);
      const Place best{claims.at(buffer), component};
      const std::span<const Value> indices = atomic.indices();
      const Value value = atomic.operands.back();
      const Value stored = e.emit(value.type, {.op = Op::Load,
                                               .operands = {indices.begin(), indices.end()},
                                               .immediate = kPassesGradient,
                                               .place = atomic.place});
      e.when(e.apply(Op::Eq, value, stored), [&] {
        const Value claim = e.apply(Op::Sub, first_claim, e.cast(e.get(count), Type::I64));
        e.set(count, e.apply(Op::Min, e.apply(Op::Add, e.get(count), e.number(Type::I32, 1)),
                             e.number(Type::I32, (1 << kCountBits) - 1)));
        e.atomic(Op::Max, best, indices, claim);
        e.when(e.apply(Op::Eq, e.load(Type::I64, best, indices), claim), [&] {
          e.emit({.op = Op::Store, .operands = atomic.operands, .immediate = kCredit, .place = atomic.place});
        });
      });
    });
    task.body.insert(0, std::move(prologue));
    clean_up(kernel.signature, task);
  }
}

}  // namespace pullback::compiler
