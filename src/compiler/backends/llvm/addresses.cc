#include "compiler/backends/llvm/addresses.h"

#include <algorithm>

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

Address AddressEmitter::locate(const Access& access, llvm::Value* active) {
  const Stencil& stencil = stencils_.of(access);
  const auto [entry, is_new] = located_.try_emplace(&stencil);
  if (is_new) {
    entry->second = {.mask = active, .unusual = needs_monitor(stencil, active), .cell = cell_of(stencil.first())};
    if (entry->second.cell.spread.is_varying()) test_consecutive(entry->second);
  }
  Address address = entry->second;
  const int32_t offset = stencils_.point_of(access).offset;
  address.cell.value = plus(builder_, address.cell.value, offset);
  if (address.first_cell != nullptr) address.first_cell = plus(builder_, address.first_cell, offset);
  return address;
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
Address AddressEmitter::ask_monitor(const Access& access, Address located) {
  const Access& first = stencils_.of(access).first();
  for (size_t axis = 0; axis < access.indices.size(); ++axis) {
    const auto shift = static_cast<int32_t>(access.indices[axis].constant - first.indices[axis].constant);
    builder_.CreateStore(plus(builder_, builder_.widen(values_.at(first.instruction->operands[axis])), shift),
                         builder_.CreateConstGEP2_64(index_table_->getAllocatedType(), index_table_, 0, axis));
  }
  located.mask =
      builder_.from_bits(builder_.call(kAdmitSymbol, builder_.getInt32Ty(),
                                       {builder_.context(), builder_.getInt32(access.number), index_table_,
                                        builder_.getInt32(builder_.lanes()), builder_.to_bits(located.mask)}));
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
    llvm::Value* limit = builder_.getInt32(std::max(0, buffer.layout.axes()[axis].extent - (high - low)));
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
  const std::optional<FlatCell> flat = find_flat_cell(task_.task, task_.buffer_of(access).layout, access);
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
Lanes AddressEmitter::cell_of(const Access& access) {
  if (const std::optional<Lanes> cell = flat_cell_of(access)) return *cell;
  llvm::Value* regular = builder_.getInt32(0);
  llvm::Value* irregular = nullptr;
  uint32_t lane_stride = 0;
  for (size_t axis = 0; axis < access.indices.size(); ++axis) {
    const Lanes index = values_.at(access.instruction->operands[axis]);
    const int32_t stride = task_.buffer_of(access).layout.axes()[axis].stride;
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
  if (lane_stride == 0 && !std::ranges::all_of(access.instruction->indices(), uniform))
    return {builder_.widen(cell), Spread::varying()};
  return cell;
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
  llvm::Value*& base = bases_[{builder_.function(), access.place().array(), to_sink}];
  if (base == nullptr) {
    base = builder_.context_entry(to_sink ? offsetof(Context, sinks) : offsetof(Context, arrays), builder_.getPtrTy(),
                                  access.place().array(), sizeof(std::byte*));
  }
  llvm::Type* element = builder_.memory_type(buffer.type);
  offset += access.place().component * buffer.layout.plane();
  // With the constant last, all components share one address register. A gather wants it in its scalar base.
  if (cell->getType()->isVectorTy()) {
    return builder_.CreateGEP(element, builder_.CreateConstGEP1_64(element, base, offset), cell);
  }
  return builder_.CreateConstGEP1_64(element, builder_.CreateGEP(element, base, cell), offset);
}

// A loop over vector fields and their gradients walks more streams than the hardware follows. One prefetch serves
// all the accesses to a component that share their first index, such as a stencil's within one time step.
void AddressEmitter::prefetch(const Access& access, const Address& address) {
  const Buffer& buffer = task_.buffer_of(access);
  if (address.cell.spread.stride != 1 || buffer.layout.elements() * size_of(buffer.type) < kSmallestPrefetchedField ||
      !prefetched_.emplace(access.place(), access.instruction->operands[0].id).second) {
    return;
  }
  llvm::Value* ahead = builder_.CreatePtrAdd(pointer(access, address.cell.value), builder_.getInt64(kPrefetchDistance));
  builder_.CreateIntrinsic(
      llvm::Intrinsic::prefetch, {builder_.getPtrTy()},
      {ahead, /*read*/ builder_.getInt32(0), /*into all caches*/ builder_.getInt32(3), /*data*/ builder_.getInt32(1)});
}

}  // namespace pullback::compiler::llvm_backend
