// A GPU may hang if only some threads come to a barrier. So all of them enter a branch or a loop with a meeting in it
// if any does, and those that should not be there are *idle*: they skip what has an effect, and abstain from votes.
#include <utility>

#include "compiler/ir/blocks.h"
#include "compiler/passes/thread_code.h"

namespace pullback::compiler {
namespace {

class Converger {
 public:
  Converger(Signature& signature, Emitter& emitter, ThreadCode code)
      : signature_(signature), e_(emitter), code_(std::move(code)) {}

  void run() {
    walk(code_.body, [&](const Instruction& each) {
      for (const Value result : each.results) is_own_[result] = true;
      for (const Block& region : each.regions) {
        for (const Value argument : region.arguments) is_own_[argument] = true;
      }
    });
    missed_ = e_.declare(flag(false));
    converge(code_.body, e_.apply(Op::Lt, code_.thread, code_.threads));
  }

 private:
  Value flag(bool holds) { return e_.number(Type::Bool, holds ? 1 : 0); }
  Value both(Value a, Value b) { return e_.apply(Op::And, a, b); }
  Value is_nonzero(Value value) { return e_.cast(value, Type::Bool); }
  void name(Value result, Value value) { e_.emit({.op = Op::Cast, .results = {result}, .operands = {value}}); }
  void set_if(Value condition, Variable variable, Value value) {
    e_.set(variable, e_.select(condition, value, e_.get(variable)));
  }

  Value has_lane(Value lanes, Value lane) {
    const Value shifted = e_.apply(Op::Shr, lanes, e_.cast(lane, Type::U32));
    return is_nonzero(both(shifted, e_.number(Type::U32, 1)));
  }
  Value all_lanes() { return e_.number(Type::U32, ~0U); }
  Value ballot(Value vote) { return e_.emit(Type::U32, make_meeting(Meeting::Ballot, {all_lanes(), vote})); }
  Value count(Value vote) { return e_.emit(Type::I32, make_meeting(Meeting::Count, {vote})); }
  Value shuffle(Value value, Value lane) {
    return e_.emit(value.type, make_meeting(Meeting::Shuffle, {all_lanes(), value, lane}));
  }
  Value anyone(bool in_block, Value vote) { return is_nonzero(in_block ? count(vote) : ballot(vote)); }

  void converge(Block& block, Value busy) {
    Value present;
    for (Instruction& instruction : block.instructions) {
      e_.set_position(instruction.position);
      if (!has_meeting(instruction)) {
        skip_if_idle(instruction, busy);
      } else if (instruction.op == Op::If) {
        converge_branch(instruction, busy);
      } else if (instruction.op == Op::Loop) {
        converge_loop(instruction, busy);
      } else {
        report_divergence(signature_, e_, both(busy, e_.get(missed_)), instruction.position);
        if (!present && !has_barrier(instruction)) present = ballot(busy);
        has_barrier(instruction) ? meet_block(instruction, busy) : meet_warp(instruction, busy, present);
      }
    }
  }

  void skip_if_idle(Instruction& instruction, Value busy) {
    if (is_pure(instruction.op) && instruction.op != Op::Rough) return e_.append(std::move(instruction));
    Instruction guard{.op = Op::If, .results = instruction.results, .operands = {busy}, .regions = {{}, {}}};
    for (Value& result : instruction.results) {
      result = guard.regions[0].yields.emplace_back(e_.task().new_value(result.type));
      guard.regions[1].yields.push_back(e_.emit(result.type, {.op = Op::Undef}));
    }
    guard.regions[0].instructions.push_back(std::move(instruction));
    e_.emit(std::move(guard));
  }

