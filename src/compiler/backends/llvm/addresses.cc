#include "compiler/backends/llvm/addresses.h"

#include <algorithm>
#include <utility>

#include "compiler/analysis/flat.h"
#include "compiler/backends/llvm/symbols.h"

namespace pullback::compiler::llvm_backend {
namespace {

// In bytes. Smaller fields stay in the cache.
constexpr int64_t kSmallestPrefetchedField = 1 << 20;
constexpr int64_t kPrefetchDistance = 256;

llvm::Value* plus(LaneBuilder& builder, llvm::Value* value, int32_t constant) {
  return constant == 0 ? value : builder.CreateAdd(value, llvm::ConstantInt::getSigned(value->getType(), constant));
}

}  // namespace

AddressEmitter::AddressEmitter(LaneBuilder& builder, const AnalysedTask& task, const Promises& promises,
                               const ValueMap<Lanes>& values)
    : builder_(builder),
      task_(task),
      promises_(promises),
      values_(values),
      stencils_(task),
      index_table_(builder.slot(llvm::ArrayType::get(builder.vector_of(builder.getInt32Ty()), kMaxAxes))) {}

void AddressEmitter::forget() {
  located_.clear();
  resolved_.clear();
  prefetched_.clear();
}

Address AddressEmitter::locate(const Access& access, llvm::Value* active) {
  const Stencil& stencil = stencils_.of(access);
  const auto [entry, is_new] = located_.try_emplace(&stencil);
  if (is_new) {
    entry->second = {.mask = active, .unusual = needs_monitor(stencil, active)};
    find_cell(stencil.first(), entry->second);
    if (entry->second.cell.spread.is_varying() && entry->second.consecutive == nullptr) test_consecutive(entry->second);
  }
  Address address = entry->second;
  const int32_t offset = stencils_.point_of(access).offset;
  llvm::Value* rows = rows_between(stencil.first(), access);
  const auto move = [&](llvm::Value* cell) {
    if (rows != nullptr) cell = builder_.CreateAdd(cell, cell->getType()->isVectorTy() ? builder_.splat(rows) : rows);
    return plus(builder_, cell, offset);
  };
  address.cell.value = move(address.cell.value);
  if (address.first_cell != nullptr) address.first_cell = move(address.first_cell);
  return address;
}

llvm::Value* AddressEmitter::length(Length length, Type type) {
  if (length.is_constant()) return llvm::ConstantInt::get(builder_.scalar_type(type), length.value);
  llvm::Value*& value = lengths_[{builder_.function(), length.parameter}];
  if (value == nullptr) {
    value = builder_.context_entry(offsetof(Context, parameters), builder_.scalar_type(type), length.parameter,
                                   sizeof(Scalar));
  }
  return value;
}

llvm::Value* AddressEmitter::room(Length whole, int64_t span) {
  if (whole.is_constant()) return builder_.getInt32(std::max<int64_t>(0, whole.value - span + 1));
  if (span == 1) return length(whole);
  return builder_.CreateBinaryIntrinsic(llvm::Intrinsic::usub_sat, length(whole), builder_.getInt32(span - 1));
}

llvm::Value* AddressEmitter::rows_between(const Access& from, const Access& to) {
  const Buffer& buffer = task_.buffer_of(to);
  llvm::Value* cells = nullptr;
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    const int32_t steps = stencils_.point_of(to).steps[axis] - stencils_.point_of(from).steps[axis];
    if (steps == 0) continue;
    llvm::Value* term = builder_.CreateMul(length(buffer.stride(axis)), builder_.getInt32(steps));
    cells = cells != nullptr ? builder_.CreateAdd(cells, term) : term;
  }
  return cells;
}

const Address& AddressEmitter::resolve(const Access& access, llvm::Value* active) {
  const auto [entry, is_new] = resolved_.try_emplace(&stencils_.point_of(access));
  Address& address = entry->second;
  if (is_new) address = locate(access, active);
  if (address.unusual == nullptr) return address;
  llvm::AllocaInst* admitted = builder_.slot_holding(active);
  builder_.branch(
      address.unusual, [&] { builder_.CreateStore(ask_monitor(access, address).mask, admitted); }, {}, Odds::Rare);
  address.mask = builder_.read(admitted);
  address.unusual = nullptr;
  address.checked = true;
  return address;
}

