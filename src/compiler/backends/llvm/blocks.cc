#include "compiler/backends/llvm/blocks.h"

#include <algorithm>

#include "compiler/backends/backend.h"
#include "compiler/backends/llvm/arithmetic.h"
#include "compiler/backends/llvm/math.h"

namespace pullback::compiler::llvm_backend {
namespace {

// About how many of LLVM's instructions one of ours becomes, if it touches memory.
constexpr size_t kExpansion = 20;

}  // namespace

bool fits(const Instruction& instruction, size_t& room) {
  const size_t size = std::max<size_t>(1, instruction.results.size());
  if (size > room) return false;
  room -= size;
  return std::ranges::all_of(instruction.regions, [&](const Block& region) {
    return std::ranges::all_of(region.instructions, [&](const Instruction& inner) { return fits(inner, room); });
  });
}

BlockEmitter::BlockEmitter(LaneBuilder& builder, const Task& task, std::span<const Spread> indices)
    : builder_(builder),
      task_(task),
      spreads_(task, indices),
      definitions_(find_definitions(task)),
      trips_to_poll_(builder.slot_holding(builder.getInt32(Monitor::kTripsPerPoll))) {}

void BlockEmitter::emit_block(const Block& block, llvm::Value* active) {
  std::span<const Instruction> code = block.instructions;
  builder_.in_pieces([&] { return !code.empty(); }, [&] { code = code.subspan(emit_first(code, active)); });
}

// Gives how many instructions that took care of.
size_t BlockEmitter::emit_first(std::span<const Instruction> code, llvm::Value* active) {
  const Instruction& instruction = code.front();
  if (instruction.op == Op::If || instruction.op == Op::Loop) {
    emit_control(instruction, active);
  } else if (is_pure(instruction.op)) {
    define(instruction.result(), compute(instruction));
  } else {
    return emit_effect(code, active);
  }
  return 1;
}

// One that fits in a piece is not cut, since it would notice the calls.
void BlockEmitter::emit_control(const Instruction& owner, llvm::Value* active) {
  const auto code = [&] { owner.op == Op::If ? emit_branch(owner, active) : emit_loop(owner, active); };
  size_t room = builder_.piece_size() / kExpansion;
  fits(owner, room) ? builder_.in_one_piece(code) : code();
}

llvm::Value* BlockEmitter::compute(const Instruction& instruction) {
  const Value result = instruction.result();
  const std::vector<Value>& operands = instruction.operands;
  const auto operand = [&](Value value) { return builder_.as(spreads_.of(result), values_.at(value)); };
  switch (instruction.op) {
    case Op::Const: {
      llvm::Type* type = builder_.scalar_type(result.type);
      return builder_.CreateBitCast(
          builder_.getInt(llvm::APInt(64, instruction.immediate).trunc(type->getScalarSizeInBits())), type);
    }
    case Op::Param: return builder_.from_memory(parameter(instruction.immediate, result.type), result.type);
    case Op::Undef: return LaneBuilder::zero(type_of(result));
    case Op::Cast: return emit_cast(builder_, operand(operands[0]), operands[0].type, result.type);
    case Op::Bitcast: return builder_.CreateBitCast(operand(operands[0]), type_of(result));
    case Op::NormRoot: {
      std::vector<llvm::Value*> all;
      std::ranges::transform(operands, std::back_inserter(all), operand);
      return emit_norm(builder_, all);
    }
    case Op::Select: {
      llvm::Value* a = operand(operands[1]);
      return builder_.blend(values_.at(operands[0]).value, a, operand(operands[2]));
    }
    default: {
      llvm::Value* a = operand(operands.front());
      return emit_arithmetic(builder_, instruction.op, operands[0].type, a, operand(operands.back()));
    }
  }
}

// Lets the user stop a loop that is long or endless.
void BlockEmitter::emit_poll() {
  llvm::Value* left = builder_.CreateSub(builder_.read(trips_to_poll_), builder_.getInt32(1));
  builder_.CreateStore(left, trips_to_poll_);
  const auto poll = [&] {
    builder_.return_unless(may_go_on());
    builder_.CreateStore(builder_.getInt32(Monitor::kTripsPerPoll), trips_to_poll_);
  };
  builder_.branch(builder_.CreateIsNull(left), poll, {}, Odds::Rare);
}

void BlockEmitter::emit_branch(const Instruction& branch, llvm::Value* active) {
  const Lanes condition = values_.at(branch.operands[0]);
  std::vector<llvm::AllocaInst*> results;
  builder_.for_each(branch.results.size(), [&](size_t i) {
    results.push_back(builder_.slot_holding(LaneBuilder::zero(type_of(branch.results[i]))));
  });
  const auto emit_arm = [&](size_t side, llvm::Value* mask) {
    const Block& arm = branch.regions[side];
    emit_block(arm, mask);
    builder_.for_each(results.size(), [&](size_t i) {
      if (spreads_.is_undefined(arm.yields[i])) return;
      llvm::Value* value = builder_.as(spreads_.of(branch.results[i]), values_.at(arm.yields[i]));
      if (side == 1 && condition.spread.is_varying() && !spreads_.is_undefined(branch.regions[0].yields[i])) {
        value = builder_.blend(condition.value, builder_.read(results[i]), value);
      }
      builder_.CreateStore(value, results[i]);
    });
  };
  if (condition.spread.is_uniform()) {
    builder_.branch(condition.value, [&] { emit_arm(0, active); }, [&] { emit_arm(1, active); });
  } else {
    for (const size_t side : {0, 1}) {
      llvm::Value* mask = builder_.CreateAnd(active, side == 0 ? condition.value : builder_.CreateNot(condition.value));
      if (branch.regions[side].instructions.empty()) {
        emit_arm(side, mask);
      } else {
        builder_.branch(builder_.any(mask), [&] { emit_arm(side, mask); });
      }
    }
  }
  builder_.for_each(results.size(), [&](size_t i) { define(branch.results[i], builder_.read(results[i])); });
}

std::vector<BlockEmitter::Carried> BlockEmitter::begin_carried(const Instruction& loop, const RunningSums& sums) {
  std::vector<Carried> carried;
  builder_.for_each(loop.results.size(), [&](size_t i) {
    const Lanes initial = values_.at(loop.initial()[i]);
    const Spread spread = spreads_.of(loop.regions[0].arguments[i + 1]);
    llvm::AllocaInst* current = builder_.slot_holding(builder_.as(spread, initial));
    const bool same = spread == spreads_.of(loop.results[i]);
    carried.push_back({current, same ? current : builder_.slot_holding(builder_.widen(initial))});
  });
  for (const auto& [period, members] : sums) {
    builder_.for_each(members.size(), [&](size_t i) {
      llvm::Type* wide = builder_.register_type(Type::F64, spreads_.of(loop.results[members[i]]));
      carried[members[i]].total = builder_.slot_holding(LaneBuilder::zero(wide));
    });
  }
  return carried;
}

llvm::Value* BlockEmitter::with_total(const Carried& sum) {
  llvm::Value* total = builder_.read(sum.total);
  return builder_.CreateFAdd(total, builder_.CreateFPExt(builder_.read(sum.result), total->getType()));
}

// A lane that has left the loop is moved too, which does not change what it ends with.
void BlockEmitter::move_sums(const RunningSums& sums, const std::vector<Carried>& carried, llvm::Value* done) {
  for (const auto& [period, members] : sums) {
    const auto move = [&](size_t i) {
      const Carried& sum = carried[members[i]];
      builder_.CreateStore(with_total(sum), sum.total);
      for (llvm::AllocaInst* slot : {sum.current, sum.result})
        builder_.CreateStore(LaneBuilder::zero(slot->getAllocatedType()), slot);
    };
    builder_.branch(
        builder_.CreateIsNull(builder_.CreateAnd(done, period - 1)), [&] { builder_.for_each(members.size(), move); },
        {}, Odds::Rare);
  }
}

void BlockEmitter::finish_sums(const RunningSums& sums, const std::vector<Carried>& carried, llvm::Value* done) {
  for (const auto& [period, members] : sums) {
    const auto finish = [&](size_t i) {
      const Carried& sum = carried[members[i]];
      builder_.CreateStore(builder_.CreateFPTrunc(with_total(sum), sum.result->getAllocatedType()), sum.result);
    };
    builder_.branch(
        builder_.CreateICmpUGE(done, llvm::ConstantInt::get(done->getType(), period)),
        [&] { builder_.for_each(members.size(), finish); }, {}, Odds::Rare);
  }
}

void BlockEmitter::emit_trip(const Instruction& loop, const std::vector<Carried>& carried, llvm::Value* trip,
                             llvm::Value* mask) {
  const Block& body = loop.regions[0];
  const Lanes first = values_.at(loop.operands[0]);
  define(body.arguments[0], builder_.CreateAdd(first.value, first.spread.is_varying() ? builder_.splat(trip) : trip));
  builder_.for_each(carried.size(),
                    [&](size_t i) { define(body.arguments[i + 1], builder_.read(carried[i].current)); });
  emit_block(body, mask);
  builder_.for_each(carried.size(), [&](size_t i) {
    const Lanes next = values_.at(body.yields[i + 1]);
    const auto [current, result, total] = carried[i];
    llvm::Value* value = builder_.as(spreads_.of(loop.results[i]), next);
    if (spreads_.diverges(loop)) value = builder_.blend(mask, value, builder_.read(result));
    builder_.CreateStore(value, result);
    if (current != result) builder_.CreateStore(next.value, current);
  });
}

// Trips are counted from zero for all lanes alike; in a descending loop, the lanes with fewer join later.
void BlockEmitter::emit_loop(const Instruction& loop, llvm::Value* active) {
  const bool diverges = spreads_.diverges(loop);
  const Lanes first = values_.at(loop.operands[0]);
  const Lanes end = values_.at(loop.operands[1]);
  const bool uneven = !first.spread.is_uniform() || !end.spread.is_uniform();
  const Spread spread = uneven ? Spread::varying() : Spread{};
  llvm::Value* low = builder_.as(spread, first);
  llvm::Value* trips =
      builder_.CreateSub(builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, builder_.as(spread, end), low), low);
  llvm::Value* most = uneven ? builder_.CreateIntMaxReduce(builder_.or_zero(active, trips)) : trips;
  llvm::Value* one = llvm::ConstantInt::get(most->getType(), 1);

