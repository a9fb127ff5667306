#include <algorithm>
#include <map>

#include "compiler/analysis/sources.h"
#include "compiler/ir/emitter.h"
#include "compiler/passes/passes.h"

namespace pullback::compiler {
namespace {

// By a store's number, the axes along which all iterations make just the same one.
std::vector<Sources> find_repeated_stores(const Signature& signature, const Task& task) {
  const Accesses accesses(task);
  const Dependences dependences(signature, task, accesses);
  const ValueMap<const Instruction*> definitions = find_definitions(task);
  std::map<Place, bool> only_stored;
  for (const Access& access : accesses.all())
    only_stored.try_emplace(access.place(), true).first->second &= access.instruction->op == Op::Store;
  std::vector<Sources> repeats;
  for (const Access& store : accesses.all()) {
    if (store.instruction->op != Op::Store) continue;
    const Value value = store.instruction->operands.back();
    const bool is_constant = definitions.at(value) != nullptr && definitions.at(value)->op == Op::Const;
    const Sources sources = dependences.of(value) | dependences.of_address(store) | dependences.of_control(store);
    const Sources unused = ~sources & ((1 << task.axes.size()) - 1);
    repeats.push_back(only_stored.at(store.place()) && !is_constant ? unused : 0);
  }
  return repeats;
}

Value value_of(Emitter& emitter, Bound bound) {
  if (bound.kind == Bound::Kind::Constant) return emitter.number(Type::I32, bound.value);
  if (bound.kind == Bound::Kind::Local) return emitter.load(Type::I32, {.buffer = bound.value}, {});
  return emitter.emit(Type::I32, {.op = Op::Param, .immediate = static_cast<uint64_t>(bound.value)});
}

}  // namespace

bool store_once(const Signature& signature, Task& task) {
  if (task.axes.empty()) return false;
  const std::vector<Sources> repeats = find_repeated_stores(signature, task);
  if (std::ranges::count(repeats, 0) == std::ssize(repeats)) return false;

  Block prologue;
  Emitter top(task, prologue);
  std::vector<Value> is_last;
  for (size_t axis = 0; axis < task.axes.size(); ++axis) {
    const Value last = top.apply(Op::Sub, value_of(top, task.axes[axis].end), top.number(Type::I32, 1));
    is_last.push_back(top.apply(Op::Eq, task.body.arguments[axis], last));
  }
  auto next = repeats.begin();
  rewrite_nested(task, task.body, [&](Emitter& emitter, Instruction& instruction) {
    const Sources axes = instruction.op == Op::Store ? *next++ : 0;
    if (axes == 0) return emitter.append(std::move(instruction));
    Value chosen = emitter.number(Type::Bool, 1);
    for (size_t axis = 0; axis < is_last.size(); ++axis) {
      if ((axes >> axis & 1) != 0) chosen = emitter.apply(Op::And, chosen, is_last[axis]);
    }
    emitter.when(chosen, [&] { emitter.append(std::move(instruction)); });
  });
  task.body.insert(0, std::move(prologue));
  return true;
}

}  // namespace pullback::compiler
