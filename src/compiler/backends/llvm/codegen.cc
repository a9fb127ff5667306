// Lanes are iterations. A block runs under a mask of active lanes, and only if there is at least one. Arithmetic
// ignores the mask, since no op can trap; memory obeys it. Values that are not varying stay scalar.
#include "compiler/backends/llvm/codegen.h"

#include <algorithm>

#include "compiler/backends/llvm/arithmetic.h"
#include "compiler/backends/llvm/loads.h"
#include "compiler/backends/llvm/scratch.h"
#include "compiler/backends/llvm/symbols.h"
#include "compiler/backends/llvm/writes.h"

namespace pullback::compiler::llvm_backend {
namespace {

// About how many of LLVM's instructions one of ours becomes, if it touches memory.
constexpr size_t kExpansion = 20;

// Takes the size of `instruction`, with all that is in it, from `room`.
bool fits(const Instruction& instruction, size_t& room) {
  const size_t size = std::max<size_t>(1, instruction.results.size());
  if (size > room) return false;
  room -= size;
  return std::ranges::all_of(instruction.regions, [&](const Block& region) {
    return std::ranges::all_of(region.instructions, [&](const Instruction& inner) { return fits(inner, room); });
  });
}

std::vector<Spread> index_spreads(const Task& task, Tiling tiling) {
  std::vector<Spread> spreads(task.axes.size());
  if (tiling.lanes == 1) return spreads;
  if (tiling.flat) spreads.assign(spreads.size(), Spread::varying());
  if (!tiling.flat) spreads.back() = Spread::with_stride(1);
  return spreads;
}

class TaskEmitter {
 public:
  TaskEmitter(llvm::Function& function, const AnalysedTask& task, Tiling tiling, const Promises& promises,
              bool mask_registers, size_t piece_size)
      : task_(task.task),
        accesses_(task.accesses),
        tiling_(tiling),
        builder_(function, tiling.lanes, mask_registers, piece_size),
        spreads_(task_, index_spreads(task_, tiling)),
        addresses_(builder_, task, promises, values_),
        loads_(builder_, task, spreads_, addresses_, values_),
        writes_(builder_, task, spreads_, promises, addresses_, values_),
        scratch_(builder_, task_.slot_size),
        group_(builder_.slot_holding(function.getArg(kFirstGroupArgument))),
        end_group_(function.getArg(kEndGroupArgument)) {}

  void emit() {
    builder_.repeat_while([&] { return builder_.CreateICmpSLT(builder_.read(group_), end_group_); },
                          [&] { tiling_.flat ? emit_flat_group() : emit_row(); });
    writes_.finish();
    builder_.CreateRet(builder_.getInt32(1));
  }

 private:
  llvm::Value* range_field(size_t offset, size_t axis) {
    return builder_.at_entry([&] {
      return builder_.CreateLoad(builder_.getInt64Ty(), builder_.context_field(offset + axis * sizeof(int64_t)));
    });
  }

  llvm::Value* begin(size_t axis) {
    const Bound bound = task_.axes[axis].begin;
    if (bound.kind == Bound::Kind::Constant) return builder_.getInt32(bound.value);
    return narrow(range_field(offsetof(Context, begin), axis));
  }

  llvm::Value* extent(size_t axis) {
    const auto [first, end] = task_.axes[axis];
    if (first.kind != Bound::Kind::Constant || end.kind != Bound::Kind::Constant) {
      return range_field(offsetof(Context, extent), axis);
    }
    return builder_.getInt64(std::max<int64_t>(1, int64_t{end.value} - first.value));
  }

  llvm::Value* narrow(llvm::Value* value) { return builder_.CreateTrunc(value, builder_.getInt32Ty()); }
  llvm::Value* lane_count() { return builder_.getInt64(tiling_.lanes); }

  void define(Value value, llvm::Value* lanes) { values_[value] = {lanes, spreads_.of(value)}; }

  void define_index(size_t axis, llvm::Value* step) {
    llvm::Value* first = step->getType()->isVectorTy() ? builder_.splat(begin(axis)) : begin(axis);
    define(task_.body.arguments[axis], builder_.CreateAdd(first, step));
  }