// The indices are made from those of the stencil's first access, since a load may come here ahead of its own.
llvm::Value* AddressEmitter::call_monitor(const char* symbol, llvm::Type* result, const Access& access,
                                          llvm::Value* mask) {
  const Access& first = stencils_.of(access).first();
  for (size_t axis = 0; axis < access.indices.size(); ++axis) {
    const auto shift = static_cast<int32_t>(access.indices[axis].constant - first.indices[axis].constant);
    builder_.CreateStore(plus(builder_, builder_.widen(values_.at(first.instruction->operands[axis])), shift),
                         builder_.CreateConstGEP2_64(index_table_->getAllocatedType(), index_table_, 0, axis));
  }
  return builder_.call(symbol, result,
                       {builder_.context(), builder_.getInt32(access.number), index_table_,
                        builder_.getInt32(builder_.lanes()), builder_.to_bits(mask)});
}

// Lanes that go their own ways may all meet in one element, so each is a term, and only the one that ends the count is
// spilt. Otherwise each element gets one term.
void AddressEmitter::count_terms(const Access& last, llvm::Value* active) {
  const auto varies = [&](Value index) { return values_.at(index).spread.is_varying(); };
  const int terms = std::ranges::any_of(last.instruction->indices(), varies) ? builder_.lanes() : 1;
  llvm::Value* counter = builder_.context_field(offsetof(Context, terms_to_spill));
  llvm::Value* before = builder_.CreateLoad(builder_.getInt32Ty(), counter);
  llvm::Value* left = builder_.CreateSub(before, builder_.getInt32(terms));
  builder_.CreateStore(left, counter);
  const auto spill = [&] {
    llvm::Value* mask = active;
    if (terms != 1)
      mask = builder_.CreateAnd(mask, builder_.from_bits(builder_.CreateShl(builder_.getInt32(1), before)));
    call_monitor(kSpillSymbol, builder_.getVoidTy(), last, mask);
  };
  builder_.branch(builder_.CreateIsNeg(left), spill, {}, Odds::Rare);
}

Address AddressEmitter::ask_monitor(const Access& access, Address located) {
  located.mask = builder_.from_bits(call_monitor(kAdmitSymbol, builder_.getInt32Ty(), access, located.mask));
  located.unusual = nullptr;
  located.checked = true;
  return located;
}

// Null if the answer is always no.
llvm::Value* AddressEmitter::needs_monitor(const Stencil& stencil, llvm::Value* active) {
  const auto either = [&](llvm::Value* a, llvm::Value* b) { return a != nullptr ? builder_.CreateOr(a, b) : b; };
  const Access& access = stencil.first();
  const Buffer& buffer = task_.buffer_of(access);
  int in_range = ~0;
  for (const Stencil::Point& point : stencil.points) in_range &= promises_.axes_in_range[point.accesses[0]->number];
  llvm::Value* unusual = nullptr;
  llvm::Value* lanes_outside = nullptr;
  for (int axis = 0; axis < buffer.layout.rank(); ++axis) {
    if ((in_range >> axis & 1) != 0) continue;
    const auto [low, high] = stencil.reach[axis];
    const Lanes index = values_.at(access.instruction->operands[axis]);
    llvm::Value* limit = room(buffer.extent(axis), high - low + 1);
    if (index.spread.is_uniform()) {
      unusual = either(unusual, builder_.CreateICmpUGE(plus(builder_, index.value, low), limit));
    } else {
      llvm::Value* outside = builder_.CreateICmpUGE(plus(builder_, builder_.widen(index), low), builder_.splat(limit));
      lanes_outside = either(lanes_outside, builder_.from_flags(outside));
    }
  }
  if (access.writes() && access.place().plane == Plane::Primal && !buffer.is_local && !promises_.unwatched) {
    llvm::Value* watched =
        builder_.context_entry(offsetof(Context, watched), builder_.getInt8Ty(), access.place().buffer, 1);
    unusual = either(unusual, builder_.CreateIsNotNull(watched));
  }
  return lanes_outside != nullptr ? either(unusual, builder_.any(builder_.CreateAnd(lanes_outside, active))) : unusual;
}

