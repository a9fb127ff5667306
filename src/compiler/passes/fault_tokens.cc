#include "compiler/passes/fault_tokens.h"

#include <ranges>

#include "compiler/ir/faults.h"
#include "compiler/passes/rare_branches.h"

namespace pullback::compiler {
namespace {

// How many operations before a loop's bound are looked at.
constexpr int kStepsPerBound = 16;

// A parallel loop becomes a nest of serial ones, and what a `Doubt` depends on becomes an index, so that all get
// ranges.
Task outline_of(Task task) {
  rewrite_nested(task, task.body, [](Emitter& emitter, Instruction& instruction) {
    std::vector<Value>& operands = instruction.operands;
    if (instruction.op == Op::Parallel) {
      Block& body = instruction.regions[0];
      for (size_t axis = 0; axis < body.arguments.size(); ++axis)
        emitter.loop(operands[2 * axis], operands[2 * axis + 1], {.arguments = {body.arguments[axis]}});
      for (Instruction& inner : body.instructions) emitter.append(std::move(inner));
      return;
    }
    if (instruction.op == Op::Doubt) {
      if (operands[1].type == Type::I32) emitter.load(Type::I32, {}, std::span(operands).last(1));
      instruction.op = Op::Max;
      operands[1] = operands[0];
    }
    emitter.append(std::move(instruction));
  });
  return task;
}

Value whole(Emitter& e, int32_t number) { return e.number(Type::I32, number); }

Value either(Emitter& e, Value a, Value b) { return a && b ? e.apply(Op::Or, a, b) : a ? a : b; }

Value fatal_if(Emitter& e, Value condition, uint64_t site) {
  return e.select(condition, whole(e, Token::kFatal | Token::of(site)), whole(e, 0));
}

Value value_of(Emitter& e, Length length) {
  if (length.is_constant()) return whole(e, static_cast<int32_t>(length.value));
  return e.emit(Type::I32, {.op = Op::Param, .immediate = static_cast<uint64_t>(length.parameter)});
}

Value is_outside(Emitter& e, Value index, Value extent) {
  const Value limit = e.cast(extent, Type::U32);
  return e.apply(Op::Le, limit, e.cast(index, Type::U32));
}

// `token`, with the distance of an index that is outside.
Value with_distance(Emitter& e, int32_t token, Value index, Value extent) {
  const Value beyond = e.apply(Op::Sub, index, extent);
  Value distance = e.select(e.apply(Op::Lt, index, whole(e, 0)), index, beyond);
  distance = e.apply(Op::Min, distance, whole(e, Token::kFar));
  distance = e.apply(Op::Max, distance, whole(e, -Token::kFar));
  distance = e.apply(Op::And, distance, whole(e, (1 << Token::kSiteShift) - 1));
  return e.apply(Op::Or, distance, whole(e, token));
}

// Each term is below 2^62, and the strides at least double, so the sum cannot wrap.
Value is_in_field(Emitter& e, const Buffer& buffer, std::span<const Value> indices) {
  Value cell = e.number(Type::I64, 0);
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    const Value stride = e.cast(value_of(e, buffer.stride(axis)), Type::I64);
    cell = e.apply(Op::Add, cell, e.apply(Op::Mul, e.cast(indices[axis], Type::I64), stride));
  }
  const Value cells = e.cast(value_of(e, buffer.cells()), Type::U64);
  return e.apply(Op::Lt, e.cast(cell, Type::U64), cells);
}

}  // namespace

FaultTokens::FaultTokens(Signature& signature, const Task& task) : signature_(signature), outline_(outline_of(task)) {}

bool FaultTokens::may_leave(const Instruction& load, int axis) const {
  const Length extent = signature_.buffers[load.place.buffer].extent(axis);
  return !extent.is_constant() || !ranges_.always(load.operands[axis]).within(extent.value);
}

bool FaultTokens::may_fault(const Instruction& instruction) const {
  const bool checks_indices = signature_.index_checks != IndexChecks::None;
  if (instruction.op == Op::Load) {
    // Even without checks, the launch must know whether a stray matters.
    const auto rank = static_cast<int>(instruction.operands.size());
    for (int axis = 0; axis < rank; ++axis) {
      if (may_leave(instruction, axis)) return checks_indices || rank > 1;
    }
  }
  if (instruction.op != Op::Doubt) return false;
  const FaultSite& site = signature_.fault_sites[instruction.immediate];
  const Interval range = ranges_.always(instruction.operands[1]);
  if (site.kind == FaultSite::Kind::Entry) return checks_indices && !range.within(site.extent);
  return site.kind != FaultSite::Kind::Division || (range.low <= 0 && range.high >= 0);
}