  // The lanes of a group that starts at `first` in a run of `length` iterations.
  llvm::Value* lanes_within(llvm::Value* first, llvm::Value* length) {
    const auto* known = llvm::dyn_cast<llvm::ConstantInt>(length);
    if (tiling_.lanes == 1 || (known != nullptr && known->getZExtValue() % tiling_.lanes == 0))
      return builder_.all_lanes();
    llvm::Value* count = builder_.CreateSub(length, first);
    llvm::Value* filled = narrow(builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, count, lane_count()));
    return builder_.from_flags(builder_.CreateICmpSLT(builder_.ramp(), builder_.splat(filled)));
  }

  // The first lane's position is divided in scalars; the others add their distance from it and carry.
  void emit_flat_group() {
    llvm::Value* first = builder_.CreateMul(builder_.read(group_), lane_count());
    llvm::Value* total = builder_.getInt64(1);
    llvm::Value* rest = first;
    llvm::Value* carry = builder_.ramp();
    for (size_t axis = task_.axes.size(); axis-- > 0;) {
      total = builder_.CreateMul(total, extent(axis));
      llvm::Value* step = narrow(axis == 0 ? rest : builder_.CreateURem(rest, extent(axis)));
      rest = builder_.CreateUDiv(rest, extent(axis));
      if (tiling_.lanes > 1) step = builder_.CreateAdd(builder_.splat(step), carry);
      if (tiling_.lanes > 1 && axis != 0) {
        llvm::Value* length = builder_.splat(narrow(extent(axis)));
        carry = builder_.CreateUDiv(step, length);
        step = builder_.CreateSub(step, builder_.CreateMul(carry, length));
      }
      define_index(axis, step);
    }
    if (tiling_.lanes > 1) addresses_.set_position(narrow(first));
    emit_group(lanes_within(first, total));
  }

  // From the current group to the end of its row, or of the call.
  void emit_row() {
    const size_t last = task_.axes.size() - 1;
    if (const auto* length = llvm::dyn_cast<llvm::ConstantInt>(extent(last)); length != nullptr && last != 0) {
      writes_.set_tail_lanes(static_cast<int>(length->getZExtValue() % tiling_.lanes));
    }
    llvm::Value* per_row =
        builder_.CreateUDiv(builder_.CreateAdd(extent(last), builder_.getInt64(tiling_.lanes - 1)), lane_count());
    llvm::Value* row = last == 0 ? builder_.getInt64(0) : builder_.CreateUDiv(builder_.read(group_), per_row);
    llvm::Value* row_start = builder_.CreateMul(row, per_row);
    for (size_t axis = last; axis-- > 0;) {
      define_index(axis, narrow(axis == 0 ? row : builder_.CreateURem(row, extent(axis))));
      row = builder_.CreateUDiv(row, extent(axis));
    }
    llvm::Value* stop =
        builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, end_group_, builder_.CreateAdd(row_start, per_row));
    builder_.repeat_while([&] { return builder_.CreateICmpSLT(builder_.read(group_), stop); },
                          [&] {
                            llvm::Value* column =
                                builder_.CreateMul(builder_.CreateSub(builder_.read(group_), row_start), lane_count());
                            define_index(last, narrow(column));
                            emit_group(lanes_within(column, extent(last)));
                          });
  }

  // Up to the last constant slot that is kept outside all branches and loops.
  uint32_t count_sure_slots() const {
    uint32_t count = 0;
    for (const Instruction& keep : task_.body.instructions) {
      if (keep.op != Op::Keep || !spreads_.is_constant(keep.operands[1])) continue;
      count = std::max(count, static_cast<uint32_t>(definitions_.at(keep.operands[1])->immediate) + 1);
    }
    return count;
  }

  void emit_group(llvm::Value* active) {
    llvm::Value* group = builder_.read(group_);
    scratch_.begin_group(group, count_sure_slots());
    emit_block(task_.body, active);
    scratch_.end_group();
    builder_.CreateStore(builder_.CreateAdd(group, builder_.getInt64(1)), group_);
  }

  void emit_block(const Block& block, llvm::Value* active) {
    std::span<const Instruction> code = block.instructions;
    builder_.in_pieces([&] { return !code.empty(); }, [&] { code = code.subspan(emit_first(code, active)); });
  }

