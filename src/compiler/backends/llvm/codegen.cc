// Puts the iterations of a task in the lanes of a CPU's vectors.
#include "compiler/backends/llvm/codegen.h"

#include <algorithm>

#include "compiler/backends/llvm/blocks.h"
#include "compiler/backends/llvm/loads.h"
#include "compiler/backends/llvm/scratch.h"
#include "compiler/backends/llvm/symbols.h"
#include "compiler/backends/llvm/writes.h"

namespace pullback::compiler::llvm_backend {
namespace {

// In instructions. The mask of a row's last group slows a task up to this size, so its other groups get their own code.
constexpr size_t kLargestPeeledTask = 400;

std::vector<Spread> index_spreads(const Task& task, Tiling tiling) {
  std::vector<Spread> spreads(task.axes.size());
  if (tiling.lanes == 1) return spreads;
  if (tiling.flat) spreads.assign(spreads.size(), Spread::varying());
  if (!tiling.flat) spreads.back() = Spread::with_stride(1);
  return spreads;
}

// Code for one shape knows whether it needs a mask. This keeps the code for all shapes as fast.
bool peels_last_group(const AnalysedTask& task, Tiling tiling) {
  const bool is_for_all_shapes =
      !task.signature.settings.empty() || !std::ranges::all_of(task.signature.buffers, &Buffer::is_fixed);
  const auto is_constant = [](const Task::Axis& axis) {
    return axis.begin.kind == Bound::Kind::Constant && axis.end.kind == Bound::Kind::Constant;
  };
  if (!is_for_all_shapes || tiling.lanes == 1) return false;
  if (tiling.flat ? std::ranges::all_of(task.task.axes, is_constant) : is_constant(task.task.axes.back())) return false;
  size_t room = kLargestPeeledTask;
  return std::ranges::all_of(task.task.body.instructions, [&](const Instruction& each) { return fits(each, room); });
}

class TaskEmitter final : BlockEmitter {
 public:
  TaskEmitter(LaneBuilder& builder, const AnalysedTask& task, Tiling tiling, const Promises& promises)
      : BlockEmitter(builder, task.task, index_spreads(task.task, tiling)),
        accesses_(task.accesses),
        tiling_(tiling),
        peels_(peels_last_group(task, tiling)),
        addresses_(builder_, task, promises, values_),
        loads_(builder_, task, spreads_, addresses_, values_),
        writes_(builder_, task, spreads_, promises, addresses_, values_),
        scratch_(builder_, task_.slot_size),
        group_(builder_.slot_holding(builder.function()->getArg(kFirstGroupArgument))),
        end_group_(builder.function()->getArg(kEndGroupArgument)) {}

  void emit() {
    if (tiling_.flat) {
      llvm::Value* total = builder_.getInt64(1);
      for (size_t axis = 0; axis < task_.axes.size(); ++axis) total = builder_.CreateMul(total, extent(axis));
      emit_run(builder_.getInt64(0), end_group_, total, [&](llvm::Value* first) { define_flat_indices(first); });
    } else {
      emit_rows();
    }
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

  // The groups from the current one up to `stop`, of a run of `length` iterations that starts with group `start`.
  // `define_indices` gets the position of a group in the run.
  void emit_run(llvm::Value* start, llvm::Value* stop, llvm::Value* length,
                llvm::function_ref<void(llvm::Value*)> define_indices) {
    const auto is_before = [&](llvm::Value* end) { return builder_.CreateICmpSLT(builder_.read(group_), end); };
    const auto begin_group = [&] {
      llvm::Value* first = builder_.CreateMul(builder_.CreateSub(builder_.read(group_), start), lane_count());
      define_indices(first);
      return first;
    };
    if (!peels_) {
      builder_.repeat_while([&] { return is_before(stop); }, [&] { emit_group(lanes_within(begin_group(), length)); });
      return;
    }
    llvm::Value* last = builder_.CreateAdd(start, builder_.CreateUDiv(length, lane_count()));
    last = builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, last, stop);
    builder_.repeat_while([&] { return is_before(last); },
                          [&] {
                            begin_group();
                            emit_group(builder_.all_lanes());
                          });
    walk(task_.body, [&](const Instruction& instruction) {
      for (const Value result : instruction.results) values_[result] = {};
    });
    addresses_.forget();
    builder_.branch(is_before(stop), [&] {
      begin_group();
      llvm::Value* rest = builder_.CreateURem(length, lane_count());
      if (!tiling_.flat && task_.axes.size() > 1) writes_.set_tail_lanes(narrow(rest));
      emit_group(lanes_within(builder_.getInt64(0), rest));
    });
  }