Value FaultTokens::emit(Emitter& emitter, const Instruction& instruction) {
  return instruction.op == Op::Load ? emit_for_load(emitter, instruction) : emit_for_doubt(emitter, instruction);
}

Value FaultTokens::emit_for_doubt(Emitter& e, const Instruction& doubt) const {
  const FaultSite& site = signature_.fault_sites[doubt.immediate];
  const Value subject = doubt.operands[1];
  if (site.kind == FaultSite::Kind::Bound) return fatal_if(e, subject, doubt.immediate);
  if (site.kind == FaultSite::Kind::Overflow)
    return e.select(subject, whole(e, Token::of(doubt.immediate)), whole(e, 0));
  if (site.kind == FaultSite::Kind::Division)
    return fatal_if(e, e.apply(Op::Eq, subject, e.number(subject.type, 0)), doubt.immediate);
  const Value extent = whole(e, site.extent);
  const Value outside = is_outside(e, subject, extent);
  const Value token = with_distance(e, Token::kFatal | Token::of(doubt.immediate), subject, extent);
  return e.select(outside, token, whole(e, 0));
}

// The usual case costs a comparison for each axis.
Value FaultTokens::emit_for_load(Emitter& e, const Instruction& load) {
  const Buffer& buffer = signature_.buffers[load.place.buffer];
  Value any_outside;
  std::vector<std::pair<int, Value>> axes;
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    if (!may_leave(load, axis)) continue;
    axes.emplace_back(axis, is_outside(e, load.operands[axis], value_of(e, buffer.extent(axis))));
    any_outside = either(e, any_outside, axes.back().second);
  }
  Block look_closer = e.region([&] {
    Value token;
    for (const auto& [axis, outside] : std::views::reverse(axes)) {
      const int site = add_fault_site(signature_, {FaultSite::Kind::Element, load.position, load.place.buffer, axis});
      const Value own = with_distance(e, Token::of(site), load.operands[axis], value_of(e, buffer.extent(axis)));
      token = token ? e.select(outside, own, token) : own;
    }
    const Value refused =
        signature_.index_checks == IndexChecks::None ? whole(e, 0) : e.apply(Op::Or, token, whole(e, Token::kFatal));
    const bool may_stray = buffer.layout.rank() > 1 && signature_.index_checks != IndexChecks::Axes;
    e.block().yields = {may_stray ? e.select(is_in_field(e, buffer, load.indices()), token, refused) : refused};
  });
  Block all_is_well = e.region([&] { e.block().yields = {whole(e, 0)}; });
  const Value token = e.branch(any_outside, std::move(look_closer), std::move(all_is_well)).front();
  e.block().instructions.back().immediate = kRare;
  return token;
}

Value FaultTokens::emit_for_bound(Emitter& emitter, Value bound) {
  int budget = kStepsPerBound;
  const Value wrapped = has_wrapped(emitter, bound, budget);
  if (!wrapped) return {};
  return fatal_if(emitter, wrapped, add_fault_site(signature_, {FaultSite::Kind::Bound, emitter.position()}));
}

// It looks no further than a remainder or an operation on bits, since a hash wraps on purpose.
Value FaultTokens::has_wrapped(Emitter& e, Value value, int& budget) const {
  if (value.type != Type::I32 || --budget < 0) return {};
  const Instruction& step = *definitions_.at(value);
  const std::vector<Value>& operands = step.operands;
  const auto in_operands = [&] {
    const Value first = has_wrapped(e, operands.front(), budget);
    return operands.back() == operands.front() ? first : either(e, first, has_wrapped(e, operands.back(), budget));
  };
  switch (step.op) {
    case Op::Add:
    case Op::Sub:
    case Op::Mul:
    case Op::Shl: {
      const Interval range = ranges_.always(value);
      const Value earlier = in_operands();
      if (range.low > Interval{}.low || range.high < Interval{}.high) return earlier;
      return either(e, earlier, wraps(e, step.op, operands.front(), operands.back(), value));
    }
    case Op::Neg:
    case Op::Abs:
    case Op::FloorDiv:
    case Op::Min:
    case Op::Max: return in_operands();
    case Op::Select: {
      const Value a = has_wrapped(e, operands[1], budget);
      const Value b = has_wrapped(e, operands[2], budget);
      if (!a && !b) return {};
      const Value no = e.number(Type::Bool, 0);
      return e.select(operands[0], a ? a : no, b ? b : no);
    }
    default: return {};
  }
}

}  // namespace pullback::compiler