  // Gives how many instructions that took care of.
  size_t emit_first(std::span<const Instruction> code, llvm::Value* active) {
    const Instruction& instruction = code.front();
    switch (instruction.op) {
      case Op::Store:
      case Op::Atomic: return writes_.emit(code, active);
      case Op::Load: loads_.emit(accesses_.of(instruction), active); break;
      case Op::If:
      case Op::Loop: emit_control(instruction, active); break;
      case Op::Report: emit_report(instruction, active); break;
      case Op::Push: scratch_.push(values_.at(instruction.operands[0]).value); break;
      default: define(instruction.result(), compute(instruction, active));
    }
    return 1;
  }

  // One that fits in a piece is not cut, since it would notice the calls.
  void emit_control(const Instruction& owner, llvm::Value* active) {
    const auto code = [&] { owner.op == Op::If ? emit_branch(owner, active) : emit_loop(owner, active); };
    size_t room = builder_.piece_size() / kExpansion;
    fits(owner, room) ? builder_.in_one_piece(code) : code();
  }

  llvm::Type* type_of(Value value) { return builder_.register_type(value.type, spreads_.of(value)); }

  llvm::Value* compute(const Instruction& instruction, llvm::Value* active) {
    const Value result = instruction.result();
    const std::vector<Value>& operands = instruction.operands;
    const auto operand = [&](Value value) { return builder_.as(spreads_.of(result), values_.at(value)); };
    switch (instruction.op) {
      case Op::Const: {
        llvm::Type* type = builder_.scalar_type(result.type);
        return builder_.CreateBitCast(
            builder_.getInt(llvm::APInt(64, instruction.immediate).trunc(type->getScalarSizeInBits())), type);
      }
      case Op::Param:
        return builder_.from_memory(
            builder_.context_entry(offsetof(Context, parameters), builder_.memory_type(result.type),
                                   instruction.immediate, sizeof(Scalar)),
            result.type);
      case Op::Undef: return LaneBuilder::zero(type_of(result));
      case Op::Cast: return emit_cast(builder_, operand(operands[0]), operands[0].type, result.type);
      case Op::Bitcast: return builder_.CreateBitCast(operand(operands[0]), type_of(result));
      case Op::Select: {
        llvm::Value* a = operand(operands[1]);
        return builder_.blend(values_.at(operands[0]).value, a, operand(operands[2]));
      }
      case Op::Pop: return scratch_.pop(type_of(result));
      case Op::Keep:
        scratch_.keep(values_.at(operands[0]), result.type, values_.at(operands[1]), active);
        return operand(operands[0]);
      case Op::Restore: return scratch_.restore(result.type, spreads_.of(result), values_.at(operands[0]), active);
      default: {
        llvm::Value* a = operand(operands.front());
        return emit_arithmetic(builder_, instruction.op, operands[0].type, a, operand(operands.back()));
      }
    }
  }

  void emit_report(const Instruction& report, llvm::Value* active) {
    llvm::Type* bits = builder_.getInt64Ty();
    llvm::AllocaInst* table = builder_.slot(llvm::ArrayType::get(bits, report.operands.size()));
    builder_.for_each_lane(active, [&](llvm::Value* lane) {
      for (size_t i = 0; i < report.operands.size(); ++i) {
        const Type type = report.operands[i].type;
        llvm::Value* all = builder_.to_memory(builder_.widen(values_.at(report.operands[i])), type);
        llvm::Value* own =
            builder_.CreateBitCast(builder_.CreateExtractElement(all, lane), builder_.getIntNTy(8 * size_of(type)));
        builder_.CreateStore(builder_.CreateIntCast(own, bits, is_signed(type)),
                             builder_.CreateConstGEP1_64(bits, table, i));
      }
      llvm::Value* iteration =
          builder_.CreateAdd(builder_.CreateMul(builder_.read(group_), lane_count()), builder_.CreateZExt(lane, bits));
      builder_.call(kReportSymbol, builder_.getVoidTy(),
                    {builder_.context(), builder_.getInt32(report.immediate), table, iteration});
    });
  }