  // The first lane's position is divided in scalars; the others add their distance from it and carry.
  void define_flat_indices(llvm::Value* first) {
    llvm::Value* rest = first;
    llvm::Value* carry = builder_.ramp();
    for (size_t axis = task_.axes.size(); axis-- > 0;) {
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
  }

  void emit_rows() {
    const size_t last = task_.axes.size() - 1;
    if (const auto* length = llvm::dyn_cast<llvm::ConstantInt>(extent(last)); length != nullptr && last != 0) {
      writes_.set_tail_lanes(builder_.getInt32(length->getZExtValue() % tiling_.lanes));
    }
    llvm::Value* per_row =
        builder_.CreateUDiv(builder_.CreateAdd(extent(last), builder_.getInt64(tiling_.lanes - 1)), lane_count());
    const auto emit_row = [&](llvm::Value* row) {
      llvm::Value* start = builder_.CreateMul(row, per_row);
      for (size_t axis = last; axis-- > 0;) {
        define_index(axis, narrow(axis == 0 ? row : builder_.CreateURem(row, extent(axis))));
        row = builder_.CreateUDiv(row, extent(axis));
      }
      llvm::Value* stop =
          builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, end_group_, builder_.CreateAdd(start, per_row));
      emit_run(start, stop, extent(last), [&](llvm::Value* column) { define_index(last, narrow(column)); });
    };
    if (last == 0) return emit_row(builder_.getInt64(0));
    // A counter would spare the division, but LLVM would then give each access one of its own.
    builder_.repeat_while([&] { return builder_.CreateICmpSLT(builder_.read(group_), end_group_); },
                          [&] { emit_row(builder_.CreateUDiv(builder_.read(group_), per_row)); });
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

  size_t emit_effect(std::span<const Instruction> code, llvm::Value* active) override {
    const Instruction& instruction = code.front();
    const std::vector<Value>& operands = instruction.operands;
    switch (instruction.op) {
      case Op::Store:
      case Op::Atomic: return writes_.emit(code, active);
      case Op::Load: loads_.emit(accesses_.of(instruction), active); break;
      case Op::Report: emit_report(instruction, active); break;
      case Op::Push: scratch_.push(values_.at(operands[0]).value); break;
      case Op::Pop: define(instruction.result(), scratch_.pop(type_of(instruction.result()))); break;
      case Op::Keep:
        scratch_.keep(values_.at(operands[0]), operands[0].type, values_.at(operands[1]), active);
        define(instruction.result(), builder_.as(spreads_.of(instruction.result()), values_.at(operands[0])));
        break;
      default: {
        const Value result = instruction.result();
        define(result, scratch_.restore(result.type, spreads_.of(result), values_.at(operands[0]), active));
      }
    }
    return 1;
  }

  llvm::Value* parameter(size_t number, Type type) override {
    return builder_.context_entry(offsetof(Context, parameters), builder_.memory_type(type), number, sizeof(Scalar));
  }

  llvm::Value* may_go_on() override {
    return builder_.CreateIsNotNull(builder_.call(kPollSymbol, builder_.getInt32Ty(), {builder_.context()}));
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

  const Accesses& accesses_;
  Tiling tiling_;
  bool peels_;
  AddressEmitter addresses_;
  LoadEmitter loads_;
  WriteEmitter writes_;
  ScratchEmitter scratch_;
  llvm::AllocaInst* group_;
  llvm::Value* end_group_;
};

}  // namespace

void emit_task(llvm::Function& function, const AnalysedTask& task, Tiling tiling, const Promises& promises,
               bool mask_registers, size_t piece_size) {
  LaneBuilder builder(function, tiling.lanes, mask_registers, piece_size);
  TaskEmitter(builder, task, tiling, promises).emit();
}

}  // namespace pullback::compiler::llvm_backend