  void converge_branch(Instruction& branch, Value busy) {
    const bool in_block = has_barrier(branch);
    std::vector<Variable> results;
    results.reserve(branch.results.size());
    for (const Value result : branch.results) results.push_back(e_.declare(e_.number(result.type, 0)));
    Value condition = branch.operands[0];
    for (Block& arm : branch.regions) {
      const Value takes_it = both(busy, condition);
      condition = e_.apply(Op::Not, condition);
      e_.when(arm.instructions.empty() ? flag(true) : anyone(in_block, takes_it), [&] {
        converge(arm, takes_it);
        for (size_t i = 0; i < results.size(); ++i) set_if(takes_it, results[i], arm.yields[i]);
      });
    }
    for (size_t i = 0; i < results.size(); ++i) name(branch.results[i], e_.get(results[i]));
  }

  void converge_loop(Instruction& loop, Value busy) {
    const bool in_block = has_barrier(loop);
    Block& body = loop.regions[0];
    const Value index = body.arguments[0];
    std::vector<Variable> carried;
    for (const Value initial : loop.initial()) carried.push_back(e_.declare(initial));
    const Variable looping = e_.declare(both(busy, e_.apply(Op::Lt, loop.operands[0], loop.operands[1])));
    Block trip = e_.region([&] {
      const Value done = e_.block().arguments.emplace_back(e_.task().new_value(Type::I64));
      const Value takes_it = e_.get(looping);
      name(index, e_.apply(Op::Add, loop.operands[0], e_.cast(done, index.type)));
      for (size_t i = 0; i < carried.size(); ++i) name(body.arguments[i + 1], e_.get(carried[i]));
      converge(body, takes_it);
      for (size_t i = 0; i < carried.size(); ++i) set_if(takes_it, carried[i], body.yields[i + 1]);
      const Value has_more = e_.apply(Op::Lt, e_.apply(Op::Add, index, e_.number(index.type, 1)), loop.operands[1]);
      e_.set(looping, both(both(takes_it, body.yields[0]), has_more));
      e_.block().yields = {anyone(in_block, e_.get(looping))};
    });
    e_.when(anyone(in_block, e_.get(looping)), [&] { emit_endless_loop(e_, std::move(trip)); });
    for (size_t i = 0; i < carried.size(); ++i) name(loop.results[i], e_.get(carried[i]));
  }

  void note_missed(Value is_missed) { e_.set(missed_, e_.apply(Op::Or, e_.get(missed_), is_missed)); }

  void meet_block(Instruction& meeting, Value busy) {
    note_missed(e_.apply(Op::Not, busy));
    for (Value& vote : meeting.operands) vote = both(vote, busy);
    e_.append(std::move(meeting));
  }

  void meet_warp(const Instruction& meeting, Value busy, Value present) {
    const std::vector<Value>& operands = meeting.operands;
    const Value awaited = find_awaited(operands[0], busy, present);
    note_missed(both(e_.apply(Op::Not, busy), has_lane(awaited, code_.thread)));
    if (meeting_of(meeting) == Meeting::Ballot) return name(meeting.result(), ballot(both(operands[1], busy)));
    const Value value = shuffle(operands[1], operands[2]);
    const Value none = e_.number(value.type, 0);
    name(meeting.result(), e_.select(has_lane(present, operands[2]), value, none));
  }

  // The union of the masks of the lanes that are present. It matters only if some are not.
  Value find_awaited(Value mask, Value busy, Value present) {
    const Value none = e_.number(Type::U32, 0);
    if (!is_own_.at(mask)) return e_.select(is_nonzero(present), mask, none);
    const Variable lanes = e_.declare(e_.select(busy, mask, none));
    e_.when(e_.apply(Op::Ne, present, all_lanes()), [&] {
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const Value own = e_.get(lanes);
        const Value partner = e_.apply(Op::Xor, code_.thread, e_.number(Type::I32, distance));
        e_.set(lanes, e_.apply(Op::Or, own, shuffle(own, partner)));
      }
    });
    return e_.get(lanes);
  }

  Signature& signature_;
  Emitter& e_;
  ThreadCode code_;
  ValueMap<bool> is_own_;  // The others are the same for all threads.
  Variable missed_;        // Whether others have waited for this thread in vain.
};

}  // namespace

void emit_convergent(Signature& signature, Emitter& emitter, ThreadCode code) {
  Converger(signature, emitter, std::move(code)).run();
}

}  // namespace pullback::compiler
