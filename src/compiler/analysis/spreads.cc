#include "compiler/analysis/spreads.h"

#include <algorithm>

namespace pullback::compiler {
namespace {

// A loop that hands values down a long chain of variables would need a visit for each.
constexpr int kMaxVisits = 16;

Value stack_key(const Instruction& push_or_pop) { return {static_cast<int32_t>(push_or_pop.immediate)}; }

}  // namespace

Spreads::Spreads(const Task& task, std::span<const Spread> indices) : definitions_(find_definitions(task)) {
  for (size_t axis = 0; axis < indices.size(); ++axis) spreads_[task.body.arguments[axis]] = indices[axis];
  if (!std::ranges::all_of(indices, &Spread::is_uniform)) visit(task.body);
}

bool Spreads::is(Value value, Op op) const {
  return definitions_.at(value) != nullptr && definitions_.at(value)->op == op;
}

bool Spreads::all_uniform(std::span<const Value> values) const {
  return std::ranges::all_of(values, [&](Value value) { return of(value).is_uniform(); });
}

bool Spreads::diverges(const Instruction& loop) const {
  return !all_uniform(std::span(loop.operands).first(2)) || !of(loop.regions[0].yields[0]).is_uniform();
}

void Spreads::visit(const Block& block) {
  for (const Instruction& instruction : block.instructions) {
    if (instruction.op == Op::If) {
      visit_branch(instruction);
    } else if (instruction.op == Op::Loop) {
      visit_loop(instruction);
    } else if (instruction.op == Op::Push) {
      pushed_[stack_key(instruction)] = of(instruction.operands[0]);
    } else if (!instruction.results.empty()) {
      spreads_[instruction.result()] = derive(instruction);
    }
  }
}

void Spreads::visit_branch(const Instruction& branch) {
  for (const Block& arm : branch.regions) visit(arm);
  for (size_t i = 0; i < branch.results.size(); ++i) {
    const Value a = branch.regions[0].yields[i];
    const Value b = branch.regions[1].yields[i];
    Spread spread = Spread::varying();
    if (is_undefined(a) || is_undefined(b)) {
      spread = of(is_undefined(a) ? b : a);
    } else if (all_uniform(branch.operands) && of(a) == of(b)) {
      spread = of(a);
    }
    spreads_[branch.results[i]] = spread;
  }
}

// Carried values start out uniform, and the body is visited again until none of them turns out to vary.
void Spreads::visit_loop(const Instruction& loop) {
  const Block& body = loop.regions[0];
  spreads_[body.arguments[0]] = of(loop.operands[0]);
  int visits = 0;
  do {
    visit(body);
  } while (widen_carried(loop, /*all=*/++visits > kMaxVisits));
  for (size_t i = 0; i < loop.results.size(); ++i) {
    spreads_[loop.results[i]] = diverges(loop) ? Spread::varying() : of(body.arguments[i + 1]);
  }
}

// The lanes still in an ascending loop have all made the same trips, so what it carries can be uniform although its
// results are not. Lanes join a descending loop at different trips. Gives whether anything changed.
bool Spreads::widen_carried(const Instruction& loop, bool all) {
  const Block& body = loop.regions[0];
  all = all || (loop.descending && diverges(loop));
  bool changed = false;
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const Value carried = body.arguments[i + 1];
    const bool uniform = !all && of(loop.initial()[i]).is_uniform() && of(body.yields[i + 1]).is_uniform();
    if (uniform || of(carried).is_varying()) continue;
    spreads_[carried] = Spread::varying();
    changed = true;
  }
  return changed;
}

Spread Spreads::derive(const Instruction& instruction) const {
  const std::vector<Value>& operands = instruction.operands;
  if (instruction.op == Op::Pop) return pushed_.at(stack_key(instruction));
  if (instruction.op == Op::Keep) return of(operands[0]);
  if (instruction.op == Op::Restore || instruction.op == Op::Atomic) return Spread::varying();
  if (all_uniform(operands)) return {};
  if (std::ranges::any_of(operands, [&](Value operand) { return of(operand).is_varying(); })) return Spread::varying();
  const auto a = static_cast<uint32_t>(of(operands.front()).stride);
  const auto b = static_cast<uint32_t>(of(operands.back()).stride);
  switch (instruction.op) {
    case Op::Neg: return Spread::with_stride(-a);
    case Op::Add: return Spread::with_stride(a + b);
    case Op::Sub: return Spread::with_stride(a - b);
    case Op::Mul:
      if (!is_constant(operands[1])) return Spread::varying();
      return Spread::with_stride(a * static_cast<uint32_t>(definitions_.at(operands[1])->immediate));
    default: return Spread::varying();
  }
}

}  // namespace pullback::compiler
