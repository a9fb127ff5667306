#include "compiler/backends/llvm/memory.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>

#include "compiler/analysis/flat.h"
#include "compiler/backends/llvm/arithmetic.h"
#include "compiler/backends/llvm/symbols.h"

namespace pullback::compiler::llvm_backend {
namespace {

// Up to this stride, loading every element in between and shuffling beats a gather.
constexpr int kLargestShuffledStride = 4;

// In bytes. Smaller fields stay in the cache.
constexpr int64_t kSmallestPrefetchedField = 1 << 20;
constexpr int64_t kPrefetchDistance = 256;

llvm::Align alignment_of(const Buffer& buffer) { return llvm::Align(size_of(buffer.type)); }

}  // namespace

MemoryEmitter::MemoryEmitter(LaneBuilder& builder, const AnalysedTask& task, const Spreads& spreads,
                             const Promises& promises, ValueMap<Lanes>& values)
    : builder_(builder),
      task_(task),
      spreads_(spreads),
      promises_(promises),
      values_(values),
      index_table_(builder.slot(llvm::ArrayType::get(builder.mask_type(), kMaxAxes))) {
  for (const int number : task.reductions) {
    llvm::Type* type = builder.register_type(task.buffer_of(task.accesses.all()[number]).type, Spread::varying());
    sums_[number] = {builder.slot_holding(LaneBuilder::zero(type)), builder.slot_holding(builder.getInt32(-1))};
  }
}

void MemoryEmitter::finish() {
  for (size_t i = 0; i < task_.reductions.size(); ++i) {
    llvm::Value* sums = builder_.CreateLoad(builder_.getPtrTy(), builder_.context_field(offsetof(Context, sums)));
    const auto field = [&](size_t offset) {
      return builder_.CreatePtrAdd(sums, builder_.getInt64(i * sizeof(PartialSum) + offset));
    };
    const auto [sum, cell] = sums_.at(task_.reductions[i]);
    builder_.CreateStore(builder_.sum_lanes(builder_.read(sum)), field(offsetof(PartialSum, sum)));
    builder_.CreateStore(builder_.read(cell), field(offsetof(PartialSum, cell)));
  }
}

const Buffer& MemoryEmitter::buffer_of(const Instruction& access) const {
  return task_.signature.buffers[access.place.buffer];
}

Sharing MemoryEmitter::sharing_of(const Instruction& access) const {
  return task_.sharing[task_.accesses.of(access).number];
}

bool MemoryEmitter::needs_atomics(const Instruction& access) const {
  return promises_.concurrency == Concurrency::Shared && sharing_of(access) != Sharing::Owned;
}

// `cell` may be a vector, which gives a vector of pointers.
llvm::Value* MemoryEmitter::pointer(const Instruction& access, llvm::Value* cell) {
  const Buffer& buffer = buffer_of(access);
  const bool to_sink = sharing_of(access) == Sharing::Scatter;
  llvm::Value*& base = bases_[{access.place.array(), to_sink}];
  if (base == nullptr) {
    base = builder_.context_entry(to_sink ? offsetof(Context, sinks) : offsetof(Context, arrays), builder_.getPtrTy(),
                                  access.place.array(), sizeof(std::byte*));
  }
  llvm::Type* element = builder_.memory_type(buffer.type);
  const int64_t plane = access.place.component * buffer.layout.plane();
  // With the constant last, all components share one address register. A gather wants it in its scalar base.
  if (cell->getType()->isVectorTy())
    return builder_.CreateGEP(element, builder_.CreateConstGEP1_64(element, base, plane), cell);
  return builder_.CreateConstGEP1_64(element, builder_.CreateGEP(element, base, cell), plane);
}

size_t MemoryEmitter::emit(std::span<const Instruction> code, llvm::Value* active, Addresses& known) {
  const Instruction& first = code.front();
  size_t count = 1;
  const auto joins = [&](const Instruction& next) {
    const auto clashes = [&](const Instruction& member) {
      return member.place == next.place || (member.op == Op::Atomic && !member.results.empty());
    };
    return next.op == first.op && next.place.array() == first.place.array() && next.combine == first.combine &&
           std::ranges::equal(next.indices(), first.indices()) && sharing_of(next) == sharing_of(first) &&
           (next.op == Op::Load || next.results.empty()) && std::ranges::none_of(code.first(count), clashes);
  };
  while (count < code.size() && joins(code[count])) ++count;
  const Group group = code.first(count);

  std::vector<int32_t> key = {first.place.array(), static_cast<int32_t>(first.op)};
  for (const Value index : first.indices()) key.push_back(index.id);
  auto address = known.find(key);
  if (address == known.end()) address = known.emplace(std::move(key), resolve(first, active)).first;

  for (const Instruction& access : group) {
    prefetch(access, address->second);
    if (access.results.empty()) continue;
    llvm::Type* type = builder_.memory_type(access.result().type);
    if (spreads_.of(access.result()).is_varying()) type = builder_.vector_of(type);
    outcomes_[&access] = builder_.slot_holding(LaneBuilder::zero(type));
  }
  if (first.op == Op::Load) {
    load(group, address->second);
  } else {
    write(group, address->second);
  }
  for (const Instruction& access : group) {
    if (access.results.empty()) continue;
    const Value result = access.result();
    values_[result] = {builder_.from_memory(builder_.read(outcomes_.at(&access)), result.type), spreads_.of(result)};
  }
  return count;
}

MemoryEmitter::Address MemoryEmitter::resolve(const Instruction& access, llvm::Value* active) {
  Address address{.mask = active, .checked = false, .cell = cell_of(access)};
  if (llvm::Value* unusual = needs_monitor(access, active)) {
    llvm::AllocaInst* admitted = builder_.slot_holding(active);
    builder_.branch(unusual, [&] { builder_.CreateStore(ask_monitor(access, active), admitted); }, {}, Odds::Rare);
    address.mask = builder_.read(admitted);
    address.checked = true;
  }
  if (address.cell.spread.is_varying()) test_consecutive(address);
  return address;
}

// A loop over vector fields and their gradients walks more streams than the hardware follows. One prefetch serves
// all the accesses to a component that share their first index, such as a stencil's within one time step.
void MemoryEmitter::prefetch(const Instruction& access, const Address& address) {
  const Buffer& buffer = buffer_of(access);
  if (address.cell.spread.stride != 1 || buffer.layout.elements() * size_of(buffer.type) < kSmallestPrefetchedField ||
      !prefetched_.emplace(access.place, access.operands[0].id).second) {
    return;
  }
  llvm::Value* ahead = builder_.CreatePtrAdd(pointer(access, address.cell.value), builder_.getInt64(kPrefetchDistance));
  builder_.CreateIntrinsic(
      llvm::Intrinsic::prefetch, {builder_.getPtrTy()},
      {ahead, /*read*/ builder_.getInt32(0), /*into all caches*/ builder_.getInt32(3), /*data*/ builder_.getInt32(1)});
}

// Null if the answer is always no.
llvm::Value* MemoryEmitter::needs_monitor(const Instruction& access, llvm::Value* active) {
  const auto either = [&](llvm::Value* a, llvm::Value* b) { return a != nullptr ? builder_.CreateOr(a, b) : b; };
  const Buffer& buffer = buffer_of(access);
  const int in_range = promises_.axes_in_range[task_.accesses.of(access).number];
  llvm::Value* unusual = nullptr;
  llvm::Value* lanes_outside = nullptr;
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    const int32_t extent = buffer.layout.axes()[axis].extent;
    if ((in_range >> axis & 1) != 0) continue;
    const Lanes index = values_.at(access.operands[axis]);
    llvm::Value* limit = builder_.getInt32(extent);
    if (index.spread.is_uniform()) {
      unusual = either(unusual, builder_.CreateICmpUGE(index.value, limit));
    } else {
      llvm::Value* outside = builder_.CreateICmpUGE(builder_.widen(index), builder_.splat(limit));
      lanes_outside = either(lanes_outside, builder_.from_flags(outside));
    }
  }
  if (access.op != Op::Load && access.place.plane == Plane::Primal && !buffer.is_local && !promises_.unwatched) {
    llvm::Value* watched =
        builder_.context_entry(offsetof(Context, watched), builder_.getInt8Ty(), access.place.buffer, 1);
    unusual = either(unusual, builder_.CreateIsNotNull(watched));
  }
  return lanes_outside != nullptr ? either(unusual, builder_.any(builder_.CreateAnd(lanes_outside, active))) : unusual;
}

