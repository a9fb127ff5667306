#include "compiler/backends/llvm/writes.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>

#include "compiler/backends/llvm/arithmetic.h"
#include "compiler/backends/llvm/halves.h"

namespace pullback::compiler::llvm_backend {
namespace {

bool only_keeps_extreme(const Access& write) {
  const Instruction& atomic = *write.instruction;
  return atomic.op == Op::Atomic && (atomic.combine == Op::Min || atomic.combine == Op::Max) && atomic.results.empty();
}

}  // namespace

WriteEmitter::WriteEmitter(LaneBuilder& builder, const AnalysedTask& task, const Spreads& spreads,
                           const Promises& promises, AddressEmitter& addresses, ValueMap<Lanes>& values)
    : builder_(builder), task_(task), spreads_(spreads), promises_(promises), addresses_(addresses), values_(values) {
  builder.for_each(task.reductions.size(), [&](size_t i) {
    const int number = task.reductions[i];
    llvm::Type* type =
        builder.register_type(working_type(task.type_of(task.accesses.all()[number])), Spread::varying());
    sums_[number] = {builder.slot_holding(LaneBuilder::zero(type)), builder.slot_holding(builder.getInt32(-1))};
  });
}

void WriteEmitter::finish() {
  builder_.for_each(task_.reductions.size(), [&](size_t i) {
    llvm::Value* sums = builder_.CreateLoad(builder_.getPtrTy(), builder_.context_field(offsetof(Context, sums)));
    const auto field = [&](size_t offset) {
      return builder_.CreatePtrAdd(sums, builder_.getInt64(i * sizeof(PartialSum) + offset));
    };
    const auto [sum, cell] = sums_.at(task_.reductions[i]);
    builder_.CreateStore(builder_.sum_lanes(builder_.read(sum)), field(offsetof(PartialSum, sum)));
    builder_.CreateStore(builder_.read(cell), field(offsetof(PartialSum, cell)));
  });
}

size_t WriteEmitter::emit(std::span<const Instruction> code, llvm::Value* active) {
  const size_t count = emit_group(code, active);
  const Access& last = task_.accesses.of(code[count - 1]);
  if (piles_.contains(last.number) && task_.sharing[last.number] != Sharing::Reduction)
    addresses_.count_terms(last, active);
  return count;
}

size_t WriteEmitter::emit_group(std::span<const Instruction> code, llvm::Value* active) {
  const Access& first = task_.accesses.of(code.front());
  const Stencil& stencil = addresses_.stencils().of(first);
  if (stencil.movable && stencil.points.size() > 1) {
    const Spread spread = addresses_.locate(first, active).cell.spread;
    if (!spread.is_uniform() && spread.stride != 1) {
      if (&first == stencil.last) emit_stencil(stencil, active);
      return 1;
    }
  }

  const Writes writes = group_at(code);
  const Address& address = addresses_.resolve(first, active);
  for (const Access* write : writes) addresses_.prefetch(*write, address);
  if (code.front().results.empty()) {
    emit_point(writes, address);
    return writes.size();
  }
  const Value result = code.front().result();
  outcome_ = builder_.slot_holding(LaneBuilder::zero(builder_.vector_of(builder_.memory_type(result.type))));
  emit_point(writes, address);
  llvm::Value* old = builder_.read(std::exchange(outcome_, nullptr));
  if (!spreads_.of(result).is_varying()) old = builder_.CreateExtractElement(old, uint64_t{0});
  values_[result] = {builder_.from_memory(old, result.type), spreads_.of(result)};
  return 1;
}

WriteEmitter::Writes WriteEmitter::group_at(std::span<const Instruction> code) const {
  const Stencils& stencils = addresses_.stencils();
  Writes writes = {&task_.accesses.of(code.front())};
  for (const Instruction& next : code.subspan(1)) {
    if (next.op != code.front().op || next.combine != code.front().combine || !next.results.empty() ||
        !code.front().results.empty()) {
      break;
    }
    const Access& write = task_.accesses.of(next);
    if (&stencils.point_of(write) != &stencils.point_of(*writes.front()) ||
        std::ranges::any_of(writes, [&](const Access* member) { return member->place() == next.place; })) {
      break;
    }
    writes.push_back(&write);
  }
  return writes;
}

void WriteEmitter::emit_point(const Writes& writes, const Address& address) {
  const Access& first = *writes.front();
  const Spread spread = address.cell.spread;
  if (task_.sharing[first.number] == Sharing::Reduction) {
    reduce(writes, address);
  } else if (spread.is_uniform() &&
             (first.instruction->op == Op::Store || first.only_adds() || only_keeps_extreme(first))) {
    if (!address.checked) return write_uniform(writes, address);
    builder_.branch(builder_.any(address.mask), [&] { write_uniform(writes, address); });
  } else if (spread.is_varying() && !needs_atomics(first)) {
    builder_.branch(
        address.consecutive, [&] { write_consecutive(writes, address.first_cell, address.mask); },
        [&] { write_each_lane(writes, address); });
  } else if (spread.stride == 1 && !needs_atomics(first)) {
    write_consecutive(writes, address.cell.value, address.mask);
  } else if (is_shuffled(spread) && builder_.has_mask_registers() && !needs_atomics(first) && outcome_ == nullptr) {
    write_strided(writes, address);
  } else {
    write_each_lane(writes, address);
  }
}

// Neighbouring lanes often add to the same cells. With all of one lane's additions before the next lane's, none has to
// wait for the one before it.
void WriteEmitter::emit_stencil(const Stencil& stencil, llvm::Value* active) {
  Writes all;
  for (const Stencil::Point& point : stencil.points)
    all.insert(all.end(), point.accesses.begin(), point.accesses.end());
  const Address address = addresses_.locate(stencil.first(), active);
  if (address.unusual == nullptr) return emit_point(all, address);
  const auto careful = [&] {
    for (const Stencil::Point& point : stencil.points) {
      const Access& first = *point.accesses.front();
      write_each_lane(point.accesses, addresses_.ask_monitor(first, addresses_.locate(first, active)));
    }
  };
  builder_.branch(address.unusual, careful, [&] { emit_point(all, address); }, Odds::Rare);
}

bool WriteEmitter::needs_atomics(const Access& write) const {
  return promises_.variant.concurrency == Concurrency::Shared && task_.sharing[write.number] != Sharing::Owned;
}

// `cell` is that of the first of `writes`.
llvm::Value* WriteEmitter::pointer(const Access& write, const Writes& writes, llvm::Value* cell) {
  const Stencils& stencils = addresses_.stencils();
  if (llvm::Value* rows = addresses_.rows_between(*writes.front(), write)) {
    cell = builder_.CreateAdd(builder_.CreateSExt(cell, builder_.getInt64Ty()),
                              builder_.CreateSExt(rows, builder_.getInt64Ty()));
  }
  return addresses_.pointer(write, cell,
                            int64_t{stencils.point_of(write).offset} - stencils.point_of(*writes.front()).offset);
}

llvm::Value* WriteEmitter::written_vector(const Access& write) {
  const Value value = write.instruction->operands.back();
  return builder_.to_memory(builder_.widen(values_.at(value)), value.type);
}

// On values as they are in memory, where a `Bool` is a byte, except that an `F16` is widened.
llvm::Value* WriteEmitter::combine(const Access& atomic, llvm::Value* value, llvm::Value* old) {
  const Type type = working_type(task_.type_of(atomic));
  return emit_arithmetic(builder_, atomic.instruction->combine, type == Type::Bool ? Type::U8 : type, value, old);
}

void WriteEmitter::reduce(const Writes& writes, const Address& address) {
  for (const Access* write : writes) {
    const auto [sum, cell] = sums_.at(write->number);
    llvm::Value* admitted = address.checked ? builder_.any(address.mask) : builder_.getTrue();
    builder_.CreateStore(builder_.CreateSelect(admitted, address.cell.value, builder_.read(cell)), cell);
    builder_.CreateStore(builder_.add(builder_.read(sum), builder_.or_zero(address.mask, written_vector(*write))), sum);
  }
}

// As the element itself does, this passes over NaN.
llvm::Value* WriteEmitter::extreme_of_lanes(const Access& atomic, llvm::Value* mask) {
  llvm::Value* values = written_vector(atomic);
  const bool is_minimum = atomic.instruction->combine == Op::Min;
  llvm::Value* loser = nullptr;
  if (values->getType()->isFPOrFPVectorTy()) {
    loser = llvm::ConstantFP::getInfinity(values->getType(), /*Negative=*/!is_minimum);
    values = combine(atomic, values, loser);
  } else {
    loser = builder_.splat(builder_.CreateExtractElement(values, builder_.lowest_lane(builder_.to_bits(mask))));
  }
  values = builder_.blend(mask, values, loser);
  for (int half = builder_.lanes() / 2; half > 0; half /= 2) {
    values = combine(atomic, builder_.CreateShuffleVector(values, llvm::createSequentialMask(half, half, 0)),
                     builder_.CreateShuffleVector(values, llvm::createSequentialMask(0, half, 0)));
  }
  return builder_.CreateExtractElement(values, uint64_t{0});
}

void WriteEmitter::write_uniform(const Writes& writes, const Address& address) {
  for (const Access* write : writes) {
    const Instruction& instruction = *write->instruction;
    const Lanes operand = values_.at(instruction.operands.back());
    llvm::Value* value = nullptr;
    if (operand.spread.is_uniform() && (instruction.op == Op::Store || builder_.lanes() == 1)) {
      value = builder_.to_memory(operand.value, instruction.operands.back().type);
    } else if (instruction.op == Op::Store) {
      // The last lane wins, as it would in a plain loop.
      llvm::Value* leading =
          builder_.CreateBinaryIntrinsic(llvm::Intrinsic::ctlz, builder_.to_bits(address.mask), builder_.getTrue());
      value = builder_.CreateExtractElement(written_vector(*write), builder_.CreateSub(builder_.getInt32(31), leading));
    } else if (only_keeps_extreme(*write)) {
      value = extreme_of_lanes(*write, address.mask);
    } else {
      value = builder_.sum_lanes(builder_.or_zero(address.mask, written_vector(*write)));
    }
    write_element(*write, addresses_.pointer(*write, address.cell.value), value);
  }
}

// A masked store costs many times a plain one on some CPUs, so the usual masks branch around it: all lanes, and those
// that the last group of a row has.
void WriteEmitter::write_consecutive(const Writes& writes, llvm::Value* first_cell, llvm::Value* mask) {
  llvm::Value* all = builder_.getInt32(builder_.lanes());
  // A null `count` stands for any mask.
  const auto write_lanes = [&](llvm::Value* count) {
    for (const Access* write : writes) {
      llvm::Value* target = pointer(*write, writes, first_cell);
      const Type type = task_.type_of(*write);
      llvm::Value* value = written_vector(*write);
      if (write->instruction->op == Op::Atomic) {
        llvm::Value* old =
            builder_.load_lanes(builder_.memory_type(type), target, count == all ? builder_.all_lanes() : mask);
        old = widen(builder_, old, type);
        if (outcome_ != nullptr) builder_.CreateStore(old, outcome_);
        value = combine(*write, value, old);
      }
      value = narrow(builder_, value, type);
      if (count == nullptr) {
        builder_.CreateMaskedStore(value, target, addresses_.alignment(*write), builder_.to_flags(mask));
      } else {
        store_first(count, *write, target, value);
      }
    }
  };
  if (mask == builder_.all_lanes()) return write_lanes(all);
  builder_.branch(
      builder_.all(mask), [&] { write_lanes(all); },
      [&] {
        const bool is_open = tail_lanes_ != nullptr && !llvm::isa<llvm::Constant>(tail_lanes_);
        if (tail_lanes_ == nullptr || tail_lanes_ == builder_.getInt32(0) || (is_open && builder_.has_mask_registers()))
          return write_lanes(nullptr);
        llvm::Value* tail =
            builder_.CreateSub(builder_.CreateShl(builder_.getInt32(1), tail_lanes_), builder_.getInt32(1));
        builder_.branch(
            builder_.CreateICmpEQ(builder_.to_bits(mask), tail), [&] { write_lanes(tail_lanes_); },
            [&] { write_lanes(nullptr); });
      });
}

// A count that is no constant is below the number of lanes, and takes a store for each of its bits.
void WriteEmitter::store_first(llvm::Value* count, const Access& write, llvm::Value* target, llvm::Value* value) {
  const auto store = [&](int lanes) {
    builder_.CreateAlignedStore(builder_.CreateShuffleVector(value, llvm::createSequentialMask(0, lanes, 0)), target,
                                addresses_.alignment(write));
  };
  if (const auto* known = llvm::dyn_cast<llvm::ConstantInt>(count))
    return store(static_cast<int>(known->getZExtValue()));
  for (int half = builder_.lanes() / 2; half > 0; half /= 2) {
    llvm::Value* taken = builder_.CreateAnd(count, half);
    llvm::AllocaInst* rest =
        builder_.slot_holding(builder_.CreateShuffleVector(value, llvm::createSequentialMask(0, half, 0)));
    builder_.branch(builder_.CreateIsNotNull(taken), [&] {
      store(half);
      builder_.CreateStore(builder_.CreateShuffleVector(value, llvm::createSequentialMask(half, half, 0)), rest);
    });
    value = builder_.read(rest);
    target = builder_.CreateGEP(value->getType()->getScalarType(), target, taken);
  }
}

// Each lane's value is repeated to fill the gap after it, which the mask leaves alone.
void WriteEmitter::write_strided(const Writes& writes, const Address& address) {
  const int stride = address.cell.spread.stride;
  const auto spread_out = [&](llvm::Value* lanes) {
    return builder_.CreateShuffleVector(lanes, llvm::createReplicatedMask(stride, builder_.lanes()));
  };
  llvm::SmallVector<llvm::Constant*> is_element;
  for (int i = 0; i < stride * builder_.lanes(); ++i) is_element.push_back(builder_.getInt1(i % stride == 0));
  llvm::Value* mask = builder_.CreateAnd(spread_out(address.mask), llvm::ConstantVector::get(is_element));
  for (const Access* write : writes) {
    llvm::Value* target = pointer(*write, writes, address.cell.value);
    llvm::Value* value = spread_out(written_vector(*write));
    const llvm::Align alignment = addresses_.alignment(*write);
    const Type type = task_.type_of(*write);
    if (write->instruction->op == Op::Atomic) {
      llvm::Type* elements = value->getType()->getWithNewType(builder_.memory_type(type));
      value =
          combine(*write, value, widen(builder_, builder_.CreateMaskedLoad(elements, target, alignment, mask), type));
    }
    builder_.CreateMaskedStore(narrow(builder_, value, type), target, alignment, mask);
  }
}

// In order of lanes, so that those that collide act as they would in a plain loop.
void WriteEmitter::write_each_lane(const Writes& writes, const Address& address) {
  const auto entry = [&](llvm::AllocaInst* table, llvm::Value* lane) {
    return builder_.CreateGEP(table->getAllocatedType()->getScalarType(), table, lane);
  };
  const auto pick = [&](llvm::AllocaInst* table, llvm::Value* lane) {
    return builder_.CreateLoad(table->getAllocatedType()->getScalarType(), entry(table, lane));
  };
  llvm::AllocaInst* cells = builder_.slot_holding(builder_.widen(address.cell));
  std::vector<llvm::AllocaInst*> operands;
  operands.reserve(writes.size());
  for (const Access* write : writes) operands.push_back(builder_.slot_holding(written_vector(*write)));
  builder_.for_each_lane(address.mask, [&](llvm::Value* lane) {
    llvm::Value* cell = pick(cells, lane);
    for (size_t i = 0; i < writes.size(); ++i) {
      llvm::Value* old = write_element(*writes[i], pointer(*writes[i], writes, cell), pick(operands[i], lane));
      if (outcome_ != nullptr) builder_.CreateStore(old, entry(outcome_, lane));
    }
  });
}

// Gives an atomic's old value.
llvm::Value* WriteEmitter::write_element(const Access& write, llvm::Value* pointer, llvm::Value* value) {
  if (write.instruction->op == Op::Store && write.instruction->immediate == Instruction::kSeldomChanges) {
    // This leaves the cache line shared.
    builder_.branch(
        builder_.CreateICmpNE(builder_.CreateLoad(value->getType(), pointer), value),
        [&] { builder_.CreateStore(value, pointer); }, {}, Odds::Rare);
    return nullptr;
  }
  const Type type = task_.type_of(write);
  llvm::Type* element = builder_.memory_type(type);
  if (write.instruction->op == Op::Store) return builder_.CreateStore(narrow(builder_, value, type), pointer);
  if (!needs_atomics(write)) {
    llvm::Value* old = widen(builder_, builder_.CreateLoad(element, pointer), type);
    builder_.CreateStore(narrow(builder_, combine(write, value, old), type), pointer);
    return old;
  }
  constexpr llvm::AtomicOrdering kRelaxed = llvm::AtomicOrdering::Monotonic;
  llvm::Type* bits_type = builder_.getIntNTy(element->getScalarSizeInBits());
  llvm::LoadInst* first_seen = builder_.CreateLoad(bits_type, pointer);
  first_seen->setAtomic(kRelaxed);
  llvm::AllocaInst* seen = builder_.slot_holding(first_seen);
  llvm::AllocaInst* pending = builder_.slot_holding(builder_.getTrue());
  const auto old = [&] { return widen(builder_, builder_.CreateBitCast(builder_.read(seen), element), type); };
  const auto wanted = [&] {
    return builder_.CreateBitCast(narrow(builder_, combine(write, value, old()), type), bits_type);
  };
  // An update that changes nothing, as most of a minimum's do, leaves the cache line shared.
  builder_.repeat_while(
      [&] { return builder_.CreateAnd(builder_.read(pending), builder_.CreateICmpNE(wanted(), builder_.read(seen))); },
      [&] {
        llvm::Value* outcome =
            builder_.CreateAtomicCmpXchg(pointer, builder_.read(seen), wanted(), {}, kRelaxed, kRelaxed);
        builder_.CreateStore(builder_.CreateExtractValue(outcome, 0), seen);
        builder_.CreateStore(builder_.CreateNot(builder_.CreateExtractValue(outcome, 1)), pending);
      });
  return old();
}

}  // namespace pullback::compiler::llvm_backend