  const RunningSums sums = find_running_sums(loop, definitions_);
  const std::vector<Carried> carried = begin_carried(loop, sums);
  llvm::AllocaInst* done = builder_.slot_holding(LaneBuilder::zero(most->getType()));
  llvm::AllocaInst* staying = builder_.slot_holding(diverges ? active : builder_.getTrue());
  const auto trip = [&] {
    return loop.descending ? builder_.CreateSub(builder_.CreateSub(most, one), builder_.read(done))
                           : builder_.read(done);
  };
  const auto mask = [&] {
    if (!diverges) return active;
    if (!uneven) return builder_.read(staying);
    return builder_.CreateAnd(builder_.read(staying),
                              builder_.from_flags(builder_.CreateICmpULT(builder_.splat(trip()), trips)));
  };
  builder_.repeat_while(
      [&] {
        llvm::Value* trips_left = builder_.CreateICmpULT(builder_.read(done), most);
        return builder_.CreateAnd(trips_left, diverges ? builder_.any(mask()) : builder_.read(staying));
      },
      [&] {
        if (most_trips(loop, definitions_) > Monitor::kTripsPerPoll) emit_poll();
        llvm::Value* running = mask();
        emit_trip(loop, carried, trip(), running);
        const Lanes go_on = values_.at(loop.regions[0].yields[0]);
        if (!diverges) builder_.CreateStore(go_on.value, staying);
        if (diverges && !loop.descending)
          builder_.CreateStore(builder_.CreateAnd(running, builder_.widen(go_on)), staying);
        builder_.CreateStore(builder_.CreateAdd(builder_.read(done), one), done);
        move_sums(sums, carried, builder_.read(done));
      });
  finish_sums(sums, carried, builder_.read(done));
  builder_.for_each(carried.size(), [&](size_t i) { define(loop.results[i], builder_.read(carried[i].result)); });
}

}  // namespace pullback::compiler::llvm_backend