llvm::Value* MemoryEmitter::ask_monitor(const Instruction& access, llvm::Value* active) {
  for (size_t axis = 0; axis < access.indices().size(); ++axis) {
    builder_.CreateStore(builder_.widen(values_.at(access.operands[axis])),
                         builder_.CreateConstGEP1_64(builder_.mask_type(), index_table_, axis));
  }
  return builder_.from_bits(
      builder_.call(kAdmitSymbol, builder_.getInt32Ty(),
                    {builder_.context(), builder_.getInt32(task_.accesses.of(access).number), index_table_,
                     builder_.getInt32(builder_.lanes()), builder_.to_bits(active)}));
}

// Where a group spans rows its indices vary irregularly, but their sum may not.
std::optional<Lanes> MemoryEmitter::flat_cell_of(const Instruction& access) {
  if (position_ == nullptr) return std::nullopt;
  const std::optional<FlatCell> flat = find_flat_cell(task_.task, buffer_of(access).layout, task_.accesses.of(access));
  if (!flat || flat->step == 0) return std::nullopt;
  llvm::Value* cell = builder_.getInt32(flat->rest.constant);
  for (const auto& [atom, factor] : flat->rest.terms) {
    const Lanes term = values_.at(Value{atom});
    if (!term.spread.is_uniform()) return std::nullopt;
    cell = builder_.CreateAdd(cell, builder_.CreateMul(term.value, builder_.getInt32(factor)));
  }
  return Lanes{builder_.CreateAdd(cell, builder_.CreateMul(position_, builder_.getInt32(flat->step))),
               Spread::with_stride(flat->step)};
}

