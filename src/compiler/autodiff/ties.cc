// Expand a result y of the marked values in the gap h. Its derivative has a term (dy/dturn) t / h, and dy/dturn is zero
// at the tie if y does not depend on which singular vectors were chosen. By l'Hopital's rule, what remains is
// (d2y / dturn dh) t. For any other y the true derivative is infinite, and that term is dropped.
//
// So we compute the *slope* dy/dh as forward mode would, but from *twins* of the values, which have a derivative only
// through the turns. The slope's own derivative is then the missing term, and it is grafted onto y where y leaves the
// task. It is also grafted where y enters another decomposition, which keeps their ties apart.
//
// Marked values that are stored as they are cannot be followed further. There a `Spread` gets the derivative of its
// `d`, by which the front end can make the stored matrices consistent among themselves.
#include "compiler/autodiff/ties.h"

#include "compiler/autodiff/activity.h"
#include "compiler/autodiff/companions.h"

namespace pullback::compiler {
namespace {

bool is_mark(Op op) { return op == Op::Spread || op == Op::Turn; }

// What depends on the results of `source`, short of the next decomposition.
ValueMap<bool> downstream_of(const Task& task, Op source) {
  ValueMap<std::vector<Value>> dependents = find_dependents(task);
  std::vector<Value> sources;
  walk(task.body, [&](const Instruction& instruction) {
    if (instruction.op == source) sources.push_back(instruction.result());
    if (instruction.op != Op::Graft) return;
    for (const Value operand : instruction.operands) std::erase(dependents[operand], instruction.result());
  });
  return follow(dependents, std::move(sources));
}

Value detach(Emitter& emitter, Value value) {
  return emitter.emit(value.type, {.op = Op::Bitcast, .operands = {value}});
}

class TieResolver {
 public:
  explicit TieResolver(Task& task)
      : task_(task),
        twins_{.exists = downstream_of(task, Op::Turn), .otherwise = detach},
        slopes_{.exists = downstream_of(task, Op::Spread)} {}

  void extend(Block& block) {
    rewrite_block(task_, block, [&](Emitter& emitter, Instruction& instruction) {
      if (!instruction.regions.empty()) {
        return carry_through(emitter, instruction, {&twins_, &slopes_}, [&](Block& region) { extend(region); });
      }
      if (is_access(instruction.op) || is_mark(instruction.op) || instruction.op == Op::Graft) {
        for (Value& operand : instruction.operands) operand = completed(emitter, operand);
      }
      if (is_mark(instruction.op)) return replace_mark(emitter, instruction);
      emitter.append(instruction);
      if (instruction.results.empty()) return;
      if (twins_.exists.at(instruction.result())) add_twin(emitter, instruction);
      if (slopes_.exists.at(instruction.result())) {
        add_tangent(emitter, instruction, slopes_, [&](Value value) { return twin(emitter, value); });
      }
    });
  }

 private:
  Value twin(Emitter& emitter, Value value) const { return is_float(value.type) ? twins_.of(emitter, value) : value; }

  Value completed(Emitter& emitter, Value value) const {
    if (!slopes_.exists.at(value)) return value;
    const Value direction = directions_.at(value);
    return emitter.apply(Op::Graft, value, direction ? direction : slopes_.of(emitter, value));
  }

  void replace_mark(Emitter& emitter, const Instruction& mark) {
    const Value result = mark.result();
    const Value value = mark.operands[0];
    emitter.emit({.op = Op::Cast, .results = {result}, .operands = {value}});
    Value turned = detach(emitter, value);
    Value slope = emitter.number(result.type, 0);
    if (mark.op == Op::Turn) {
      turned = emitter.apply(Op::Graft, turned, mark.operands[1]);
    } else {
      directions_[result] = mark.operands[1];
      slope = detach(emitter, mark.operands[1]);
    }
    twins_.define(emitter, result, turned);
    slopes_.define(emitter, result, slope);
  }

  void add_twin(Emitter& emitter, const Instruction& instruction) {
    Instruction copy{.op = instruction.op};
    for (const Value operand : instruction.operands) copy.operands.push_back(twin(emitter, operand));
    twins_.define(emitter, instruction.result(), emitter.emit(instruction.result().type, std::move(copy)));
  }

  Task& task_;
  Companions twins_;
  Companions slopes_;
  ValueMap<Value> directions_;  // The `d` of each `Spread`.
};

}  // namespace

bool resolve_ties(Task& task) {
  bool marked = false;
  walk(task.body, [&](const Instruction& instruction) { marked |= is_mark(instruction.op); });
  if (marked) TieResolver(task).extend(task.body);
  return marked;
}

}  // namespace pullback::compiler