// Where a group spans rows its indices vary irregularly, but their sum may not.
std::optional<Lanes> AddressEmitter::flat_cell_of(const Access& access) {
  if (position_ == nullptr) return std::nullopt;
  const std::optional<FlatCell> flat = find_flat_cell(task_.task, task_.buffer_of(access), access);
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
void AddressEmitter::find_cell(const Access& access, Address& address) {
  if (const std::optional<Lanes> cell = flat_cell_of(access)) {
    address.cell = *cell;
    return;
  }
  const auto sum = [&](llvm::Value* a, llvm::Value* b) { return a != nullptr ? builder_.CreateAdd(a, b) : b; };
  llvm::Value* regular = builder_.getInt32(0);
  llvm::Value* irregular = nullptr;
  // From one lane to the next: the constant part, and the part that depends on the launch.
  uint32_t lane_stride = 0;
  llvm::Value* open_stride = nullptr;
  for (int axis = 0; axis < std::ssize(access.indices); ++axis) {
    const Lanes index = values_.at(access.instruction->operands[axis]);
    const Length stride = task_.buffer_of(access).stride(axis);
    if (index.spread.is_varying()) {
      irregular = sum(irregular, builder_.CreateMul(index.value, builder_.splat(length(stride))));
      continue;
    }
    regular = builder_.CreateAdd(regular, builder_.CreateMul(index.value, length(stride)));
    if (stride.is_constant()) {
      lane_stride += static_cast<uint32_t>(index.spread.stride * stride.value);
    } else if (!index.spread.is_uniform()) {
      open_stride = sum(open_stride, builder_.CreateMul(length(stride), builder_.getInt32(index.spread.stride)));
    }
  }
  address.cell = {regular, Spread::with_stride(lane_stride)};
  if (open_stride != nullptr) {
    if (irregular == nullptr) {
      address.consecutive = builder_.CreateICmpEQ(open_stride, builder_.getInt32(1 - lane_stride));
      address.first_cell = regular;
    }
    irregular = sum(irregular, builder_.CreateMul(builder_.splat(open_stride), builder_.ramp()));
  }
  const auto uniform = [&](Value index) { return values_.at(index).spread.is_uniform(); };
  if (irregular != nullptr) {
    address.cell = {builder_.CreateAdd(irregular, builder_.widen(address.cell)), Spread::varying()};
  } else if (lane_stride == 0 && !std::ranges::all_of(access.instruction->indices(), uniform)) {
    // Strides that cancel, as in x[i, -n * i], leave one cell but not one answer from the monitor.
    address.cell = {builder_.widen(address.cell), Spread::varying()};
  }
}

void AddressEmitter::test_consecutive(Address& address) {
  llvm::Value* starts = builder_.CreateSub(address.cell.value, builder_.ramp());
  llvm::Value* bits = builder_.CreateOr(builder_.to_bits(address.mask), 1U << (builder_.lanes() - 1));
  address.first_cell = builder_.CreateExtractElement(starts, builder_.lowest_lane(bits));
  llvm::Value* apart = builder_.from_flags(builder_.CreateICmpNE(starts, builder_.splat(address.first_cell)));
  address.consecutive = builder_.CreateNot(builder_.any(builder_.CreateAnd(apart, address.mask)));
}

llvm::Value* AddressEmitter::pointer(const Access& access, llvm::Value* cell, int64_t offset) {
  const Buffer& buffer = task_.buffer_of(access);
  const bool to_sink = task_.sharing[access.number] == Sharing::Scatter;
  llvm::Type* element = builder_.memory_type(task_.type_of(access));
  Place place = access.place();
  if (buffer.plane().is_constant()) offset += std::exchange(place.component, 0) * buffer.plane().value;
  llvm::Value*& base = bases_[{builder_.function(), place, to_sink}];
  if (base == nullptr) {
    base = builder_.context_entry(to_sink ? offsetof(Context, sinks) : offsetof(Context, arrays), builder_.getPtrTy(),
                                  place.array(), sizeof(std::byte*));
    if (place.component != 0) {
      llvm::Value* plane = length(buffer.plane(), Type::I64);
      base = builder_.at_entry([&] {
        return builder_.CreateGEP(element, base, builder_.CreateMul(plane, builder_.getInt64(place.component)));
      });
    }
  }
  // With the constant last, all components share one address register. A gather wants it in its scalar base.
  if (cell->getType()->isVectorTy()) {
    return builder_.CreateGEP(element, builder_.CreateConstGEP1_64(element, base, offset), cell);
  }
  return builder_.CreateConstGEP1_64(element, builder_.CreateGEP(element, base, cell), offset);
}

// A loop over vector fields and their gradients walks more streams than the hardware follows. One prefetch serves
// all the accesses to a component that share their first index, such as a stencil's within one time step. Where
// lengths vary, those that the kernel was built with stand for all.
void AddressEmitter::prefetch(const Access& access, const Address& address) {
  const Buffer& buffer = task_.buffer_of(access);
  if (address.cell.spread.stride != 1 ||
      buffer.layout.elements() * size_of(task_.type_of(access)) < kSmallestPrefetchedField ||
      !prefetched_.emplace(access.place(), access.instruction->operands[0].id).second) {
    return;
  }
  llvm::Value* ahead = builder_.CreatePtrAdd(pointer(access, address.cell.value), builder_.getInt64(kPrefetchDistance));
  builder_.CreateIntrinsic(
      llvm::Intrinsic::prefetch, {builder_.getPtrTy()},
      {ahead, /*read*/ builder_.getInt32(0), /*into all caches*/ builder_.getInt32(3), /*data*/ builder_.getInt32(1)});
}

}  // namespace pullback::compiler::llvm_backend