// The sum may wrap, but not for a lane that is admitted, since a plane has fewer than 2^31 cells.
Lanes MemoryEmitter::cell_of(const Instruction& access) {
  if (const std::optional<Lanes> cell = flat_cell_of(access)) return *cell;
  llvm::Value* regular = builder_.getInt32(0);
  llvm::Value* irregular = nullptr;
  uint32_t lane_stride = 0;
  for (size_t axis = 0; axis < access.indices().size(); ++axis) {
    const Lanes index = values_.at(access.operands[axis]);
    const int32_t stride = buffer_of(access).layout.axes()[axis].stride;
    llvm::Value* term = builder_.CreateMul(index.value, llvm::ConstantInt::get(index.value->getType(), stride));
    if (index.spread.is_varying()) {
      irregular = irregular != nullptr ? builder_.CreateAdd(irregular, term) : term;
    } else {
      regular = builder_.CreateAdd(regular, term);
      lane_stride += static_cast<uint32_t>(index.spread.stride) * static_cast<uint32_t>(stride);
    }
  }
  Lanes cell{regular, Spread::with_stride(lane_stride)};
  if (irregular != nullptr) return {builder_.CreateAdd(irregular, builder_.widen(cell)), Spread::varying()};
  // Strides that cancel, as in x[i, -n * i], leave one cell but not one answer from the monitor.
  const auto uniform = [&](Value index) { return values_.at(index).spread.is_uniform(); };
  if (lane_stride == 0 && !std::ranges::all_of(access.indices(), uniform))
    return {builder_.widen(cell), Spread::varying()};
  return cell;
}

