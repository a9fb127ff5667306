#include "compiler/analysis/ranges.h"

#include <algorithm>
#include <ranges>

namespace pullback::compiler {
namespace {

// The two values that bound one of an instruction's `I32` values, or none if we cannot bound it.
std::vector<Value> inputs_of(const Instruction& definition, Value value) {
  const std::vector<Value>& operands = definition.operands;
  switch (definition.op) {
    case Op::Neg:
    case Op::Abs:
    case Op::Add:
    case Op::Sub:
    case Op::Mul:
    case Op::FloorDiv:
    case Op::Mod:
    case Op::Min:
    case Op::Max:
    case Op::And: return {operands.front(), operands.back()};
    case Op::Select: return {operands[1], operands[2]};
    case Op::Loop:
      if (value == definition.regions[0].arguments[0]) return {operands[0], operands[1]};
      return {};
    default: return {};
  }
}

int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

template <class Combine>
Interval over_corners(Interval a, Interval b, const Combine& combine) {
  const auto [low, high] =
      std::minmax({combine(a.low, b.low), combine(a.low, b.high), combine(a.high, b.low), combine(a.high, b.high)});
  return {low, high};
}

}  // namespace

IndexRanges::IndexRanges(const Task& task) {
  std::vector<std::pair<const Instruction*, Value>> definitions;
  ValueMap<bool> needed;
  walk(task.body, [&](const Instruction& instruction) {
    if (is_access(instruction.op)) {
      for (const Value index : instruction.indices()) needed[index] = true;
    } else if (instruction.op == Op::Loop) {
      definitions.emplace_back(&instruction, instruction.regions[0].arguments[0]);
      for (const Value bound : std::span(instruction.operands).first(2)) needed[bound] = bound.type == Type::I32;
    } else if (is_pure(instruction.op)) {
      definitions.emplace_back(&instruction, instruction.result());
    }
  });
  for (const auto& [definition, value] : std::views::reverse(definitions)) {
    if (!needed.at(value)) continue;
    for (const Value input : inputs_of(*definition, value)) needed[input] = true;
  }

  const auto add_step = [&](Value value, Step step) {
    slots_[value] = static_cast<int>(steps_.size());
    if (!step.fixed) changing_.push_back(slots_[value]);
    steps_.push_back(step);
  };
  std::vector<Interval> iterations(task.axes.size());
  for (size_t axis = 0; axis < task.axes.size(); ++axis) {
    const auto [begin, end] = task.axes[axis];
    add_step(task.body.arguments[axis],
             {.op = Op::Parallel,
              .a = static_cast<int32_t>(axis),
              .fixed = begin.kind == Bound::Kind::Constant && end.kind == Bound::Kind::Constant});
    if (begin.kind == Bound::Kind::Constant) iterations[axis].low = begin.value;
    if (end.kind == Bound::Kind::Constant)
      iterations[axis].high = std::max(iterations[axis].low, int64_t{end.value} - 1);
  }
  for (const auto& [definition, value] : definitions) {
    if (!needed.at(value)) continue;
    const std::vector<Value> inputs = inputs_of(*definition, value);
    if (!inputs.empty()) {
      add_step(value, {definition->op, slot(inputs[0]), slot(inputs[1]), is_fixed(inputs[0]) && is_fixed(inputs[1])});
    } else if (definition->op == Op::Const || definition->op == Op::Param) {
      add_step(value, {.op = definition->op,
                       .a = static_cast<int32_t>(definition->immediate),
                       .fixed = definition->op == Op::Const});
    }
  }
  for (const Step step : steps_) always_.push_back(evaluate(step, {}, iterations, always_));
}

void IndexRanges::evaluate(std::span<const Scalar> parameters, std::span<const Interval> iterations,
                           std::vector<Interval>& bounds) const {
  if (bounds.empty()) bounds = always_;
  for (const int step : changing_) bounds[step] = evaluate(steps_[step], parameters, iterations, bounds);
}

Interval IndexRanges::evaluate(Step step, std::span<const Scalar> parameters, std::span<const Interval> iterations,
                               std::span<const Interval> bounds) {
  switch (step.op) {
    case Op::Undef: return {};
    case Op::Const: return {step.a, step.a};
    case Op::Param:
      return parameters.empty() ? Interval{} : Interval{parameters[step.a].as_int(), parameters[step.a].as_int()};
    case Op::Parallel: return iterations[step.a];
    default: {
      const Interval exact = apply(step.op, bounds[step.a], bounds[step.b]);
      const bool wraps = exact.low < Interval{}.low || exact.high > Interval{}.high;
      return wraps ? Interval{} : exact;
    }
  }
}

Interval IndexRanges::apply(Op op, Interval a, Interval b) {
  switch (op) {
    case Op::Neg: return {-a.high, -a.low};
    case Op::Abs: return {std::max({a.low, -a.high, int64_t{0}}), std::max(-a.low, a.high)};
    case Op::Add: return {a.low + b.low, a.high + b.high};
    case Op::Sub: return {a.low - b.high, a.high - b.low};
    case Op::Mul: return over_corners(a, b, [](int64_t x, int64_t y) { return x * y; });
    case Op::FloorDiv: return b.low > 0 ? over_corners(a, b, floor_divide) : Interval{};
    case Op::Mod:
      if (b.low <= 0) return {};
      // Within one period the remainder is a shift, which keeps `t % 2` exact for ping-pong buffers.
      if (const int64_t period = floor_divide(a.low, b.low); b.low == b.high && period == floor_divide(a.high, b.low)) {
        return {a.low - period * b.low, a.high - period * b.low};
      }
      return {0, b.high - 1};
    case Op::Min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::And:
      if (a.low == a.high && b.low == b.high) return {a.low & b.low, a.low & b.low};
      return b.low >= 0 ? Interval{0, b.high} : Interval{};
    case Op::Select: return {std::min(a.low, b.low), std::max(a.high, b.high)};
    case Op::Loop: return {a.low, std::max(a.low, b.high - 1)};
    default: return {};
  }
}

}  // namespace pullback::compiler