  // Lets the user stop a loop that is long or endless.
  void emit_poll() {
    llvm::Value* left = builder_.CreateSub(builder_.read(trips_to_poll_), builder_.getInt32(1));
    builder_.CreateStore(left, trips_to_poll_);
    const auto poll = [&] {
      builder_.return_unless(
          builder_.CreateIsNotNull(builder_.call(kPollSymbol, builder_.getInt32Ty(), {builder_.context()})));
      builder_.CreateStore(builder_.getInt32(Monitor::kTripsPerPoll), trips_to_poll_);
    };
    builder_.branch(builder_.CreateIsNull(left), poll, {}, Odds::Rare);
  }

  void emit_branch(const Instruction& branch, llvm::Value* active) {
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
        llvm::Value* mask =
            builder_.CreateAnd(active, side == 0 ? condition.value : builder_.CreateNot(condition.value));
        if (branch.regions[side].instructions.empty()) {
          emit_arm(side, mask);
        } else {
          builder_.branch(builder_.any(mask), [&] { emit_arm(side, mask); });
        }
      }
    }
    builder_.for_each(results.size(), [&](size_t i) { define(branch.results[i], builder_.read(results[i])); });
  }

  // What a loop carries. If lanes leave at different trips, `result` holds each one's last value; it is `current`
  // itself unless that is uniform.
  struct Carried {
    llvm::AllocaInst* current;
    llvm::AllocaInst* result;
  };

  std::vector<Carried> begin_carried(const Instruction& loop) {
    std::vector<Carried> carried;
    builder_.for_each(loop.results.size(), [&](size_t i) {
      const Lanes initial = values_.at(loop.initial()[i]);
      const Spread spread = spreads_.of(loop.regions[0].arguments[i + 1]);
      llvm::AllocaInst* current = builder_.slot_holding(builder_.as(spread, initial));
      const bool same = spread == spreads_.of(loop.results[i]);
      carried.push_back({current, same ? current : builder_.slot_holding(builder_.widen(initial))});
    });
    return carried;
  }

  void emit_trip(const Instruction& loop, const std::vector<Carried>& carried, llvm::Value* trip, llvm::Value* mask) {
    const Block& body = loop.regions[0];
    const Lanes first = values_.at(loop.operands[0]);
    define(body.arguments[0], builder_.CreateAdd(first.value, first.spread.is_varying() ? builder_.splat(trip) : trip));
    builder_.for_each(carried.size(),
                      [&](size_t i) { define(body.arguments[i + 1], builder_.read(carried[i].current)); });
    emit_block(body, mask);
    builder_.for_each(carried.size(), [&](size_t i) {
      const Lanes next = values_.at(body.yields[i + 1]);
      const auto [current, result] = carried[i];
      llvm::Value* value = builder_.as(spreads_.of(loop.results[i]), next);
      if (spreads_.diverges(loop)) value = builder_.blend(mask, value, builder_.read(result));
      builder_.CreateStore(value, result);
      if (current != result) builder_.CreateStore(next.value, current);
    });
  }

  // Trips are counted from zero for all lanes alike; in a descending loop, the lanes with fewer join later.
  void emit_loop(const Instruction& loop, llvm::Value* active) {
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

    const std::vector<Carried> carried = begin_carried(loop);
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
        });
    builder_.for_each(carried.size(), [&](size_t i) { define(loop.results[i], builder_.read(carried[i].result)); });
  }

  const Task& task_;
  const Accesses& accesses_;
  Tiling tiling_;
  LaneBuilder builder_;
  Spreads spreads_;
  ValueMap<Lanes> values_;
  AddressEmitter addresses_;
  LoadEmitter loads_;
  WriteEmitter writes_;
  ScratchEmitter scratch_;
  llvm::AllocaInst* group_;
  llvm::Value* end_group_;
  llvm::AllocaInst* trips_to_poll_ = builder_.slot_holding(builder_.getInt32(Monitor::kTripsPerPoll));
  ValueMap<const Instruction*> definitions_ = find_definitions(task_);
};

}  // namespace

void emit_task(llvm::Function& function, const AnalysedTask& task, Tiling tiling, const Promises& promises,
               bool mask_registers, size_t piece_size) {
  TaskEmitter(function, task, tiling, promises, mask_registers, piece_size).emit();
}

}  // namespace pullback::compiler::llvm_backend