void MemoryEmitter::test_consecutive(Address& address) {
  llvm::Value* starts = builder_.CreateSub(address.cell.value, builder_.ramp());
  llvm::Value* bits = builder_.CreateOr(builder_.to_bits(address.mask), 1U << (builder_.lanes() - 1));
  address.first_cell = builder_.CreateExtractElement(starts, builder_.lowest_lane(bits));
  llvm::Value* apart = builder_.from_flags(builder_.CreateICmpNE(starts, builder_.splat(address.first_cell)));
  address.consecutive = builder_.CreateNot(builder_.any(builder_.CreateAnd(apart, address.mask)));
}

llvm::Value* MemoryEmitter::load_uniform(const Instruction& load, const Address& address) {
  llvm::Type* type = builder_.memory_type(load.result().type);
  const auto writes = [&](int number) { return task_.accesses.all()[number].writes(); };
  if (!address.checked && llvm::isa<llvm::Constant>(address.cell.value) &&
      std::ranges::none_of(task_.accesses.to(load.place), writes)) {
    return builder_.at_entry([&] { return builder_.CreateLoad(type, pointer(load, address.cell.value)); });
  }
  if (!address.checked) return builder_.CreateLoad(type, pointer(load, address.cell.value));
  if (buffer_of(load).layout.cells() == 0) return LaneBuilder::zero(type);
  llvm::Value* admitted = builder_.any(address.mask);
  llvm::Value* cell = builder_.CreateSelect(admitted, address.cell.value, builder_.getInt32(0));
  return builder_.CreateSelect(admitted, builder_.CreateLoad(type, pointer(load, cell)), LaneBuilder::zero(type));
}

llvm::Value* MemoryEmitter::load_consecutive(const Instruction& access, llvm::Value* first_cell, llvm::Value* mask) {
  const Buffer& buffer = buffer_of(access);
  llvm::Type* type = builder_.vector_of(builder_.memory_type(buffer.type));
  if (mask == nullptr) return builder_.CreateAlignedLoad(type, pointer(access, first_cell), alignment_of(buffer));
  return builder_.CreateMaskedLoad(type, pointer(access, first_cell), alignment_of(buffer), builder_.to_flags(mask),
                                   LaneBuilder::zero(type));
}

llvm::Value* MemoryEmitter::gather(const Instruction& load, const Address& address) {
  const Buffer& buffer = buffer_of(load);
  llvm::Type* type = builder_.vector_of(builder_.memory_type(buffer.type));
  return builder_.CreateMaskedGather(type, pointer(load, builder_.widen(address.cell)), alignment_of(buffer),
                                     builder_.to_flags(address.mask), LaneBuilder::zero(type));
}

void MemoryEmitter::load(Group group, const Address& address) {
  const auto each = [&](auto read) {
    return [&, read] {
      for (const Instruction& access : group) builder_.CreateStore(read(access), outcomes_.at(&access));
    };
  };
  const auto gathered = each([&](const Instruction& access) { return gather(access, address); });
  const Buffer& buffer = buffer_of(group.front());
  const int stride = address.cell.spread.stride;
  const int span = std::clamp(stride, 0, kLargestShuffledStride) * builder_.lanes();

  if (address.cell.spread.is_uniform()) {
    each([&](const Instruction& access) { return load_uniform(access, address); })();
  } else if (address.cell.spread.is_varying()) {
    const auto plain = [&](const Instruction& access) {
      return load_consecutive(access, address.first_cell, address.mask);
    };
    builder_.branch(address.consecutive, each(plain), gathered);
  } else if (stride == 1) {
    each([&](const Instruction& access) { return load_consecutive(access, address.cell.value, address.mask); })();
  } else if (stride > 1 && stride <= kLargestShuffledStride && span <= buffer.layout.cells()) {
    llvm::SmallVector<int> picks;
    for (int lane = 0; lane < builder_.lanes(); ++lane) picks.push_back(lane * stride);
    const auto shuffled = [&](const Instruction& access) {
      llvm::Type* wide = llvm::FixedVectorType::get(builder_.memory_type(buffer.type), span);
      llvm::Value* all = builder_.CreateAlignedLoad(wide, pointer(access, address.cell.value), alignment_of(buffer));
      llvm::Value* picked = builder_.CreateShuffleVector(all, picks);
      return address.checked ? builder_.or_zero(address.mask, picked) : picked;
    };
    llvm::Value* overhangs =
        builder_.CreateICmpUGT(address.cell.value, builder_.getInt32(buffer.layout.cells() - span));
    builder_.branch(overhangs, gathered, each(shuffled), Odds::Rare);
  } else {
    gathered();
  }
}

llvm::Value* MemoryEmitter::written_vector(const Instruction& access) {
  const Value value = access.operands.back();
  return builder_.to_memory(builder_.widen(values_.at(value)), value.type);
}

// On values as they are in memory, where a `Bool` is a byte.
llvm::Value* MemoryEmitter::combine(const Instruction& atomic, llvm::Value* value, llvm::Value* old) {
  const Type type = buffer_of(atomic).type;
  return emit_arithmetic(builder_, atomic.combine, type == Type::Bool ? Type::U8 : type, value, old);
}

void MemoryEmitter::write(Group group, const Address& address) {
  const Instruction& first = group.front();
  const Spread spread = address.cell.spread;
  if (sharing_of(first) == Sharing::Reduction) {
    for (const Instruction& access : group) {
      const auto [sum, cell] = sums_.at(task_.accesses.of(access).number);
      llvm::Value* admitted = address.checked ? builder_.any(address.mask) : builder_.getTrue();
      builder_.CreateStore(builder_.CreateSelect(admitted, address.cell.value, builder_.read(cell)), cell);
      builder_.CreateStore(builder_.add(builder_.read(sum), builder_.or_zero(address.mask, written_vector(access))),
                           sum);
    }
  } else if (spread.is_uniform() && (first.op == Op::Store || task_.accesses.of(first).only_adds())) {
    if (!address.checked) return write_uniform(group, address);
    builder_.branch(builder_.any(address.mask), [&] { write_uniform(group, address); });
  } else if (spread.is_varying() && !needs_atomics(first)) {
    builder_.branch(
        address.consecutive, [&] { write_consecutive(group, address.first_cell, address.mask); },
        [&] { write_each_lane(group, address); });
  } else if (spread.stride == 1 && !needs_atomics(first)) {
    write_consecutive(group, address.cell.value, address.mask);
  } else {
    write_each_lane(group, address);
  }
}

void MemoryEmitter::write_uniform(Group group, const Address& address) {
  for (const Instruction& access : group) {
    const Lanes operand = values_.at(access.operands.back());
    llvm::Value* value = nullptr;
    if (operand.spread.is_uniform() && (access.op == Op::Store || builder_.lanes() == 1)) {
      value = builder_.to_memory(operand.value, access.operands.back().type);
    } else if (access.op == Op::Store) {
      // The last lane wins, as it would in a plain loop.
      llvm::Value* leading =
          builder_.CreateBinaryIntrinsic(llvm::Intrinsic::ctlz, builder_.to_bits(address.mask), builder_.getTrue());
      value = builder_.CreateExtractElement(written_vector(access), builder_.CreateSub(builder_.getInt32(31), leading));
    } else {
      value = builder_.sum_lanes(builder_.or_zero(address.mask, written_vector(access)));
    }
    write_element(access, pointer(access, address.cell.value), value);
  }
}

// A masked store costs many times a plain one on some CPUs, so the usual masks branch around it: all lanes, and those
// that the last group of a row has.
void MemoryEmitter::write_consecutive(Group group, llvm::Value* first_cell, llvm::Value* mask) {
  const auto write_lanes = [&](int count, llvm::Value* partial) {
    for (const Instruction& access : group) {
      llvm::Value* value = written_vector(access);
      if (access.op == Op::Atomic) {
        llvm::Value* old = load_consecutive(access, first_cell, count == builder_.lanes() ? partial : mask);
        if (!access.results.empty()) builder_.CreateStore(old, outcomes_.at(&access));
        value = combine(access, value, old);
      }
      const llvm::Align alignment = alignment_of(buffer_of(access));
      if (partial == nullptr) {
        value = builder_.CreateShuffleVector(value, llvm::createSequentialMask(0, count, 0));
        builder_.CreateAlignedStore(value, pointer(access, first_cell), alignment);
      } else {
        builder_.CreateMaskedStore(value, pointer(access, first_cell), alignment, builder_.to_flags(partial));
      }
    }
  };
  const auto write_some = [&] {
    const auto masked = [&] { write_lanes(builder_.lanes(), mask); };
    if (tail_lanes_ == 0) return masked();
    llvm::Value* is_tail = builder_.CreateICmpEQ(builder_.to_bits(mask), builder_.getInt32((1U << tail_lanes_) - 1));
    builder_.branch(is_tail, [&] { write_lanes(tail_lanes_, nullptr); }, masked);
  };
  builder_.branch(builder_.all(mask), [&] { write_lanes(builder_.lanes(), nullptr); }, write_some);
}

// In order of lanes, so that those that collide act as they would in a plain loop.
void MemoryEmitter::write_each_lane(Group group, const Address& address) {
  const auto entry = [&](llvm::AllocaInst* table, llvm::Value* lane) {
    return builder_.CreateGEP(table->getAllocatedType()->getScalarType(), table, lane);
  };
  const auto pick = [&](llvm::AllocaInst* table, llvm::Value* lane) {
    return builder_.CreateLoad(table->getAllocatedType()->getScalarType(), entry(table, lane));
  };
  llvm::AllocaInst* cells = builder_.slot_holding(builder_.widen(address.cell));
  std::vector<llvm::AllocaInst*> operands;
  for (const Instruction& access : group) operands.push_back(builder_.slot_holding(written_vector(access)));
  builder_.for_each_lane(address.mask, [&](llvm::Value* lane) {
    llvm::Value* cell = pick(cells, lane);
    for (size_t i = 0; i < group.size(); ++i) {
      llvm::Value* old = write_element(group[i], pointer(group[i], cell), pick(operands[i], lane));
      if (!group[i].results.empty()) builder_.CreateStore(old, entry(outcomes_.at(&group[i]), lane));
    }
  });
}

// Gives an atomic's old value.
llvm::Value* MemoryEmitter::write_element(const Instruction& access, llvm::Value* pointer, llvm::Value* value) {
  if (access.op == Op::Store) return builder_.CreateStore(value, pointer);
  if (!needs_atomics(access)) {
    llvm::Value* old = builder_.CreateLoad(value->getType(), pointer);
    builder_.CreateStore(combine(access, value, old), pointer);
    return old;
  }
  constexpr llvm::AtomicOrdering kRelaxed = llvm::AtomicOrdering::Monotonic;
  llvm::Type* bits_type = builder_.getIntNTy(value->getType()->getScalarSizeInBits());
  llvm::LoadInst* first_seen = builder_.CreateLoad(bits_type, pointer);
  first_seen->setAtomic(kRelaxed);
  llvm::AllocaInst* seen = builder_.slot_holding(first_seen);
  llvm::AllocaInst* pending = builder_.slot_holding(builder_.getTrue());
  const auto old = [&] { return builder_.CreateBitCast(builder_.read(seen), value->getType()); };
  builder_.repeat_while([&] { return builder_.read(pending); },
                        [&] {
                          llvm::Value* wanted = builder_.CreateBitCast(combine(access, value, old()), bits_type);
                          llvm::Value* outcome = builder_.CreateAtomicCmpXchg(pointer, builder_.read(seen), wanted, {},
                                                                              kRelaxed, kRelaxed);
                          builder_.CreateStore(builder_.CreateExtractValue(outcome, 0), seen);
                          builder_.CreateStore(builder_.CreateNot(builder_.CreateExtractValue(outcome, 1)), pending);
                        });
  return old();
}

}  // namespace pullback::compiler::llvm_backend
